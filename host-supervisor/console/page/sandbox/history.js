// One timeline of what a sandbox did, newest first.

import { get, sandboxPath } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { moment } from "../lib/format.js";
import { live } from "../lib/live.js";
import { button, empty, muted } from "../lib/widgets.js";

const FIRST_ENTRIES = 200;
const MAX_ENTRIES = 5000;

/** @param {HistoryEntry} entry */
const show = ({ unix_ms, kind, detail, from_guest, is_trouble }) =>
  h(
    "li",
    { key: `${unix_ms} ${kind}`, class: is_trouble && "trouble" },
    muted(moment(unix_ms)),
    h("span", { class: "name" }, from_guest && "guest: ", kind.replaceAll("_", " ")),
    h("code", {}, detail),
  );

/**
 * @param {Context} context
 * @param {string} id
 * @returns {Child}
 */
export function historyTab({ signal }, id) {
  let limit = FIRST_ENTRIES;
  function showMore() {
    limit = Math.min(limit * 5, MAX_ENTRIES);
    return timeline.refresh();
  }
  /** @param {{entries: HistoryEntry[], limit: number}} page */
  function render({ entries, limit }) {
    if (!entries.length)
      return empty("Nothing yet", "Commands, checkpoints and connections appear as they happen.");
    // A page may be a little short, since it ends on a whole millisecond.
    const mayHaveMore = entries.length > limit * 0.9 && limit < MAX_ENTRIES;
    return [
      h("ol", { class: "timeline card" }, entries.map(show)),
      mayHaveMore && button("Show older", showMore),
    ];
  }
  const load = async () => ({ limit, entries: await get(`${sandboxPath(id)}/history`, { limit }) });
  const timeline = live(signal, load, render);
  return timeline.element;
}
