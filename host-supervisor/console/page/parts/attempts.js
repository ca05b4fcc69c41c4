// What sandboxes have changed, file by file, with a column for each.

import { get, sandboxPath, send } from "../lib/api.js";
import { ask, field } from "../lib/dialog.js";
import { h, replace } from "../lib/dom.js";
import { nameOf, plural, sentence } from "../lib/format.js";
import { live } from "../lib/live.js";
import { badge, button, code, empty, muted, sandboxLink, toast } from "../lib/widgets.js";
import { showPatch } from "./patch.js";
import { loadPreview, showPreview } from "./preview.js";

/** @typedef {{id: string, name: string, changes: Changes | null, problem: string}} Attempt */

export const MAX_ATTEMPTS = 8;
/** Files open by themselves until this many lines are shown. */
const OPEN_LINES = 4000;
/** This leaves some of the browser's connections for approvals. */
const LOADERS = 3;

/**
 * One sandbox's failure leaves the others' columns whole.
 * @param {string} id
 * @param {AbortSignal} signal
 * @returns {Promise<Attempt>}
 */
async function load(id, signal) {
  /** @type {{name: string}} */
  const { name } = await get(sandboxPath(id), {}, signal).catch(() => ({ name: "" }));
  try {
    return { id, name, changes: await get(`${sandboxPath(id)}/changes`, {}, signal), problem: "" };
  } catch (error) {
    return { id, name, changes: null, problem: sentence(error) };
  }
}

/**
 * @param {string[]} ids
 * @param {AbortSignal} signal
 */
async function loadAll(ids, signal) {
  /** @type {Attempt[]} */
  const all = [];
  const queue = ids.entries();
  async function loader() {
    for (const [at, id] of queue) all[at] = await load(id, signal);
  }
  await Promise.all(Array.from({ length: LOADERS }, loader));
  return all;
}

/**
 * Two paths can be shown by one name, once escaped, and neither may hide the other.
 * @param {ChangedFile[]} files
 */
function byUniqueName(files) {
  /** @type {Map<string, ChangedFile>} */
  const named = new Map();
  for (const file of files) {
    let name = file.name;
    for (let count = 2; named.has(name); count++) name = `${file.name} (${count})`;
    named.set(name, file);
  }
  return named;
}

/**
 * @param {string} title
 * @param {Remarks} remarks
 */
function warn(title, { first, count }) {
  const items = first.map(({ path, reason }) => h("li", {}, code(path), `: ${reason}`));
  const rest = count > first.length && h("li", {}, `and ${count - first.length} more`);
  return count > 0 && h("div", { class: "notice warn" }, h("div", {}, title, h("ul", {}, items, rest)));
}

/** @param {Workspace} workspace */
const warnOfAutorun = (workspace) =>
  warn("Read these, since tools on the host run them unasked:", workspace.autorun);

/**
 * @param {Attempt} attempt
 * @param {Workspace} workspace
 */
function apply(attempt, workspace) {
  const branch = h("input", { name: "branch", placeholder: "Optional" });
  const body = [
    h(
      "p",
      {},
      `${workspace.summary}. This merges them into `,
      code(workspace.dir),
      ". On a conflict, nothing changes.",
    ),
    warnOfAutorun(workspace),
    field(
      "New branch",
      branch,
      "With a branch, the changes are committed there, and your files stay as they are.",
    ),
  ];
  ask({ title: `Apply ${nameOf(attempt)}`, body, verb: "Apply" }, async (read) => {
    toast(
      await send(`${sandboxPath(attempt.id)}/apply`, { result: workspace.result, branch: read("branch") }),
    );
  });
}

/** @param {Attempt} attempt */
function card(attempt) {
  const { changes, problem } = attempt;
  const workspace = changes?.workspace;
  const isCut = changes?.is_cut || changes?.files.some((file) => file.is_cut);
  const whole = code(`airlock ${workspace ? "workspace diff" : "diff"} ${nameOf(attempt)}`);
  const summary =
    changes && (workspace?.summary ?? `${plural(changes.files.length, "path")} changed since the template`);
  const canApply = workspace && changes.files.length > 0;
  return h(
    "section",
    { class: "card", "aria-label": nameOf(attempt) },
    h(
      "div",
      { class: "heading" },
      h("div", {}, sandboxLink(attempt), h("div", { class: "muted" }, summary)),
      canApply && button("Apply…", () => apply(attempt, workspace), { class: "primary" }),
    ),
    problem && h("div", { class: "notice bad", role: "alert" }, h("span", {}, problem)),
    isCut &&
      h("div", { class: "notice warn" }, h("span", {}, "This is not all of it. On the host, see ", whole)),
    workspace && [warnOfAutorun(workspace), warn("Left out of the changes:", workspace.left_out)],
  );
}

/**
 * @param {AbortSignal} signal
 * @param {Attempt} attempt
 * @param {ChangedFile | undefined} file
 * @returns {Child}
 */
function cell(signal, { id, changes }, file) {
  if (!file) return h("p", { class: "muted" }, changes && !changes.is_cut ? "Unchanged" : "Not known");
  const { name, patch, path, status, lines } = file;
  const counts = lines && muted(` +${lines[0]} −${lines[1]}`);
  const contents = (/** @type {string} */ at) =>
    live(signal, () => loadPreview(id, at, signal), showPreview, { polled: false });
  return [
    h("p", {}, badge(status), counts, file.is_cut && muted(" Cut short")),
    patch ? showPatch(name, patch) : path && status !== "deleted" && contents(path).element,
  ];
}

/**
 * @param {AbortSignal} signal
 * @param {Attempt[]} attempts
 */
function show(signal, attempts) {
  const byName = attempts.map(({ changes }) => byUniqueName(changes?.files ?? []));
  const names = [...new Set(byName.flatMap((files) => [...files.keys()]))].sort();
  let lines = 0;
  const rows = names.map((name) => {
    const files = byName.map((files) => files.get(name));
    const changers = attempts.filter((_, at) => files[at]);
    const isSame = files.every((file) => file?.patch && !file.is_cut && file.patch === files[0]?.patch);
    const who = isSame ? "The same in all" : `Changed by ${changers.map(nameOf).join(", ")}`;
    const columns = h("div", { class: "columns" });
    const fill = () => attempts.map((attempt, at) => h("div", {}, cell(signal, attempt, files[at])));
    lines += files.reduce((sum, file) => sum + (file?.patch?.split("\n").length ?? 0), 0);
    const open = lines < OPEN_LINES && files.some((file) => file?.patch);
    const aside = attempts.length > 1 ? muted(who) : badge(files[0]?.status ?? "");
    const ontoggle = () => columns.hasChildNodes() || replace(columns, fill());
    return h("details", { open, ontoggle }, h("summary", {}, code(name), aside), columns);
  });
  const isUnchanged = !names.length && attempts.every(({ changes }) => changes);
  return h(
    "div",
    {},
    h("div", { class: "columns" }, attempts.map(card)),
    isUnchanged ? empty("Nothing has changed yet", "Refresh once the work has written some files.") : rows,
  );
}

/**
 * Reading changes makes the guests search their disks, so it happens only on request.
 * @param {AbortSignal} signal
 * @param {string[]} ids
 */
export function attempts(signal, ids) {
  const element = h(
    "div",
    { class: "attempts" },
    h("p", { class: "loading", role: "status" }, "Reading the changes…"),
  );
  const refresh = async () => replace(element, show(signal, await loadAll(ids, signal)));
  refresh();
  return { element, refresh };
}
