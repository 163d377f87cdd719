// What is around every view, and the page that asks for a key.

import { h } from "./dom.js";
import { here, to } from "./route.js";
/** @import { Child } from "./dom.js" */
/** @import { Session } from "./answers.js" */

/** @type {{ view: string, label: string, holds?: string, admin?: boolean }[]} */
const TABS = [
  { view: "overview", label: "Overview" },
  { view: "tasks", label: "Tasks", holds: "task" },
  { view: "batches", label: "Batches", holds: "batch" },
  { view: "tripwires", label: "Tripwires" },
  { view: "nodes", label: "Nodes", admin: true },
  { view: "rollouts", label: "Rollouts", admin: true },
  { view: "regions", label: "Regions", admin: true },
];

const brand = () => [h("img", { src: "/dashboard/icon.svg", alt: "" }), "Mayfly"];

/** @param {string} complaint */
export function signIn(complaint) {
  const field = { type: "password", name: "key", id: "key", required: true, autocomplete: "off" };
  return h(
    "form",
    { class: "sign-in", name: "sign-in", method: "post" },
    h("h1", { class: "brand" }, brand()),
    h("label", { for: "key" }, "API key"),
    h("input", field),
    h("p", { class: "complaint", role: "alert" }, complaint),
    h("button", { class: "primary" }, "Sign in"),
    h("p", { class: "muted" }, "The key stays in this tab. A first key is in the first scheduler's admin.key."),
  );
}

/** @param {Session | undefined} session */
function tabs(session) {
  const { scope, regions = [] } = session ?? {};
  const shown = TABS.filter(({ admin, view }) => (!admin || scope === "admin") && (view !== "regions" || regions[1]));
  const link = (/** @type {(typeof TABS)[number]} */ { view, label, holds }) =>
    h("a", { href: to(view), "aria-current": [view, holds].includes(here().view) && "page" }, label);
  return h("nav", { class: "tabs", "aria-label": "Views" }, shown.map(link));
}

/** @param {Session} session */
function switcher({ region, regions }) {
  const chosen = here().parameters.region ?? region;
  const option = (/** @type {string} */ name) => h("option", { value: name, selected: name === chosen }, name);
  return regions.length > 1 && h("select", { name: "region", "aria-label": "Region" }, regions.map(option));
}

/**
 * @param {Session | undefined} session
 * @param {Child} content
 * @param {string} trouble why the content is not up to date, if it is not
 */
export function frame(session, content, trouble) {
  const lookup = { type: "search", name: "id", placeholder: "Find an id", "aria-label": "Find an id", required: true };
  return h(
    "div",
    {},
    h(
      "header",
      { class: "top" },
      h("a", { class: "brand", href: to("overview") }, brand()),
      tabs(session),
      h("form", { name: "lookup", role: "search" }, h("input", { ...lookup, autocomplete: "off" }), h("kbd", {}, "/")),
      session && switcher(session),
      h("span", { class: `pulse ${trouble ? "bad" : "good"}`, role: "status" }, trouble ? "Disconnected" : "Live"),
      session && h("span", { class: "who", title: `key ${session.key}` }, `${session.tenant} · ${session.scope}`),
      h("form", { name: "sign-out" }, h("button", {}, "Sign out")),
    ),
    h("p", { class: "trouble", role: "alert", hidden: !trouble }, trouble),
    h("main", { class: trouble && "stale" }, content),
  );
}
