import { ask } from "../api.js";
import { h, lines } from "../dom.js";
import { badge, card, clipped, empty, muted, note, outcome, table } from "../parts.js";
import { within } from "../route.js";
import { bytes, command, count, time } from "../units.js";
/** @import { Stream } from "../answers.js" */
/** @import { Parameters } from "../route.js" */

/**
 * @param {string} name
 * @param {Stream | null | undefined} stream
 */
function pane(name, stream) {
  if (!stream || stream.total === 0) return null;
  const { text, start, end, total } = stream;
  const part = end - start === total ? "" : `the ${start > 0 ? "last" : "first"} ${bytes(end - start)} of `;
  return h(
    "div",
    { class: "stream" },
    h("h3", {}, name, muted(` ${part}${bytes(total)}`)),
    h("pre", { class: "follows", tabindex: 0, "aria-label": name }, lines(text)),
  );
}

/**
 * @param {Parameters} which
 * @param {boolean} isTruncated
 */
export async function outputCard(which, isTruncated) {
  const { stdout, stderr, missing } = await ask("output", which);
  const panes = [pane("stdout", stdout), pane("stderr", stderr)];
  return card(
    "Output",
    null,
    panes.some(Boolean) ? panes : empty(missing ?? "It has printed nothing."),
    isTruncated && note("It printed more than its limit, and the rest was dropped."),
  );
}

/**
 * A running sandbox's commands, and the output of one: the newest, unless the URL names another.
 * @param {string} id
 * @param {string | undefined} wanted
 */
export async function commandCards(id, wanted) {
  const { commands, total } = await ask("commands", { id });
  const chosen = wanted ?? commands[0]?.id;
  const link = (/** @type {string} */ one) =>
    h("a", { class: "id", href: within({ command: one }), "aria-current": one === chosen && "true" }, one);
  return [
    chosen && (await outputCard({ id, command: chosen }, false)),
    card(
      "Commands",
      total > commands.length && muted(`the last ${commands.length} of ${count(total)}`),
      table(
        commands,
        [
          ["Id", (one) => link(one.id)],
          ["State", ({ exit }) => (exit ? outcome(exit) : badge("running"))],
          ["Started", ({ started_unix_ms }) => muted(time(started_unix_ms))],
          ["Command", ({ argv }) => clipped(command(argv)), "wide"],
        ],
        "It has run no command.",
      ),
    ),
  ];
}
