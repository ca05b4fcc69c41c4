// A part of the page that loads its data, shows how that goes, and keeps it current.

import { events } from "./api.js";
import { h, update } from "./dom.js";
import { sentence } from "./format.js";

const INTERVAL_MS = 2000;
const SETTLE_MS = 700;

/**
 * @template T
 * @typedef {object} Options
 * @property {boolean} [polled] Otherwise it loads once, and again on request, or after an action if it had failed.
 * @property {boolean} [inBackground] It is polled in a hidden tab too.
 * @property {boolean} [quiet] It shows neither that it loads nor that it has failed.
 * @property {(data: T) => unknown} [layout] When this changes, the buttons rest for a moment, so that a click
 *   can't land on one that has just moved under the pointer.
 */

/**
 * @template T
 * @param {AbortSignal} signal
 * @param {() => Promise<T>} load
 * @param {(data: T) => Child} render
 * @param {Options<T>} options
 */
export function live(signal, load, render, { polled = true, inBackground, quiet, layout } = {}) {
  const status = h("div", {}, !quiet && h("p", { class: "loading", role: "status" }, "Loading…"));
  const content = h("div");
  let shown = "";
  let laidOut = "";
  let settling = 0;
  let newest = 0;
  let isLoading = false;
  let hasFailed = false;

  async function refresh() {
    const mine = ++newest;
    isLoading = true;
    const [outcome] = await Promise.allSettled([load()]);
    if (mine !== newest || signal.aborted) return;
    isLoading = false;
    hasFailed = outcome.status === "rejected";
    content.classList.toggle("stale", hasFailed);
    if (outcome.status === "rejected") {
      const retry = h("button", { onclick: refresh }, "Try again");
      const said = h("span", {}, sentence(outcome.reason));
      update(status, !quiet && h("div", { class: "notice bad", role: "alert" }, said, retry));
      return;
    }
    update(status, null);
    const json = JSON.stringify(outcome.value);
    if (json !== shown) update(content, render(outcome.value));
    shown = json;
    if (layout) settle(JSON.stringify(layout(outcome.value)));
  }

  /** @param {string} now */
  function settle(now) {
    if (now === laidOut) return;
    laidOut = now;
    content.setAttribute("aria-disabled", "true");
    clearTimeout(settling);
    settling = setTimeout(() => content.removeAttribute("aria-disabled"), SETTLE_MS);
  }

  const poll = () => polled && !isLoading && (inBackground || !document.hidden) && refresh();
  const timer = setInterval(poll, INTERVAL_MS);
  signal.addEventListener("abort", () => clearInterval(timer));
  document.addEventListener("visibilitychange", poll, { signal });
  events.addEventListener("changed", () => (polled || hasFailed) && refresh(), { signal });
  refresh();
  return { element: h("div", {}, status, content), refresh };
}
