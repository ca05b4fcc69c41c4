// A sandbox's folders and files.

import { get, request, sandboxPath, withQuery } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { bytes, moment } from "../lib/format.js";
import { live } from "../lib/live.js";
import { button, empty, muted, table } from "../lib/widgets.js";
import { loadPreview, showPreview } from "../parts/preview.js";

/**
 * @param {string} id
 * @param {Record<string, string>} query
 * @param {string} text
 */
const link = (id, query, text) => h("a", { href: `#${withQuery(`${sandboxPath(id)}/files`, query)}` }, text);

/**
 * @param {string} id
 * @param {string} path
 * @param {string} name
 */
async function download(id, path, name) {
  const response = await request(withQuery(`${sandboxPath(id)}/download`, { path }));
  const contents = await response.blob().catch(() => {
    throw new Error("the download broke off, or is over 256 MiB; use `airlock cp` or an SDK");
  });
  const href = URL.createObjectURL(contents);
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

/**
 * @param {string} id
 * @param {Folder} folder
 */
function showFolder(id, { path, parents, entries, is_cut }) {
  /** @param {FolderEntry} entry */
  function name({ name, encoded, kind, target }) {
    if (kind === "folder") return link(id, { folder: path + encoded }, `${name}/`);
    if (kind === "other") return name;
    return [link(id, { file: path + encoded, folder: path, kind }, name), target && muted(` → ${target}`)];
  }
  const steps = [{ name: "", path: "/" }, ...parents].map((step) =>
    link(id, { folder: step.path }, `${step.name}/`),
  );
  return [
    h("nav", { class: "path", "aria-label": "Folder" }, steps),
    is_cut &&
      h(
        "div",
        { class: "notice warn" },
        h("span", {}, "This folder has more entries. List them in the terminal."),
      ),
    entries.length === 0
      ? empty("This folder is empty", "Choose a folder in the path above to go back.")
      : table(entries, (entry) => entry.encoded, [
          { title: "Name", cell: name },
          { title: "Size", cell: (entry) => entry.kind === "file" && bytes(entry.bytes), class: "tight" },
          { title: "Modified", cell: (entry) => moment(entry.modified_ms), class: "tight minor" },
        ]),
  ];
}

/**
 * A link may lead to a folder or to a file, which only trying tells.
 * @param {string} id
 * @param {URLSearchParams} query
 * @param {AbortSignal} signal
 * @returns {Promise<Folder | Preview>}
 */
function load(id, query, signal) {
  const file = query.get("file");
  const list = (/** @type {string} */ path) =>
    /** @type {Promise<Folder>} */ (get(`${sandboxPath(id)}/folder`, { path }, signal));
  if (!file) return list(query.get("folder") ?? "");
  return query.get("kind") === "link"
    ? list(file).catch(() => loadPreview(id, file, signal))
    : loadPreview(id, file, signal);
}

/**
 * @param {Context} context
 * @param {string} id
 * @returns {Child}
 */
export function filesTab({ route: { query }, signal }, id) {
  /** @param {Folder | Preview} found */
  function render(found) {
    if ("entries" in found) return showFolder(id, found);
    const save = () => download(id, query.get("file") ?? "", found.name.split("/").pop() ?? "");
    return [
      h("div", { class: "toolbar" }, h("span", { class: "path" }, found.name), button("Download", save)),
      showPreview(found),
    ];
  }
  const view = live(signal, () => load(id, query, signal), render, { polled: false });
  const back = query.has("file")
    ? link(id, { folder: query.get("folder") ?? "" }, "Back to the folder")
    : muted("Read as root.");
  return [h("div", { class: "toolbar" }, back, button("Refresh", view.refresh)), view.element];
}
