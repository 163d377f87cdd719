// Opens the view that the URL names, and draws it again for as long as it is in sight.

import { Failure, ask, forgetKey, hasKey, keepKey } from "./api.js";
import { h, patch } from "./dom.js";
import { empty, heading } from "./parts.js";
import { here, to, within } from "./route.js";
import { frame, signIn } from "./shell.js";
import { time } from "./units.js";
import { batch } from "./views/batch.js";
import { batches } from "./views/batches.js";
import { nodes } from "./views/nodes.js";
import { overview } from "./views/overview.js";
import { regions } from "./views/regions.js";
import { rollouts } from "./views/rollouts.js";
import { task } from "./views/task.js";
import { tasks } from "./views/tasks.js";
import { tripwires } from "./views/tripwires.js";
/** @import { Child } from "./dom.js" */
/** @import { Session } from "./answers.js" */
/** @import { View } from "./parts.js" */

const INTERVAL_MS = 2000;
const VIEWS = new Map(Object.entries({ overview, tasks, task, batches, batch, tripwires, nodes, rollouts, regions }));
/** Answers that trying again won't change soon. Any other leaves what is on show in place. */
const REFUSALS = new Map([
  [400, "That can't be shown"],
  [403, "Not allowed"],
  [404, "Not found"],
]);

const page = /** @type {HTMLElement} */ (document.getElementById("page"));
/** Counts the visits, so that a late answer to an earlier one is dropped. */
let latest = 0;
/** @type {Session | undefined} */
let session;
/** Pages and filters of one subject keep the reader's place. */
let shownSubject = "";

/** @param {Child} content */
const show = (content) => patch(page, h("div", { id: "page" }, content));

function askForKey(complaint = "") {
  latest += 1;
  session = undefined;
  forgetKey();
  page.replaceChildren(signIn(complaint));
  document.getElementById("key")?.focus();
}

/** @param {string} text */
const sentence = (text) => `${text.charAt(0).toUpperCase()}${text.slice(1)}.`;

/** @type {View} */
const unknown = () => () => Promise.reject(new Failure(404, "there is no such view"));

/** @param {number} ms */
async function rest(ms) {
  await new Promise((resolve) => setTimeout(resolve, ms));
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

/**
 * An id ends in the name of its region, which starts with a letter, or else is the home's.
 * @param {string} id
 * @param {Session} session
 */
function regionOf(id, { home, regions }) {
  const named = /-([a-z].*)$/.exec(id)?.[1] ?? home;
  return regions.find((name) => name === named);
}

/** @param {string} subject */
function arrive(subject) {
  shownSubject = subject;
  scrollTo(0, 0);
  if (document.activeElement === document.body) document.querySelector("h1")?.focus();
}

async function visit() {
  if (!hasKey()) return askForKey();
  const number = ++latest;
  const { view, parameters } = here();
  document.title = `${VIEWS.has(view) ? view : "not found"} · Mayfly`;
  /** @type {Child} */
  let content = null;
  let [draw, state, drawnMs] = /** @type {[ReturnType<View>?, Parameters<View>[0]?, number?]} */ ([]);
  const loading = setTimeout(() => number === latest && show(frame(session, empty("Loading…"), "")), 300);
  while (number === latest) {
    let trouble = "";
    try {
      if (!state || !session) session = await ask("session", {}, "");
      const owner = parameters.id && regionOf(parameters.id, session);
      if (number === latest && owner && owner !== (parameters.region ?? session.region)) {
        return location.replace(within({ region: owner }));
      }
      state ??= { parameters, session, isSearching: false };
      state.isSearching = false;
      draw ??= (VIEWS.get(view) ?? unknown)(state);
      [content, drawnMs] = [await draw(), Date.now()];
    } catch (cause) {
      if (!(cause instanceof Failure)) reportError(cause);
      const failure = cause instanceof Failure ? cause : new Failure(0, "the gateway's answer can't be shown");
      if (failure.status === 401) return number === latest && askForKey(sentence(failure.message));
      const refusal = REFUSALS.get(failure.status);
      if (refusal) content = [heading(refusal), empty(sentence(failure.message))];
      else trouble = `${sentence(failure.message)} Trying again.${drawnMs ? ` This is from ${time(drawnMs)}.` : ""}`;
    } finally {
      clearTimeout(loading);
    }
    if (number !== latest) return;
    const subject = `${view} ${parameters.id}`;
    if (subject !== shownSubject) document.querySelector("main")?.replaceChildren();
    show(frame(session, content, trouble));
    if (subject !== shownSubject) arrive(subject);
    await rest(state?.isSearching && !trouble ? 0 : INTERVAL_MS);
  }
}

document.addEventListener("submit", (event) => {
  event.preventDefault();
  const form = /** @type {HTMLFormElement} */ (event.target);
  const value = (/** @type {string} */ name) => `${new FormData(form).get(name) ?? ""}`;
  const id = value("id").trim();
  switch (form.getAttribute("name")) {
    case "sign-in":
      keepKey(value("key").trim());
      return visit();
    case "sign-out":
      return askForKey();
    case "lookup":
      form.reset();
      form.querySelector("input")?.blur();
      return location.assign(
        to(/^b[^-]*(-[a-z].*)?$/.test(id) ? "batch" : /^[rt]/.test(id) ? "rollouts" : "task", { id }),
      );
    default:
      return location.assign(within({ name: value("name"), from: "" }));
  }
});

document.addEventListener("change", ({ target }) => {
  if (!(target instanceof HTMLSelectElement)) return;
  const lists = /** @type {Record<string, string>} */ ({ task: "tasks", batch: "batches" });
  location.assign(to(lists[here().view] ?? here().view, { region: target.value }));
});

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target instanceof HTMLInputElement) return;
  event.preventDefault();
  /** @type {HTMLElement | null} */ (document.querySelector("[name=lookup] input"))?.focus();
});

addEventListener("hashchange", visit);
visit();
