// A sandbox's shell, or a view of a process that runs there.

import { get, sandboxPath } from "../lib/api.js";
import { h, replace, update } from "../lib/dom.js";
import { sentence } from "../lib/format.js";
import { button, muted } from "../lib/widgets.js";
import { openTerminal } from "../terminal/connection.js";

const MAX_LABEL = 80;

/**
 * @param {Context} context
 * @param {string} id
 * @returns {Child}
 */
export function terminalTab({ signal }, id) {
  const shell = () => h("option", { key: "", value: "" }, "The shell");
  const choice = h(
    "select",
    { "aria-label": "What to show", onfocus: listProcesses, onchange: () => open(false) },
    shell(),
  );
  const hint = muted();
  const ended = h("div");
  const holder = h("div");
  let closing = new AbortController();

  async function listProcesses() {
    /** @type {GuestProcess[]} */
    const processes = await get(`${sandboxPath(id)}/processes`, {}, signal).catch(() => []);
    const option = (/** @type {GuestProcess} */ { id, command, has_ended }) =>
      h(
        "option",
        { key: id, value: id },
        `${has_ended ? "Output of" : "Watch"} ${command.slice(0, MAX_LABEL)}`,
      );
    if (processes.length) update(choice, [shell(), processes.map(option)]);
  }

  /** @param {string} reason */
  function onEnded(reason) {
    const again = button(choice.value ? "Watch again" : "Open the shell", () => open(true));
    replace(ended, h("div", { class: "notice", role: "status" }, h("span", {}, sentence(reason)), again));
  }

  /** @param {boolean} takesFocus */
  function open(takesFocus) {
    closing.abort();
    closing = new AbortController();
    const process = choice.value;
    hint.textContent = process
      ? "Keys are not sent to this process."
      : "Ctrl+Enter leaves the terminal. Ctrl+Shift+V pastes.";
    replace(ended, null);
    const until = AbortSignal.any([signal, closing.signal]);
    replace(
      holder,
      openTerminal({ id, process, takesFocus, signal: until, onEnded, onLeave: () => choice.focus() }),
    );
  }

  listProcesses();
  open(true);
  return [h("div", { class: "toolbar" }, choice, hint), ended, holder];
}
