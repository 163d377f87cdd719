import { ask } from "../api.js";
import { badge, badges, bar, card, forwardPager, heading, idLink, muted, note, shares, table } from "../parts.js";
import { count, duration, time } from "../units.js";
/** @import { Batch } from "../answers.js" */
/** @import { View } from "../parts.js" */

/** @param {Batch} batch */
export const progress = ({ outcomes, running, tasks }) => bar(shares({ ...outcomes, running }), tasks);

/** @param {Batch[]} batches */
export const batchTable = (batches) =>
  table(
    batches,
    [
      ["Id", ({ id }) => idLink("batch", id)],
      ["State", ({ state }) => badge(state)],
      ["Progress", progress, "wide"],
      ["Done", ({ done, tasks }) => [count(done), muted(` / ${count(tasks)}`)], "number"],
      ["Outcomes", ({ outcomes }) => badges(outcomes)],
      ["Created", ({ created_unix_ms }) => muted(time(created_unix_ms))],
      ["Elapsed", ({ elapsed_ms }) => duration(elapsed_ms), "number"],
    ],
    "There is no batch. `mayfly batch run` starts one.",
  );

/** @type {View} */
export const batches = (visit) => async () => {
  const { batches, next, partial } = await ask("batches", { from: visit.parameters.from });
  return [
    heading("Batches"),
    card(
      `The newest first, in ${visit.session.tenant}`,
      null,
      batchTable(batches),
      partial && note("The fleet has too many to look through at once. `mayfly batch status` shows all."),
      forwardPager(next),
    ),
  ];
};
