import { ask } from "../api.js";
import { h } from "../dom.js";
import { badge, card, clipped, heading, muted, table } from "../parts.js";
import { to } from "../route.js";
import { count, duration, mebibytes } from "../units.js";
/** @import { Region } from "../answers.js" */
/** @import { View } from "../parts.js" */

/** @type {(figure: (region: Region) => string) => (region: Region) => string} */
const ifKnown = (figure) => (region) => (region.state === "unreachable" ? "–" : figure(region));

/** @type {View} */
export const regions = () => async () => {
  const { regions } = await ask("regions");
  return [
    heading("Regions"),
    card(
      `As seen from ${regions.find((region) => region.is_local)?.name}`,
      null,
      table(
        regions,
        [
          [
            "Name",
            ({ name, is_home }) => [
              h("a", { href: to("overview", { region: name }) }, name),
              is_home && muted(" home"),
            ],
          ],
          ["State", ({ state }) => badge(state)],
          ["Round trip", ifKnown((region) => (region.is_local ? "–" : duration(region.round_trip_ms))), "number"],
          ["Workers", ifKnown(({ workers }) => count(workers)), "number"],
          ["Free CPUs", ifKnown(({ free_cpus }) => count(free_cpus)), "number"],
          ["Free memory", ifKnown(({ free_memory_mib }) => mebibytes(free_memory_mib)), "number"],
          ["Queued", ifKnown(({ queued }) => count(queued)), "number"],
          ["Trouble", ({ trouble }) => clipped(trouble), "wide"],
        ],
        "There is no region.",
      ),
    ),
  ];
};
