import { Failure, ask } from "../api.js";
import { h } from "../dom.js";
import { badge, bar, card, clipped, columns, empty, facts, heading, idLink, muted, note } from "../parts.js";
import { outcome, shape, table } from "../parts.js";
import { count, duration, time } from "../units.js";
import { commandCards, outputCard } from "./output.js";
import { tagsOf } from "./tasks.js";
import { Timeline } from "./timeline.js";
/** @import { Event, Result, Task } from "../answers.js" */
/** @import { Child } from "../dom.js" */
/** @import { View } from "../parts.js" */

/** How far before a link's `since` the timeline of another tenant's task starts. */
const LEAD_MS = 3_600_000;
/** Of the audit log, for an id that may only be mistyped. */
const STRETCHES_ON_A_GUESS = 3;

/** @param {Result} result */
function phases({ queue_ms, start_ms, run_ms }) {
  /** @type {[tone: string, ms: number, label: string][]} */
  const all = [
    ["idle", queue_ms, "queued"],
    ["warn", start_ms, "starting"],
    ["busy", run_ms, "running"],
  ];
  const whole = queue_ms + start_ms + run_ms;
  const labels = all.map(([tone, ms, label]) => h("span", { class: tone }, `${label} ${duration(ms)}`));
  const drawn = bar(
    all.map(([tone, ms]) => [tone, ms]),
    whole,
  );
  return run_ms > 0 && h("div", { class: "phases" }, drawn, h("span", { class: "legend" }, labels));
}

/** @param {Task} task */
const details = ({ sandbox, result, batch, name }) =>
  facts([
    ["Batch", batch && idLink("batch", batch)],
    ["Name", name && h("code", {}, name)],
    ["VM", sandbox && shape(sandbox.shape)],
    ["Worker", sandbox?.worker || result?.worker],
    ["Created", sandbox && time(sandbox.created_unix_ms)],
    ["Attempts", result && count(result.attempts)],
    ["From the pool", Boolean(result?.worker) && (result?.warm ? "yes" : "no")],
    ["Guest kernel", result?.kernel],
    ["Agent", sandbox?.agent],
    ["May reach", sandbox && (sandbox.allow.join(", ") || "nothing")],
    ["Tags", sandbox && tagsOf(sandbox)],
    ["Reason", result?.reason],
  ]);

/**
 * The result's own list outlasts a timeline that is cut short.
 * @param {Event[]} events
 * @param {Result | null} result
 */
function denials(events, result) {
  const seen = events.flatMap(({ sighting, detail }) => (sighting?.denied ? [{ ...sighting, reason: detail }] : []));
  const byTarget = new Map([...(result?.denied ?? []), ...seen].map(({ target, reason }) => [target, reason]));
  return table(
    [...byTarget],
    [
      ["Target", ([target]) => clipped(target), "wide"],
      ["Reason", ([, reason]) => clipped(reason), "wide"],
    ],
    "It has been denied nothing.",
  );
}

/**
 * The rest of the page is worth showing when a worker can't be asked.
 * @param {unknown} failure
 */
function withoutOutput(failure) {
  if (!(failure instanceof Failure) || [0, 401].includes(failure.status)) throw failure;
  return card("Output", null, empty(`The output can't be shown: ${failure.message}.`));
}

/** @type {View} */
export function task(visit) {
  const { id = "", command, since } = visit.parameters;
  const timeline = new Timeline();
  /** @type {string | number | null | undefined} */
  let at = visit.parameters.at;
  let guesses = 0;

  const history = (/** @type {Result | null} */ result) =>
    columns(
      card("Timeline", null, result && phases(result), timeline.draw()),
      card("Denied connections", null, denials(timeline.events, result)),
    );

  /**
   * A key with `admin` reads every tenant's events, and the log outlasts results.
   * @param {unknown} failure
   * @returns {Promise<Child>}
   */
  async function fromTheLog(failure) {
    if (!(failure instanceof Failure) || failure.status !== 404 || !id) throw failure;
    if (!since && timeline.events.length === 0 && ++guesses > STRETCHES_ON_A_GUESS) throw failure;
    await timeline.advance(visit, since ? Math.max(0, Number(since) - LEAD_MS) : 0, null);
    if (timeline.isAbsent) throw failure;
    const owner = timeline.events[0]?.tenant;
    const why = owner === visit.session.tenant ? "Its result has expired" : `It belongs to the tenant ${owner}`;
    return [heading(h("code", {}, id), owner && muted(`${why}, so only its events are shown.`)), history(null)];
  }

  /** @param {Task} found */
  async function draw(found) {
    const { state, sandbox, result } = found;
    at = found.at;
    const title = heading(h("code", {}, id), result ? outcome(result) : badge(state), muted(sandbox?.kind ?? "task"));
    if (state === "searching") {
      visit.isSearching = true;
      return [heading(h("code", {}, id)), note("Searching its batch's results…")];
    }
    const isLiveSandbox = sandbox?.kind === "sandbox" && state === "running";
    const output = isLiveSandbox ? commandCards(id, command) : outputCard({ id, at }, result?.truncated ?? false);
    const [shown] = await Promise.all([
      output.catch(withoutOutput),
      timeline.advance(visit, found.since_unix_ms, result),
    ]);
    return [title, card("Details", state === "quarantined" && badge(state), details(found)), history(result), shown];
  }

  return () => ask("task", { id, at }).then(draw, fromTheLog);
}
