import { ask } from "../api.js";
import { badge, card, choices, clipped, heading, idLink, muted, prose, table } from "../parts.js";
import { count, time } from "../units.js";
import { reach } from "./tasks.js";
/** @import { View } from "../parts.js" */

/** @type {View} */
export const tripwires = (visit) => async () => {
  const found = await ask("tripwires", { severity: visit.parameters.severity });
  const hasTenants = visit.session.scope === "admin";
  const trips = found.events.flatMap(({ sighting, ...event }) => (sighting ? [{ ...event, ...sighting }] : []));
  const severities = choices("severity", [
    ["", "All"],
    ["medium", "Medium and high"],
    ["high", "High"],
  ]);
  return [
    heading("Tripwires", muted("what VMs tried that they should not")),
    found.quarantined.length > 0 &&
      card(
        "Quarantined",
        muted(prose("`mayfly sandbox evidence` fetches one")),
        table(
          found.quarantined,
          [
            ["Id", ({ id, created_unix_ms }) => idLink("task", id, { since: created_unix_ms })],
            ["Tenant", ({ tenant }) => tenant],
            ["Worker", ({ worker }) => worker],
            ["Created", ({ created_unix_ms }) => muted(time(created_unix_ms))],
          ],
          "",
        ),
      ),
    card(
      "The newest first",
      severities,
      table(
        trips,
        [
          ["Time", ({ unix_ms }) => muted(time(unix_ms))],
          ["Severity", ({ severity }) => badge(severity)],
          ["Tripwire", ({ tripwire }) => tripwire],
          ["Target", ({ target }) => clipped(target), "wide"],
          ["Times", (trip) => count(trip.count), "number"],
          ["Reaction", ({ reaction }) => badge(reaction)],
          hasTenants && ["Tenant", ({ tenant }) => tenant],
          ["Task", ({ id, unix_ms }) => idLink("task", id, { since: unix_ms })],
        ],
        "No such tripwire has been set off.",
      ),
      reach(found),
    ),
  ];
};
