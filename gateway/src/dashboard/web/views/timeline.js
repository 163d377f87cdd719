// What the audit log has on one task or sandbox.

import { ask } from "../api.js";
import { h } from "../dom.js";
import { badge, empty, muted, note, outcome, tone } from "../parts.js";
import { command, count, exactTime } from "../units.js";
/** @import { Event, Result } from "../answers.js" */
/** @import { Visit } from "../parts.js" */

const MAX_EVENTS = 500;
/** Of about 32 MiB each. */
const MAX_STRETCHES = 32;

/** @param {Event} event */
function entry(event) {
  const { unix_ms, kind, worker, attempt, argv, detail, action, sighting } = event;
  const state = sighting?.denied ? "denied" : (event.outcome ?? sighting?.severity ?? "running");
  const said = [
    h("b", {}, action || kind),
    kind === "started" && `on ${worker}${attempt > 1 ? `, attempt ${attempt}` : ""}`,
    kind === "ended" && outcome(event),
    sighting && kind !== "command" && h("code", {}, sighting.target),
    sighting?.denied && badge("denied"),
    sighting?.tripwire && badge(sighting.severity, sighting.tripwire),
    sighting && sighting.count > 1 && muted(`${count(sighting.count)} times`),
    argv.length > 0 && h("code", {}, command(argv)),
    detail && muted(detail),
  ];
  return h("li", { class: tone(state) }, h("time", {}, exactTime(unix_ms)), h("div", {}, said));
}

/** Reads each stretch of the log once, and then follows its end. */
export class Timeline {
  /** @type {Event[]} */
  events = [];
  #dropped = 0;
  #cursor = 0;
  #stretchesLeft = MAX_STRETCHES;
  #isCaughtUp = false;
  #isComplete = false;

  /**
   * @param {Visit} visit
   * @param {number} since
   * @param {Result | null} result it is committed with the last event, so none can follow
   */
  async advance(visit, since, result) {
    if (this.#isComplete || this.#stretchesLeft === 0) return;
    const found = await ask("events", { id: visit.parameters.id, since, from: this.#cursor });
    this.events.push(...found.events);
    // The first half and the last stay, since how it began and ended matter most.
    this.#dropped += found.dropped + this.events.splice(MAX_EVENTS / 2, this.events.length - MAX_EVENTS).length;
    [this.#cursor, this.#isCaughtUp] = [found.cursor, found.done];
    this.#stretchesLeft = found.done ? MAX_STRETCHES : this.#stretchesLeft - 1;
    const last = this.events.findLast(({ kind }) => kind === "ended");
    const hasEnd = result && last && last.outcome === result.outcome && last.detail === result.reason;
    this.#isComplete = Boolean(result && (found.done || (hasEnd && last.attempt >= result.attempts)));
    visit.isSearching ||= this.#isSearching;
  }

  get #isSearching() {
    return !this.#isCaughtUp && !this.#isComplete && this.#stretchesLeft > 0;
  }

  get isAbsent() {
    return this.events.length === 0 && !this.#isSearching;
  }

  draw() {
    return [
      this.events.length > 0 && h("ol", { class: "timeline" }, this.events.map(entry)),
      this.isAbsent && empty("The audit log has nothing on it."),
      this.#isSearching && note("Searching the audit log…"),
      this.#dropped > 0 && note(`${count(this.#dropped)} events are left out. \`mayfly audit --id\` prints all.`),
      this.#stretchesLeft === 0 &&
        note("The search stopped before the log's end. `mayfly audit --id` reads all of it."),
    ];
  }
}
