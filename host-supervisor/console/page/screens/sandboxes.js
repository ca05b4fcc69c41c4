// All sandboxes, a page at a time.

import { get } from "../lib/api.js";
import { h, update } from "../lib/dom.js";
import { bytes, moment, nameOf } from "../lib/format.js";
import { live } from "../lib/live.js";
import {
  badge,
  button,
  chips,
  code,
  empty,
  heading,
  meter,
  muted,
  sandboxLink,
  table,
} from "../lib/widgets.js";
import { checkpoint, create, fork, pauseOrResume, remove } from "../parts/actions.js";
import { MAX_ATTEMPTS } from "../parts/attempts.js";

/** @typedef {SandboxRow & {sample?: Sample | null}} Row */

/** @param {Row} row */
const cpu = ({ sample }) =>
  sample ? [meter(sample.cpu_percent, 100, "CPU"), `${Math.round(sample.cpu_percent)}%`] : muted("–");

/** @param {Row} row */
const memory = ({ sample }) =>
  sample
    ? [meter(sample.memory_used_bytes, sample.memory_total_bytes, "Memory"), bytes(sample.memory_used_bytes)]
    : muted("–");

/**
 * @param {Context} context
 * @returns {View}
 */
export function sandboxesScreen({ me, route, signal }) {
  let offset = 0;
  /** @type {Map<string, Row>} */
  const selected = new Map();
  const selection = h("div", { class: "actions" });
  const search = h("input", {
    type: "search",
    value: route.query.get("search") ?? "",
    placeholder: "Search by name, label, template or state",
    "aria-label": "Search",
    oninput: () => {
      history.replaceState(null, "", `#/sandboxes?${new URLSearchParams({ search: search.value })}`);
      goTo(0);
    },
  });

  /**
   * @param {number} wanted
   * @returns {Promise<void>}
   */
  function goTo(wanted) {
    offset = wanted;
    return list.refresh();
  }

  function showSelection() {
    const count = selected.size;
    const compare = () => location.assign(`#/compare/${[...selected.keys()].join(",")}`);
    const title = `Select from 2 to ${MAX_ATTEMPTS} sandboxes`;
    update(selection, [
      count > 0 && muted(`${count} selected`),
      button("Compare", compare, { disabled: count < 2 || count > MAX_ATTEMPTS, title }),
      button("Remove", () => remove([...selected.values()], deselect), { disabled: count === 0 }),
    ]);
  }

  /** @param {string} id */
  function deselect(id) {
    selected.delete(id);
    showSelection();
  }

  /** @param {Row} row */
  function checkbox(row) {
    const onchange = () => {
      if (!selected.delete(row.id)) selected.set(row.id, row);
      showSelection();
    };
    return h("input", {
      type: "checkbox",
      checked: selected.has(row.id),
      "aria-label": `Select ${nameOf(row)}`,
      onchange,
    });
  }

  async function load() {
    /** @type {SandboxPage} */
    const page = await get("/sandboxes", { text: search.value, offset });
    const ids = page.sandboxes.map(({ id }) => id).join(",");
    /** @type {Activity[]} */
    const activity = ids ? await get("/activity", { ids }) : [];
    const withActivity = (/** @type {Row} */ row) => ({
      ...row,
      ...activity.find(({ id }) => id === row.id),
    });
    return { ...page, sandboxes: page.sandboxes.map(withActivity) };
  }

  /** @param {SandboxPage} page */
  function pager({ matching, offset, page_rows, sandboxes }) {
    return h(
      "nav",
      { class: "actions pager", "aria-label": "Pages" },
      muted(`${offset + 1} to ${offset + sandboxes.length} of ${matching.toLocaleString()}`),
      button("Newer", () => goTo(Math.max(offset - page_rows, 0)), { disabled: offset === 0 }),
      button("Older", () => goTo(offset + page_rows), { disabled: offset + page_rows >= matching }),
    );
  }

  /** @param {Row} row */
  const actions = (row) => [
    pauseOrResume(row),
    button("Checkpoint", () => checkpoint(row)),
    button("Fork", () => fork(me, "sandboxes", row)),
  ];

  /** @param {SandboxPage} page */
  function render(page) {
    if (page.total === 0) {
      const how = me.is_operator
        ? ["run ", code("airlock agent claude"), " in a project."]
        : "create one with an SDK.";
      return empty("No sandboxes yet", "Choose New sandbox, or ", how);
    }
    if (page.matching === 0) return empty("Nothing matches", "Try fewer words, or clear the search.");
    /** @type {Row[]} */
    const rows = page.sandboxes;
    const hasOthers = rows.some(({ owner }) => owner !== me.owner);
    return [
      table(rows, (row) => row.id, [
        { title: "", cell: checkbox, class: "tight" },
        { title: "Sandbox", cell: (row) => [sandboxLink(row), " ", chips(row.labels)] },
        { title: "State", cell: (row) => badge(row.state), class: "tight" },
        { title: "Owner", cell: hasOthers && ((row) => row.owner), class: "minor" },
        { title: "Template", cell: (row) => row.template, class: "minor" },
        { title: "CPU", cell: cpu, class: "tight use minor" },
        { title: "Memory", cell: memory, class: "tight use" },
        { title: "Created", cell: (row) => moment(row.created_ms), class: "tight minor" },
        { title: "Actions", cell: actions, class: "tight minor buttons" },
      ]),
      page.matching > page.page_rows && pager(page),
    ];
  }

  const list = live(signal, load, render);
  showSelection();
  const content = [
    heading(
      "Sandboxes",
      button("New sandbox", () => create(me), { class: "primary" }),
    ),
    h("div", { class: "toolbar" }, search, selection),
    list.element,
  ];
  return { title: "Sandboxes", content };
}
