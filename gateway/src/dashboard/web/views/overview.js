import { ask } from "../api.js";
import { h } from "../dom.js";
import { card, columns, figures, heading, meter, muted, note, table } from "../parts.js";
import { legend, plot } from "../plot.js";
import { to } from "../route.js";
import { brief, count, duration, mebibytes } from "../units.js";
import { batchTable } from "./batches.js";
import { fleetFigures } from "./nodes.js";
import { endedTable } from "./tasks.js";
/** @import { Point, Quota, Tenant } from "../answers.js" */
/** @import { Child } from "../dom.js" */
/** @import { Figure, View, Visit } from "../parts.js" */
/** @import { Series } from "../plot.js" */

const ROWS = 5;
/** @type {Series[]} */
const LATENCY = [
  { label: "p50", of: (point) => point.p50_ms },
  { label: "p99", of: (point) => point.p99_ms },
];
/** @type {Series[]} */
const THROUGHPUT = [{ label: "ended/s", of: (point) => point.ended_per_s }];
/** @type {Series[]} */
const LOAD = [
  { label: "VMs", of: (point) => point.vms },
  { label: "queued", of: (point) => point.queued },
];

/** @type {(limit: keyof Quota, unit?: (amount: number) => string) => (tenant: Tenant) => Child} */
const use =
  (limit, unit = count) =>
  ({ in_use, quota }) =>
    quota[limit] ? meter([in_use[limit], quota[limit]], unit) : unit(in_use[limit]);

/** @param {string} view */
const all = (view) => h("a", { href: to(view) }, `All ${view}`);

/**
 * @param {Point[]} points
 * @returns {Figure}
 */
function startFigure(points) {
  const { p50_ms, p99_ms } = points.findLast((point) => point.p50_ms !== null) ?? {};
  return p50_ms && p99_ms
    ? ["Start, p50", `≈ ${duration(p50_ms)}`, muted(`p99 ≈ ${duration(p99_ms)}`)]
    : ["Start, p50", "–"];
}

/**
 * @param {Tenant} tenant
 * @returns {Figure[]}
 */
const tenantFigures = ({ in_use, ended }) => [
  ["CPUs", count(in_use.cpus)],
  ["Memory", mebibytes(in_use.memory_mib)],
  ["Ended in all", count(ended)],
];

/** @param {Tenant[]} tenants */
const tenantTable = (tenants) =>
  table(
    tenants,
    [
      ["Tenant", ({ name }) => name],
      ["VMs", use("vms"), "number"],
      ["CPUs", use("cpus"), "number"],
      ["Memory", use("memory_mib", mebibytes), "number"],
      ["Queued", use("queued"), "number"],
      ["Storage", use("storage_mib", mebibytes), "number"],
      ["Ended", ({ ended }) => count(ended), "number"],
    ],
    "There is no tenant.",
  );

/** @param {Visit} visit */
function scopeOf({ session, parameters }) {
  const place = session.regions.length > 1 ? ` in ${parameters.region ?? session.region}` : "";
  return `${session.scope === "admin" ? "all tenants" : `the tenant ${session.tenant}`}${place}`;
}

/** @type {View} */
export const overview = (visit) => async () => {
  const isAdmin = visit.session.scope === "admin";
  const [{ points, tenants, more_tenants }, fleet, { batches }, recent] = await Promise.all([
    ask("overview"),
    isAdmin ? ask("nodes") : null,
    ask("batches"),
    ask("recent"),
  ]);
  const now = points.at(-1);
  return [
    heading("Overview", muted(scopeOf(visit))),
    figures([
      ["VMs", now ? count(now.vms) : "–", muted(now && `${count(now.queued)} queued`)],
      ["Ended per second", now ? brief(now.ended_per_s) : "–"],
      ...(fleet ? [startFigure(points), ...fleetFigures(fleet)] : tenants.flatMap(tenantFigures)),
    ]),
    columns(
      isAdmin && card("Start latency", legend(LATENCY), plot(points, LATENCY, duration, "Nothing has started lately.")),
      card("Throughput", legend(THROUGHPUT), plot(points, THROUGHPUT, brief, "Measuring…")),
      card("Load", legend(LOAD), plot(points, LOAD, brief, "Measuring…")),
    ),
    card("Batches", all("batches"), batchTable(batches.slice(0, ROWS))),
    card("Recently ended", all("tasks"), endedTable({ ...recent, events: recent.events.slice(0, ROWS) }, isAdmin)),
    card(
      isAdmin ? "Tenants" : "Quota",
      null,
      tenantTable(tenants),
      more_tenants > 0 && note(`${count(more_tenants)} less busy tenants are left out.`),
    ),
  ];
};
