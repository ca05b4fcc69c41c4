// One sandbox: what it is, and a tab for each view of it.

import { get, nullIfGone, sandboxPath } from "../lib/api.js";
import { h, replace, update } from "../lib/dom.js";
import { bytes, moment, nameOf, plural, sentence } from "../lib/format.js";
import { live } from "../lib/live.js";
import { badge, button, chips, muted } from "../lib/widgets.js";
import { checkpoint, fork, pauseOrResume, remove } from "../parts/actions.js";
import { attempts } from "../parts/attempts.js";
import { layout, question } from "../parts/waiting.js";
import { egressTab } from "./egress.js";
import { filesTab } from "./files.js";
import { historyTab } from "./history.js";
import { terminalTab } from "./terminal.js";
import { treeTab } from "./tree.js";
import { usageTab } from "./usage.js";

const TITLES = ["Tree", "History", "Terminal", "Files", "Changes", "Usage", "Egress"];

/** @type {Map<string, (context: Context, id: string) => Child>} */
const TABS = new Map([
  ["history", historyTab],
  ["terminal", terminalTab],
  ["files", filesTab],
  ["changes", changesTab],
  ["usage", usageTab],
  ["egress", egressTab],
]);

/**
 * @param {Context} context
 * @param {string} id
 * @returns {Child}
 */
function changesTab({ signal }, id) {
  const { element, refresh } = attempts(signal, [id]);
  const about = muted(
    "To see attempts side by side, compare forks in the tree, or select sandboxes in the list.",
  );
  return [h("div", { class: "toolbar" }, about, button("Refresh", refresh)), element];
}

/**
 * @param {Me} me
 * @param {Sandbox} sandbox
 */
function facts(me, { id, name, owner, template, cpus, memory_bytes, backend, node, ...rest }) {
  const all = [
    name && id,
    owner !== me.owner && `owned by ${owner}`,
    template,
    `${plural(cpus, "CPU")}, ${bytes(memory_bytes)}`,
    node ? `${backend} on ${node}` : backend,
    `created ${moment(rest.created_ms)}`,
    rest.expires_ms && `${rest.pauses ? "pauses" : "is removed"} at ${moment(rest.expires_ms)}`,
    rest.wakes && "wakes when it is used",
    rest.is_held && "its commands are held",
  ];
  return all.filter(Boolean).join(" · ");
}

/**
 * @param {Me} me
 * @param {Sandbox} sandbox
 */
const header = (me, sandbox) => [
  h(
    "div",
    { class: "heading" },
    h("div", { class: "title" }, h("h1", {}, nameOf(sandbox)), badge(sandbox.state)),
    h(
      "div",
      { class: "actions" },
      pauseOrResume(sandbox),
      button("Checkpoint", () => checkpoint(sandbox)),
      button("Fork", () => fork(me, "sandboxes", sandbox)),
      button("Remove", () =>
        remove([sandbox], (id) => location.hash.includes(id) && location.assign("#/sandboxes")),
      ),
    ),
  ),
  h("p", { class: "facts" }, muted(facts(me, sandbox)), " ", chips(sandbox.labels)),
  sandbox.cause && h("div", { class: "notice bad" }, h("span", {}, sentence(sandbox.cause))),
];

/** @param {string} id */
const gone = (id) => [
  h("div", { class: "heading" }, h("h1", {}, id)),
  h(
    "div",
    { class: "notice" },
    h("span", {}, "There is no such sandbox. If it was removed, its history may remain."),
  ),
];

/**
 * @param {Context} context
 * @returns {View}
 */
export function sandboxScreen({ me, route, signal }) {
  const id = route.path[1] ?? "";
  const about = live(
    signal,
    () => /** @type {Promise<Sandbox>} */ (get(sandboxPath(id))).catch(nullIfGone),
    (sandbox) => (sandbox ? header(me, sandbox) : gone(id)),
  );
  const loadWaiting = async () =>
    /** @type {Waiting[]} */ (await get("/waiting")).filter(({ sandbox }) => sandbox === id);
  const waiting = live(signal, loadWaiting, (own) => own.map(question), { quiet: true, layout });
  const tabs = h("nav", { class: "tabs", "aria-label": "Views of the sandbox" });
  const panel = h("div");
  let leaving = new AbortController();

  /** @param {Route} route */
  function navigate(route) {
    const [screen, wanted, tab = "tree"] = route.path;
    if (screen !== "sandboxes" || wanted !== id) return false;
    leaving.abort();
    leaving = new AbortController();
    const link = (/** @type {string} */ title, name = title.toLowerCase()) =>
      h("a", { href: `#${sandboxPath(id)}/${name}`, "aria-current": name === tab && "page" }, title);
    update(
      tabs,
      TITLES.map((title) => link(title)),
    );
    const context = { me, route, signal: AbortSignal.any([signal, leaving.signal]) };
    replace(panel, (TABS.get(tab) ?? treeTab)(context, id));
    return true;
  }

  navigate(route);
  return { title: id, content: [about.element, waiting.element, tabs, panel], navigate };
}
