// A modal form. It stays open while its request runs, and if that fails.

import { h, replace } from "./dom.js";
import { sentence } from "./format.js";
import { toast } from "./widgets.js";

/**
 * @param {string} label
 * @param {HTMLElement} control
 */
export const field = (label, control, hint = "") =>
  h("label", { class: "field" }, h("span", {}, label), control, hint && h("small", {}, hint));

/**
 * `submit` is given a function that reads a field, without the space around it.
 * If it returns an address, the page goes there.
 * @param {{title: string, body: Child, verb: string, isDangerous?: boolean}} form
 * @param {(read: (name: string) => string) => Promise<string | void>} submit
 */
export function ask({ title, body, verb, isDangerous = false }, submit) {
  const problem = h("div");
  const confirm = h("button", { class: isDangerous ? "danger" : "primary" }, verb);
  const cancel = h(
    "button",
    { type: "button", autofocus: isDangerous, onclick: () => dialog.close() },
    "Cancel",
  );

  /** @param {SubmitEvent} event */
  async function onsubmit(event) {
    event.preventDefault();
    if (confirm.hasAttribute("aria-busy")) return;
    confirm.setAttribute("aria-busy", "true");
    cancel.textContent = "Hide";
    const values = new FormData(form);
    try {
      const next = await submit((name) => String(values.get(name) ?? "").trim());
      // Whoever has hidden the dialog is doing something else by now.
      if (next && dialog.open) location.hash = next;
      dialog.close();
    } catch (error) {
      if (!dialog.open) toast(error, true);
      replace(problem, h("div", { class: "notice bad", role: "alert" }, h("span", {}, sentence(error))));
    }
    confirm.removeAttribute("aria-busy");
    cancel.textContent = "Cancel";
  }

  const buttons = h("div", { class: "actions" }, cancel, confirm);
  const form = h("form", { onsubmit }, h("h2", {}, title), body, problem, buttons);
  /** @type {HTMLDialogElement} */
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
}
