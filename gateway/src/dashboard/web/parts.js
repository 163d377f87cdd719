// What the views are made of.

import { h, svg } from "./dom.js";
import { here, to, within } from "./route.js";
import { count, mebibytes } from "./units.js";
/** @import { Child } from "./dom.js" */
/** @import { Exit, Session, Shape } from "./answers.js" */
/** @import { Parameters } from "./route.js" */

/**
 * A view is opened once for each URL, and then drawn again and again. While it sets `isSearching`,
 * it is drawn with no pause.
 * @typedef {{ parameters: Record<string, string | undefined>, session: Session, isSearching: boolean }} Visit
 * @typedef {(visit: Visit) => () => Promise<Child>} View
 */

const TONES = {
  good: ["exited", "ready", "leader", "done"],
  busy: ["running", "starting", "upgrading", "draining", "receiving", "learner"],
  warn: ["timeout", "oom", "cordoned", "paused", "leaving", "rolling_back", "rolled_back", "stuck", "medium", "kill"],
  bad: [
    "failed",
    "signaled",
    "crashed",
    "infra_error",
    "unreachable",
    "leaderless",
    "lost",
    "halted",
    "high",
    "denied",
    "quarantine",
    "quarantined",
  ],
};

/** @param {string} state */
export const tone = (state) => Object.entries(TONES).find(([, states]) => states.includes(state))?.[0] ?? "idle";

/** @param {string} state */
export const badge = (state, label = state) => h("span", { class: `badge ${tone(state)}` }, label);

/** @param {Partial<Pick<Exit, "outcome" | "exit_code" | "signal">>} exit */
export function outcome({ outcome = "", exit_code, signal }) {
  if (typeof exit_code === "number") return badge(outcome, `exit ${exit_code}`);
  return badge(outcome, signal ? `signal ${signal}` : outcome);
}

/** @param {Shape} shape */
export const shape = ({ template, cpus, memory_mib, profile }) =>
  `${template} · ${cpus} CPU · ${mebibytes(memory_mib)}${profile === "strict" ? "" : ` · ${profile}`}`;

/** @param {Child} content */
export const muted = (content) => h("span", { class: "muted" }, content);

/**
 * Text from a user or a guest, cut to its column.
 * @param {string} text
 */
export const clipped = (text) => h("code", { class: "clipped", title: text }, text);

/** @param {string} text what it has between backticks is code */
export const prose = (text) => text.split("`").map((part, place) => (place % 2 ? h("code", {}, part) : part));

/** @param {string} text */
export const note = (text) => h("p", { class: "note" }, prose(text));

/** @param {string} text */
export const empty = (text) => h("p", { class: "empty" }, prose(text));

/** @type {(view: string, id: string, more?: Parameters) => Child} */
export const idLink = (view, id, more = {}) => h("a", { class: "id", href: to(view, { id, ...more }) }, id);

/** @type {(title: Child, ...beside: Child[]) => Child} */
export const heading = (title, ...beside) => h("div", { class: "heading" }, h("h1", { tabindex: -1 }, title), beside);

/** @type {(title: string, tools: Child, ...content: Child[]) => Child} */
export const card = (title, tools, ...content) =>
  h("section", { class: "card", "aria-label": title }, h("header", {}, h("h2", {}, title), tools), content);

/** @type {(...cards: Child[]) => Child} */
export const columns = (...cards) => h("div", { class: "columns" }, cards);

/** @typedef {[label: string, figure: Child, below?: Child]} Figure */

/** @param {Figure[]} list */
export const figures = (list) =>
  h(
    "dl",
    { class: "figures" },
    list.map(([label, figure, below]) => h("div", {}, h("dt", {}, label), h("dd", {}, h("b", {}, figure), below))),
  );

/** @param {[label: string, value: Child][]} list those with no value are left out */
export const facts = (list) =>
  h(
    "dl",
    { class: "facts" },
    list.map(([label, value]) => value && h("div", {}, h("dt", {}, label), h("dd", {}, value))),
  );

/**
 * @template Row
 * @param {Row[]} rows
 * @param {([title: string, cell: (row: Row) => Child, kind?: "number" | "wide"] | false)[]} wanted
 * @param {string} otherwise what is said when there is no row
 */
export function table(rows, wanted, otherwise) {
  if (rows.length === 0) return empty(otherwise);
  const shown = wanted.filter((column) => column !== false);
  const titles = shown.map(([title, , kind]) => h("th", { class: kind, scope: "col" }, title));
  const cells = (/** @type {Row} */ row) => shown.map(([, cell, kind]) => h("td", { class: kind }, cell(row)));
  const body = rows.map((row) => h("tr", {}, cells(row)));
  return h("div", { class: "table" }, h("table", {}, h("thead", {}, h("tr", {}, titles)), h("tbody", {}, body)));
}

/**
 * @param {[tone: string, amount: number][]} shares
 * @param {number} whole
 */
export function bar(shares, whole) {
  let start = 0;
  const pieces = shares.map(([kind, amount]) => {
    const width = (100 * amount) / Math.max(whole, 1);
    start += width;
    return svg("rect", { class: kind, x: `${start - width}%`, width: `${width}%`, height: "100%" });
  });
  return svg("svg", { class: "bar", "aria-hidden": "true" }, pieces);
}

/** @type {(load: [used: number, capacity: number], unit?: (amount: number) => string) => Child} */
export const meter = ([used, capacity], unit = count) =>
  h("span", { class: "meter" }, bar([["busy", used]], capacity), `${unit(used)} / ${unit(capacity)}`);

/** @param {Record<string, number>} counts by state */
export const shares = (counts) =>
  Object.entries(counts).map(([state, amount]) => /** @type {[string, number]} */ ([tone(state), amount]));

/** @param {Record<string, number>} counts by state */
export const badges = (counts) =>
  h(
    "span",
    { class: "badges" },
    Object.entries(counts).map(([state, amount]) => badge(state, `${count(amount)} ${state}`)),
  );

/**
 * Links that set one parameter, and go back to the first page.
 * @param {string} name
 * @param {[value: string, label: string][]} options
 */
export function choices(name, options) {
  const chosen = here().parameters[name] ?? "";
  const link = (/** @type {[string, string]} */ [value, label]) =>
    h("a", { href: within({ [name]: value, from: "" }), "aria-current": value === chosen && "true" }, label);
  return h("nav", { class: "choices", "aria-label": name }, options.map(link));
}

/**
 * @param {Child} summary
 * @param {[label: string, from: string | number | null][]} steps those with a null lead nowhere
 */
function pager(summary, steps) {
  if (steps.every(([, from]) => from === null)) return null;
  const step = (/** @type {[string, string | number | null]} */ [label, from]) =>
    h("a", { class: "button", href: from !== null && within({ from }) }, label);
  return h("nav", { class: "pager", "aria-label": "Pages" }, muted(summary), steps.map(step));
}

/** @type {(total: number, page: number) => Child} */
export function numberedPager(total, page) {
  const from = Number(here().parameters.from ?? 0);
  const hasMore = from + page < total;
  return pager(`${count(Math.min(from + 1, total))}–${count(Math.min(from + page, total))} of ${count(total)}`, [
    ["First", from > 0 ? "" : null],
    ["Previous", from > 0 ? Math.max(0, from - page) : null],
    ["Next", hasMore ? from + page : null],
    ["Last", hasMore ? total - 1 - ((total - 1) % page) : null],
  ]);
}

/** @param {string | number | null} next */
export const forwardPager = (next) =>
  pager("", [
    ["First", here().parameters.from ? "" : null],
    ["Next", next],
  ]);
