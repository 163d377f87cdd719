import { ask } from "../api.js";
import { badge, card, choices, clipped, forwardPager, heading, idLink, muted, note, outcome } from "../parts.js";
import { shape, table } from "../parts.js";
import { command, time } from "../units.js";
/** @import { Recent, Sandbox } from "../answers.js" */
/** @import { View } from "../parts.js" */

/** @param {Sandbox} sandbox */
export const tagsOf = ({ tags }) =>
  Object.entries(tags)
    .map((pair) => pair.join("="))
    .join(" ");

/**
 * @param {Sandbox[]} sandboxes
 * @param {string} otherwise
 */
const sandboxTable = (sandboxes, otherwise) =>
  table(
    sandboxes,
    [
      ["Id", ({ id }) => idLink("task", id)],
      ["Kind", ({ kind }) => muted(kind)],
      ["State", ({ state }) => badge(state)],
      ["VM", (sandbox) => shape(sandbox.shape)],
      ["Worker", ({ worker }) => worker],
      ["Created", ({ created_unix_ms }) => muted(time(created_unix_ms))],
      ["Tags", (sandbox) => clipped(tagsOf(sandbox)), "wide"],
    ],
    otherwise,
  );

/**
 * Says what a list from the audit log may lack.
 * @param {Recent} recent
 */
export function reach({ reading, since_unix_ms }) {
  if (reading) return note("The audit log is still being read, so more may appear.");
  return since_unix_ms > 0 && note(`This goes back to ${time(since_unix_ms)}. \`mayfly audit\` reads all of the log.`);
}

/**
 * @param {Recent} recent
 * @param {boolean} hasTenants
 */
export const endedTable = (recent, hasTenants) => [
  table(
    recent.events,
    [
      ["Id", ({ id, since_unix_ms }) => idLink("task", id, { since: since_unix_ms })],
      hasTenants && ["Tenant", ({ tenant }) => tenant],
      ["Outcome", outcome],
      ["Worker", ({ worker }) => worker],
      ["Ended", ({ unix_ms }) => muted(time(unix_ms))],
      ["Command or reason", ({ argv, detail }) => clipped(command(argv) || detail), "wide"],
    ],
    "No task or sandbox has ended lately, apart from those of batches.",
  ),
  reach(recent),
];

/** @type {View} */
export const tasks = (visit) => async () => {
  const { state, from } = visit.parameters;
  const [live, recent] = await Promise.all([ask("sandboxes", { state, from }), ask("recent")]);
  const states = choices("state", [
    ["", "All"],
    ["running", "Running"],
    ["queued", "Queued"],
    ["paused", "Paused"],
  ]);
  return [
    heading("Tasks and sandboxes", muted("those of a batch are on its page")),
    card(
      `Live in ${visit.session.tenant}`,
      states,
      sandboxTable(live.sandboxes, `Nothing is ${state ? "in that state" : "queued, running or paused"}.`),
      live.partial && note("The fleet has too many to look through at once. `mayfly sandbox list` shows all."),
      forwardPager(live.next),
    ),
    card("Recently ended", null, endedTable(recent, visit.session.scope === "admin")),
  ];
};
