// Small parts that most screens have.

import { sandboxPath } from "./api.js";
import { h, replace } from "./dom.js";
import { nameOf, sentence } from "./format.js";

const NOTICE_MS = 6000;
/** @type {Record<string, string>} */
const TONES = {
  added: "good",
  allowed: "good",
  ok: "good",
  ready: "good",
  running: "good",
  building: "warn",
  draining: "warn",
  full: "warn",
  hung: "warn",
  modified: "warn",
  pending: "warn",
  stalled: "warn",
  warning: "warn",
  deleted: "bad",
  denied: "bad",
  error: "bad",
  failed: "bad",
  lost: "bad",
};

export const toasts = h("div", { class: "toasts", "aria-live": "polite" });

/**
 * A failure stays until it is dismissed, or something else is said.
 * @param {unknown} said
 */
export function toast(said, isFailure = false) {
  const dismiss = h("button", { onclick: () => box.remove() }, "Dismiss");
  /** @type {HTMLElement} */
  const box = h(
    "div",
    { class: `notice ${isFailure ? "bad" : "good"}` },
    h("span", {}, sentence(said)),
    dismiss,
  );
  replace(toasts, box);
  if (!isFailure) setTimeout(() => box.remove(), NOTICE_MS);
}

/**
 * The button is busy while its work runs, and a failure is told.
 * @param {string} label
 * @param {() => unknown} work
 * @param {import("./dom.js").Props} props
 */
export function button(label, work, props = {}) {
  /** @param {Event} event */
  async function onclick(event) {
    const pressed = /** @type {Element} */ (event.currentTarget);
    if (pressed.closest("[aria-busy], [aria-disabled]")) return;
    pressed.setAttribute("aria-busy", "true");
    try {
      await work();
    } catch (error) {
      toast(error, true);
    }
    pressed.removeAttribute("aria-busy");
  }
  return h("button", { key: label, type: "button", onclick, ...props }, label);
}

/** @param {string} state */
export const badge = (state) => h("span", { class: `badge ${TONES[state] ?? ""}` }, state);

/** @param {string[]} texts */
export const chips = (texts) =>
  h(
    "span",
    { class: "chips" },
    texts.map((text) => h("code", {}, text)),
  );

/** @param {Child[]} parts */
export const muted = (...parts) => h("span", { class: "muted" }, parts);

/** @param {string} text */
export const code = (text) => h("code", {}, text);

/** @param {{id: string, name?: string}} sandbox */
export const sandboxLink = (sandbox) =>
  h("a", { class: "name", href: `#${sandboxPath(sandbox.id)}` }, nameOf(sandbox));

/**
 * @param {string} title
 * @param {Child[]} actions
 */
export const heading = (title, ...actions) =>
  h("div", { class: "heading" }, h("h1", {}, title), h("div", { class: "actions" }, actions));

/**
 * @param {string} title
 * @param {Child[]} advice
 */
export const empty = (title, ...advice) =>
  h("div", { class: "empty" }, h("h2", {}, title), h("p", {}, advice));

/**
 * @param {number} used
 * @param {number} limit
 * @param {string} label
 */
export const meter = (used, limit, label) =>
  h("meter", { value: used, max: limit, high: limit * 0.9, optimum: 0, "aria-label": label });

/**
 * A column with no `cell` is left out. One that is `minor` is hidden in a narrow window.
 * @template T
 * @param {T[]} rows
 * @param {(row: T, index: number) => string | number} key
 * @param {{title: string, cell: false | ((row: T) => Child), class?: string}[]} columns
 */
export function table(rows, key, columns) {
  const shown = columns.filter((column) => column.cell);
  const titles = shown.map((column) => h("th", { scope: "col", class: column.class }, column.title));
  const cells = (/** @type {T} */ row) =>
    shown.map((column) => h("td", { class: column.class }, column.cell ? column.cell(row) : null));
  const body = rows.map((row, index) => h("tr", { key: key(row, index) }, cells(row)));
  return h(
    "div",
    { class: "table" },
    h("table", {}, h("thead", {}, h("tr", {}, titles)), h("tbody", {}, body)),
  );
}

/**
 * A long text, which the keyboard can scroll.
 * @param {string} label
 * @param {Child} text
 */
export const textBox = (label, text) =>
  h("pre", { class: "text", tabindex: 0, role: "region", "aria-label": label }, text);
