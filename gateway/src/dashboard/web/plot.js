// Lines over time. The lines are SVG, stretched to fit, and the labels are HTML, so they never stretch.

import { h, svg } from "./dom.js";
import { time } from "./units.js";
/** @import { Point } from "./answers.js" */

/** @typedef {{ label: string, of: (point: Point) => number | null }} Series */

const SIZE = 1000;
const SHORTEST_SPAN_MS = 60_000;

/**
 * The first of 1, 2, 4, 6 and 10 times a power of ten that is no less. Each has a round half.
 * @param {number} most
 */
function roundUp(most) {
  const power = 10 ** Math.floor(Math.log10(most));
  return power * ([1, 2, 4, 6].find((step) => step * power >= most) ?? 10);
}

/**
 * Stretches of points that follow each other with no gap.
 * @param {Point[]} points
 * @param {Series["of"]} of
 */
function stretches(points, of) {
  /** @type {Point[][]} */
  const all = [[]];
  for (const point of points) {
    if (of(point) === null) all.push([]);
    else all.at(-1)?.push(point);
  }
  return all.filter((stretch) => stretch.length > 0);
}

/**
 * @param {Point[]} points the oldest first
 * @param {Series[]} series
 * @param {(value: number) => string} unit
 * @param {string} otherwise what is said when nothing has been measured
 */
export function plot(points, series, unit, otherwise) {
  const values = series.flatMap(({ of }) => points.map(of)).filter((value) => value !== null);
  const top = roundUp(Math.max(2, ...values));
  const end = points.at(-1)?.unix_ms ?? Date.now();
  const start = Math.min(points[0]?.unix_ms ?? end, end - SHORTEST_SPAN_MS);
  const x = (/** @type {Point} */ point) => Math.round((SIZE * (point.unix_ms - start)) / (end - start));
  const y = (/** @type {number | null} */ value) => Math.round(SIZE * (1 - (value ?? 0) / top));

  const drawn = series.map(({ of }, place) => {
    const parts = stretches(points, of).map((stretch) => ({
      path: stretch.map((point) => `${x(point)},${y(of(point))}`).join("L"),
      edges: stretch.map(x),
    }));
    // A line of no length still gets its round ends, so a lone point shows.
    const line = parts.map(({ path }) => `M${path}h0`).join("");
    const area = parts.map(({ path, edges }) => `M${edges[0]},${SIZE}L${path}L${edges.at(-1)},${SIZE}Z`).join("");
    const paths = [svg("path", { class: "area", d: area }), svg("path", { class: "line", d: line })];
    return svg("g", { class: `series-${place}` }, paths);
  });
  const show = (/** @type {number | null} */ value) => (value === null ? "–" : unit(value));
  const readings = (/** @type {Point} */ point) => series.map(({ label, of }) => `${label} ${show(of(point))}`);
  const probes = points.map((point, place) => {
    const left = x(points[place - 1] ?? point);
    const title = svg("title", {}, [time(point.unix_ms), ...readings(point)].join(" · "));
    return svg("rect", { class: "probe", x: left, width: x(point) - left, height: SIZE }, title);
  });
  const grid = svg("path", { class: "grid", d: [0, SIZE / 2, SIZE].map((at) => `M0,${at}H${SIZE}`).join("") });
  const latest = points.at(-1);
  const frame = { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", role: "img" };
  const labels = (/** @type {string} */ axis, /** @type {string[]} */ texts) =>
    h(
      "div",
      { class: axis },
      texts.map((text) => h("span", {}, text)),
    );
  return h(
    "figure",
    { class: "plot" },
    labels("y", values.length > 0 ? [top, top / 2, 0].map(unit) : []),
    svg("svg", { ...frame, "aria-label": latest ? readings(latest).join(", ") : otherwise }, grid, drawn, probes),
    labels(
      "x",
      [start, (start + end) / 2, end].map((at) => time(at)),
    ),
    values.length === 0 && h("figcaption", {}, otherwise),
  );
}

/** @param {Series[]} series */
export const legend = (series) =>
  h(
    "span",
    { class: "legend" },
    series.map(({ label }, place) => h("span", { class: `series-${place}` }, label)),
  );
