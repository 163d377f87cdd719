import { ask } from "../api.js";
import { h } from "../dom.js";
import { badge, card, choices, clipped, figures, forwardPager, heading, idLink, muted, note } from "../parts.js";
import { numberedPager, outcome, shape, table } from "../parts.js";
import { brief, count, duration, time } from "../units.js";
import { progress } from "./batches.js";
/** @import { Batch, Row } from "../answers.js" */
/** @import { View, Visit } from "../parts.js" */

/**
 * @param {Row[]} rows
 * @param {string} otherwise
 */
const resultTable = (rows, otherwise) =>
  table(
    rows,
    [
      ["Id", ({ id, at }) => idLink("task", id, { at })],
      ["Name", ({ name }) => clipped(name), "wide"],
      ["Outcome", outcome],
      ["Worker", ({ worker }) => worker],
      ["Start", ({ start_ms }) => start_ms > 0 && duration(start_ms), "number"],
      ["Run", ({ run_ms }) => run_ms > 0 && duration(run_ms), "number"],
      ["Reason", ({ reason }) => clipped(reason), "wide"],
    ],
    otherwise,
  );

/**
 * One page of results. Results never change, so it asks only for what it lacks, a stretch at a time.
 * @param {Visit} visit
 */
function resultPage(visit) {
  const { id, outcome, name, from = "0" } = visit.parameters;
  /** @type {Row[]} */
  const rows = [];
  let [cursor, page] = [Number(from), Infinity];
  return async (/** @type {Batch} */ { done, outcomes }) => {
    const isLookedFor = !outcome || (outcomes[outcome] ?? 0) > rows.length;
    const lacksRows = () => isLookedFor && rows.length < page && !(cursor >= done);
    if (lacksRows()) {
      const found = await ask("results", { id, outcome, name, from: cursor });
      rows.push(...found.results.slice(0, found.page - rows.length));
      page = found.page;
      cursor = rows.length === page ? (rows.at(-1)?.at ?? 0) + 1 : found.next;
    }
    visit.isSearching = lacksRows();
    if (!outcome && !name) return [resultTable(rows, "No task has ended here yet."), numberedPager(done, page)];
    return [
      resultTable(rows, visit.isSearching ? "Searching…" : "No task that has ended matches."),
      visit.isSearching && note(`Searched ${count(cursor)} of ${count(done)} results.`),
      forwardPager(rows.length === page && cursor < done ? cursor : null),
    ];
  };
}

/** @type {View} */
export function batch(visit) {
  const { id, name } = visit.parameters;
  const results = resultPage(visit);
  return async () => {
    const { batch, running } = await ask("batch", { id });
    const { tasks, received, done, elapsed_ms, outcomes } = batch;
    const filters = Object.entries(outcomes).map(
      ([kind, amount]) => /** @type {[string, string]} */ ([kind, `${kind} ${count(amount)}`]),
    );
    const field = { type: "search", name: "name", value: name, placeholder: "A task's name", "aria-label": "Name" };
    const search = h("form", { name: "filter" }, h("input", field));
    return [
      heading(h("code", {}, batch.id), badge(batch.state), muted(`batch, created at ${time(batch.created_unix_ms)}`)),
      batch.stuck && h("p", { class: "trouble" }, `Its next task can't start: ${batch.stuck}`),
      figures([
        ["Done", [count(done), muted(` / ${count(tasks)}`)], progress(batch)],
        ["Running", count(batch.running)],
        [
          "Queued",
          count(received - done - batch.running),
          received < tasks && muted(`${count(tasks - received)} to come`),
        ],
        ["Tasks per second", brief((1000 * done) / Math.max(elapsed_ms, 1)), muted("on average")],
        ["Elapsed", duration(elapsed_ms)],
      ]),
      card("Results, as they ended", [choices("outcome", [["", "All"], ...filters]), search], await results(batch)),
      running.length > 0 &&
        card(
          "Running",
          batch.running > running.length && muted(`the first ${running.length}`),
          table(
            running,
            [
              ["Id", (task) => idLink("task", task.id)],
              ["VM", (task) => shape(task.shape)],
              ["Worker", ({ worker }) => worker],
            ],
            "",
          ),
        ),
    ];
  };
}
