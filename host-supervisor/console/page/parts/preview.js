// A guest's file, as text.

import { get, sandboxPath } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { textBox } from "../lib/widgets.js";

/**
 * @param {string} id
 * @param {string} path
 * @param {AbortSignal} signal
 * @returns {Promise<Preview>}
 */
export const loadPreview = (id, path, signal) => get(`${sandboxPath(id)}/file`, { path }, signal);

/** @param {Preview} preview */
export function showPreview({ name, text, is_cut }) {
  if (!text)
    return h("p", { class: "muted" }, text === null ? "This file is not text." : "This file is empty.");
  return [textBox(name, text), is_cut && h("p", { class: "muted" }, "Only the start of the file is shown.")];
}
