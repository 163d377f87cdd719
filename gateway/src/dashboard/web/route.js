// Where the reader is. All of it is in the URL's fragment, so any view can be shared. The key never is.

/** @typedef {Record<string, string | number | null | undefined>} Parameters */

/** @param {Parameters} parameters */
export function query(parameters) {
  const given = Object.entries(parameters).filter(([, value]) => (value ?? "") !== "");
  const text = new URLSearchParams(given.map(([name, value]) => [name, `${value}`])).toString();
  return text && `?${text}`;
}

export function here() {
  const [, view = "", rest = ""] = /^#\/([^?]*)\??(.*)$/.exec(location.hash) ?? [];
  /** @type {Record<string, string | undefined>} */
  const parameters = Object.fromEntries(new URLSearchParams(rest));
  return { view: view || "overview", parameters };
}

/**
 * It stays in the region that is on show.
 * @param {string} view
 * @param {Parameters} parameters
 */
export const to = (view, parameters = {}) => `#/${view}${query({ region: here().parameters.region, ...parameters })}`;

/**
 * This view, with some parameters changed.
 * @param {Parameters} changes
 */
export const within = (changes) => to(here().view, { ...here().parameters, ...changes });
