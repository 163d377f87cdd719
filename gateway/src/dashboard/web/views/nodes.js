import { ask } from "../api.js";
import { badge, badges, bar, card, clipped, figures, heading, meter, muted, numberedPager } from "../parts.js";
import { shape, table } from "../parts.js";
import { count, mebibytes } from "../units.js";
/** @import { Answers } from "../answers.js" */
/** @import { Figure, View } from "../parts.js" */

/**
 * @param {Answers["nodes"]} fleet
 * @returns {Figure[]}
 */
export function fleetFigures({ states, cpus, memory_mib, warm }) {
  const workers = Object.values(states).reduce((sum, amount) => sum + amount, 0);
  /** @type {(label: string, load: [number, number], unit: (amount: number) => string) => Figure} */
  const load = (label, [used, capacity], unit) => [
    label,
    [unit(used), muted(` / ${unit(capacity)}`)],
    bar([["busy", used]], capacity),
  ];
  return [
    ["Workers", count(workers), badges(states)],
    ["Warm VMs", count(warm)],
    load("CPUs", cpus, count),
    load("Memory", memory_mib, mebibytes),
  ];
}

/** @type {View} */
export const nodes = (visit) => async () => {
  const fleet = await ask("nodes", { from: visit.parameters.from });
  return [
    heading("Nodes"),
    figures(fleetFigures(fleet)),
    card(
      "Schedulers and workers",
      null,
      table(
        fleet.nodes,
        [
          ["Name", ({ name }) => name],
          ["Role", ({ role }) => muted(role)],
          ["State", ({ state }) => badge(state)],
          ["Address", ({ address }) => muted(address)],
          ["CPUs", ({ worker }) => worker && meter(worker.cpus)],
          ["Memory", ({ worker }) => worker && meter(worker.memory_mib, mebibytes)],
          ["VMs", ({ worker }) => worker && count(worker.vms), "number"],
          ["Warm", ({ worker }) => worker && count(worker.warm), "number"],
          ["Isolation", ({ worker }) => worker?.isolation],
          [
            "Guest kernel, labels",
            ({ worker }) => worker && clipped([worker.kernel, ...worker.labels].join(" ")),
            "wide",
          ],
        ],
        "There is no node on this page.",
      ),
      numberedPager(fleet.total, fleet.page),
    ),
    card(
      "Pools",
      null,
      table(
        fleet.pools,
        [
          ["Kind of VM", (pool) => shape(pool.shape)],
          ["Workers with its snapshot", ({ workers }) => count(workers), "number"],
          ["Warm VMs", ({ ready }) => count(ready), "number"],
        ],
        "No worker has a pool.",
      ),
    ),
  ];
};
