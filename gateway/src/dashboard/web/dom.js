// Building the page. A string only ever becomes a text node, so no text can be taken for markup.

/** @typedef {Node | string | false | null | undefined | Child[]} Child */
/** @typedef {Record<string, string | number | boolean | undefined>} Attributes */

const SVG = "http://www.w3.org/2000/svg";
const MAX_CHARACTERS = 4096;
/** Controls, bidi and zero-width marks, and separators of lines. */
const UNSEEN = /[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;

/** @param {string} character */
function spell(character) {
  const code = (character.codePointAt(0) ?? 0).toString(16);
  if (character === "\n") return "\\n";
  return code.length <= 2 ? `\\x${code.padStart(2, "0")}` : `\\u{${code}}`;
}

/**
 * One bounded line, in which nothing is hidden.
 * @param {string} text
 */
function line(text) {
  const bounded = text.length > MAX_CHARACTERS ? `${text.slice(0, MAX_CHARACTERS)}…` : text;
  return bounded.replace(UNSEEN, spell);
}

/**
 * The same for text that keeps its lines and tabs, and that the server has bounded.
 * @param {string} text
 */
export function lines(text) {
  const spellUnlessSpace = (/** @type {string} */ one) => ("\n\t".includes(one) ? one : spell(one));
  return document.createTextNode(text.replaceAll("\r\n", "\n").replace(UNSEEN, spellUnlessSpace));
}

/**
 * @param {Element} element
 * @param {Child} child
 */
function append(element, child) {
  if (Array.isArray(child)) child.forEach((one) => append(element, one));
  else if (child) element.append(typeof child === "string" ? line(child) : child);
}

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === undefined || value === false) continue;
    element.setAttribute(name, value === true ? "" : name === "title" ? line(`${value}`) : `${value}`);
  }
  append(element, children);
  return element;
}

/** @type {(tag: string, attributes?: Attributes, ...children: Child[]) => HTMLElement} */
export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

/** @type {(tag: string, attributes?: Attributes, ...children: Child[]) => SVGElement} */
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS(SVG, tag), attributes, children);

/**
 * Changes only what differs, so that an update keeps the focus, the selection and what has been typed.
 * An element with the class `follows` stays scrolled to its end, unless the reader has left the end.
 * @param {ChildNode} shown
 * @param {ChildNode} wanted
 */
export function patch(shown, wanted) {
  if (shown.isEqualNode(wanted)) return;
  if (shown instanceof Text && wanted instanceof Text) {
    if (wanted.data.startsWith(shown.data)) shown.appendData(wanted.data.slice(shown.length));
    else shown.data = wanted.data;
    return;
  }
  if (!(shown instanceof Element && wanted instanceof Element) || shown.tagName !== wanted.tagName) {
    shown.replaceWith(wanted);
    return;
  }
  // Once the reader has changed one of these, it no longer follows its attribute.
  if (shown instanceof HTMLOptionElement) shown.selected = wanted.hasAttribute("selected");
  if (shown instanceof HTMLInputElement) shown.value = wanted.getAttribute("value") ?? "";
  for (const { name } of [...shown.attributes]) {
    if (!wanted.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  const follows = shown.matches(".follows") && shown.scrollHeight - shown.scrollTop - shown.clientHeight < 8;
  const [before, after] = [[...shown.childNodes], [...wanted.childNodes]];
  before.slice(after.length).forEach((child) => child.remove());
  after.forEach((child, place) => (before[place] ? patch(before[place], child) : shown.append(child)));
  if (follows) shown.scrollTop = shown.scrollHeight;
}
