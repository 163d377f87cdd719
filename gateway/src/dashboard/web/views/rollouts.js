import { ask } from "../api.js";
import { h } from "../dom.js";
import { badge, badges, bar, card, clipped, empty, figures, heading, idLink, muted } from "../parts.js";
import { numberedPager, shares, table } from "../parts.js";
import { to } from "../route.js";
import { count, time } from "../units.js";
/** @import { Rollout, Tally } from "../answers.js" */
/** @import { Figure, View } from "../parts.js" */

/** @param {Omit<Rollout, "steps">} rollout */
const progress = ({ states, workers }) => bar(shares({ ...states, waiting: 0 }), workers);

/** @type {(label: string, tally: Tally) => Figure} */
const failures = (label, { ended, crashed, infra_errors }) => [
  label,
  [count(crashed + infra_errors), muted(` / ${count(ended)}`)],
  muted(`${count(crashed)} crashed, ${count(infra_errors)} infra_error`),
];

/** @param {string | undefined} id */
async function acrossRegions(id) {
  const { legs, part, version, state, reason } = await ask("tour", { id }, "");
  return (
    legs.length > 0 &&
    card(
      "Across regions",
      [muted(`${part} ${version}${reason && `: ${reason}`}`), badge(state)],
      table(
        legs,
        [
          ["Region", ({ region }) => h("a", { href: to("rollouts", { region }) }, region)],
          ["State", (leg) => badge(leg.state)],
          ["Progress", progress, "wide"],
          ["Workers upgraded", (leg) => `${count(leg.states.done ?? 0)} / ${count(leg.workers)}`, "number"],
          ["Reason", (leg) => clipped(leg.reason), "wide"],
        ],
        "",
      ),
    )
  );
}

/** @type {View} */
export const rollouts = (visit) => async () => {
  const { id, from } = visit.parameters;
  const [tourId, ownId] = id?.startsWith("t") ? [id, undefined] : [undefined, id];
  const [{ rollout, all, page }, tour] = await Promise.all([
    ask("rollouts", { id: ownId, from }),
    visit.session.regions.length > 1 && acrossRegions(tourId),
  ]);
  if (!rollout)
    return [heading("Rollouts"), tour, empty("There has been no rollout here. `mayfly rollout start` begins one.")];
  const { part, version, state, reason, states, workers } = rollout;
  return [
    heading(["Rollout of ", part, " ", h("code", {}, version)], badge(state), muted(reason)),
    figures([
      ["Workers upgraded", [count(states.done ?? 0), muted(` / ${count(workers)}`)], progress(rollout)],
      ["At a time", count(rollout.max_unavailable)],
      failures("Failures on the old version", rollout.before),
      failures("Failures on the new version", rollout.after),
    ]),
    tour,
    card(
      "Workers",
      badges(states),
      table(
        rollout.steps,
        [
          ["Wave", ({ wave }) => (wave === 0 ? "canary" : count(wave))],
          ["Worker", ({ worker }) => worker],
          ["Domain", ({ domain }) => domain],
          ["From", (step) => h("code", {}, step.from)],
          ["State", (step) => badge(step.state)],
          ["Reason", (step) => clipped(step.reason), "wide"],
        ],
        "It has no worker to upgrade.",
      ),
      numberedPager(workers, page),
    ),
    card(
      "The last rollouts",
      null,
      table(
        all,
        [
          ["Id", (one) => idLink("rollouts", one.id)],
          ["Part", (one) => one.part],
          ["Version", (one) => h("code", {}, one.version)],
          ["State", (one) => badge(one.state)],
          ["Progress", progress, "wide"],
          ["Started", ({ started_unix_ms }) => muted(time(started_unix_ms))],
          ["Ended", ({ ended_unix_ms }) => ended_unix_ms > 0 && muted(time(ended_unix_ms))],
        ],
        "",
      ),
    ),
  ];
};
