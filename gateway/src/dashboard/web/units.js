// Numbers and times, for people.

const WHOLE = new Intl.NumberFormat("en");
const BRIEF = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const TWO_DIGITS = /** @type {const} */ ("2-digit");
const CLOCK = /** @type {const} */ ({ hour: TWO_DIGITS, minute: TWO_DIGITS, second: TWO_DIGITS, hourCycle: "h23" });
const TIME = new Intl.DateTimeFormat("en", CLOCK);
const EXACT = new Intl.DateTimeFormat("en", { ...CLOCK, fractionalSecondDigits: 3 });
const DAY = new Intl.DateTimeFormat("en", { month: "short", day: "numeric" });

/** @param {number} number */
export const count = (number) => WHOLE.format(number);

/** @param {number} number */
export const brief = (number) => BRIEF.format(number);

/** @param {number} number */
const rounded = (number) => Number(number.toPrecision(3)).toString();

/** @param {number} ms */
export function duration(ms) {
  const seconds = Math.round(ms / 1000);
  if (ms < 1000) return `${rounded(ms)} ms`;
  if (seconds < 60) return `${rounded(ms / 1000)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
  return `${count(Math.floor(seconds / 3600))} h ${Math.floor(seconds / 60) % 60} min`;
}

/** @param {number} size */
export function bytes(size) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(1, size)) / 10));
  const figure = power === 0 ? count(size) : rounded(size / 1024 ** power);
  return `${figure} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

/** @param {number} size */
export const mebibytes = (size) => bytes(size * 2 ** 20);

/**
 * In the reader's time zone, with the day unless that is today.
 * @param {number} unixMs
 */
export function time(unixMs, format = TIME) {
  const isToday = new Date(unixMs).toDateString() === new Date().toDateString();
  return `${isToday ? "" : `${DAY.format(unixMs)}, `}${format.format(unixMs)}`;
}

/** @param {number} unixMs */
export const exactTime = (unixMs) => time(unixMs, EXACT);

/** @param {string[]} argv */
export const command = (argv) =>
  argv.map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(" ");
