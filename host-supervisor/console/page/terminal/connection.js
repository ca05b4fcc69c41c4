// Joins a display, the keyboard and the mouse to a terminal's WebSocket.

import { sandboxPath, session, withQuery } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { Display } from "./display.js";
import { encodeKey, encodePaste } from "./keys.js";

const MAX_MESSAGE_BYTES = 64 << 10;
const WHEEL_ROWS = 3;
const WHEEL_UP = 64;

/**
 * @typedef {object} Options
 * @property {string} id
 * @property {string} process This is empty for a new shell.
 * @property {boolean} takesFocus
 * @property {AbortSignal} signal
 * @property {(reason: string) => void} onEnded
 * @property {() => void} onLeave
 */

/**
 * It connects once it is on the page, and so has a size.
 * @param {Options} options
 */
export function openTerminal({ id, process, takesFocus, signal, onEnded, onLeave }) {
  const display = new Display();
  /** @type {WebSocket | undefined} */
  let socket;
  /** @type {Partial<Frame>} */
  let modes = {};
  let reason = "the terminal's connection has closed";
  /** @type {(string | Uint8Array<ArrayBuffer>)[]} */
  const unsent = [];

  /** @param {(string | Uint8Array<ArrayBuffer>)[]} messages */
  function send(...messages) {
    unsent.push(...messages);
    if (socket?.readyState === WebSocket.OPEN) for (const message of unsent.splice(0)) socket.send(message);
  }

  /** @param {string} text */
  function type(text) {
    const bytes = new TextEncoder().encode(text);
    for (let at = 0; at < bytes.length; at += MAX_MESSAGE_BYTES)
      send(bytes.slice(at, at + MAX_MESSAGE_BYTES));
  }

  /** @param {number} rows */
  const scroll = (rows) => send(JSON.stringify({ scroll: rows }));

  /** @param {KeyboardEvent} event */
  function onkeydown(event) {
    if (event.isComposing) return;
    const keys = encodeKey(event, Boolean(modes.application_cursor));
    const page = Math.floor((modes.height ?? 0) / 2);
    if (event.ctrlKey && event.key === "Enter") onLeave();
    else if (event.shiftKey && event.key.startsWith("Page")) scroll(event.key === "PageUp" ? page : -page);
    else if (keys && !process) type(keys);
    else return;
    event.preventDefault();
  }

  /** @param {Partial<InputEvent>} event */
  function oninput({ isComposing }) {
    if (isComposing) return;
    type(keyboard.value);
    keyboard.value = "";
  }

  /** @param {ClipboardEvent} event */
  function onpaste(event) {
    event.preventDefault();
    type(encodePaste(event.clipboardData?.getData("text/plain") ?? "", Boolean(modes.bracketed_paste)));
  }

  /**
   * With Shift, the mouse selects text even in a program that wants it.
   * @param {MouseEvent} event
   * @param {number} button
   */
  function reportMouse(event, button) {
    if (!modes.wants_mouse || event.shiftKey || process) return false;
    const { rows, columns } = display.cellsTo(event);
    type(
      `\x1b[<${button};${Math.max(columns, 0) + 1};${Math.max(rows, 0) + 1}${event.type === "mouseup" ? "m" : "M"}`,
    );
    event.preventDefault();
    return true;
  }

  /** @param {WheelEvent} event */
  function onwheel(event) {
    const isUp = event.deltaY < 0;
    if (!event.deltaY || reportMouse(event, isUp ? WHEEL_UP : WHEEL_UP + 1)) return;
    event.preventDefault();
    const arrow = encodeKey({ key: isUp ? "ArrowUp" : "ArrowDown" }, Boolean(modes.application_cursor));
    if (modes.is_alternate) type(arrow ?? "");
    else scroll(isUp ? WHEEL_ROWS : -WHEEL_ROWS);
  }

  /** @param {MouseEvent} event */
  function onbutton(event) {
    const isDone = event.type === "mouseup" && getSelection()?.isCollapsed;
    if (reportMouse(event, event.button) || isDone) keyboard.focus();
  }

  /** @param {MessageEvent<string>} event */
  function onmessage({ data }) {
    /** @type {Frame | {ended: string}} */
    const message = JSON.parse(data);
    if ("ended" in message) {
      reason = message.ended;
      return;
    }
    modes = message;
    display.draw(message);
  }

  function fit() {
    if (!element.offsetParent) return;
    const size = display.cellsTo();
    if (socket) return send(JSON.stringify({ resize: size }));
    const path = withQuery(`/api${sandboxPath(id)}/terminal`, process ? { ...size, process } : size);
    socket = new WebSocket(location.origin.replace(/^http/, "ws") + path, ["airlock", session() ?? "none"]);
    socket.addEventListener("open", () => send());
    socket.addEventListener("message", onmessage);
    socket.addEventListener("close", () => onEnded(reason), { signal });
    if (takesFocus) keyboard.focus();
  }

  const typing = { onkeydown, oninput, oncompositionend: oninput, onpaste };
  const plain = { autocapitalize: "off", autocomplete: "off", autocorrect: "off", spellcheck: "false" };
  const keyboard = h("textarea", { "aria-label": "Terminal input", ...plain, ...typing });
  const pointing = { onwheel, onmousedown: onbutton, onmouseup: onbutton };
  const element = h("div", { class: "terminal", ...pointing }, display.element, keyboard);
  const observer = new ResizeObserver(fit);
  observer.observe(display.element);
  signal.addEventListener("abort", () => {
    observer.disconnect();
    socket?.close();
  });
  return element;
}
