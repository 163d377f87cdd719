// Calls of the gateway. The key stays in this tab, and leaves it only as a header.

import { here, query } from "./route.js";
/** @import { Answers } from "./answers.js" */
/** @import { Parameters } from "./route.js" */

const KEY = "mayfly-key";
const PATIENCE_MS = 15_000;

export class Failure extends Error {
  /**
   * @param {number} status zero if there was no answer
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;

/** @param {string} key */
export const keepKey = (key) => sessionStorage.setItem(KEY, key);

export const forgetKey = () => sessionStorage.removeItem(KEY);

/**
 * @template {keyof Answers} Call
 * @param {Call} call
 * @param {Parameters} parameters
 * @param {string} region empty for the gateway's own
 * @returns {Promise<Answers[Call]>}
 */
export async function ask(call, parameters = {}, region = here().parameters.region ?? "") {
  const key = sessionStorage.getItem(KEY) ?? "";
  if (!/^[!-~]+$/.test(key)) throw new Failure(401, "that is not an API key");
  if (!/^[a-z0-9-]*$/.test(region)) throw new Failure(400, "that is not a region's name");
  const headers = { authorization: `Bearer ${key}`, ...(region && { "mayfly-region": region }) };
  const url = `/dashboard/api/${call}${query(parameters)}`;
  const unanswered = () => Promise.reject(new Failure(0, "the gateway does not answer"));
  const response = await fetch(url, { headers, credentials: "omit", signal: AbortSignal.timeout(PATIENCE_MS) }).catch(
    unanswered,
  );
  const text = await response.text().catch(unanswered);
  if (response.ok) return JSON.parse(text);
  const isJson = response.headers.get("content-type") === "application/json";
  throw new Failure(response.status, isJson ? JSON.parse(text).message : text.trim().slice(0, 300));
}
