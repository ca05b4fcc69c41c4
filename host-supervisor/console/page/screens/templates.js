// Templates, their builds, and one build's log.

import { get, withQuery } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { moment } from "../lib/format.js";
import { live } from "../lib/live.js";
import { badge, code, empty, heading, muted, table, textBox } from "../lib/widgets.js";

/** @param {Template[]} templates */
const showTemplates = (templates) =>
  table(templates, (template) => template.name, [
    { title: "Name", cell: ({ name }) => h("span", { class: "name" }, name) },
    { title: "Source", cell: ({ source }) => source || muted("Built in") },
    { title: "Built", cell: ({ created_ms }) => (created_ms ? moment(created_ms) : muted("On first use")) },
  ]);

/** @param {Build} build */
const logLink = ({ id, template }) =>
  h("a", { class: "name", href: `#${withQuery("/templates/log", { id, template })}` }, template);

/**
 * @param {Me} me
 * @param {Build[]} builds
 */
function showBuilds(me, builds) {
  const how = me.is_operator ? code("airlock template build") : "an SDK's Template.build";
  if (!builds.length)
    return empty("No build logs", "Build a template with ", how, ", and its log appears here.");
  return table(builds, (build) => build.id, [
    { title: "Log", cell: logLink },
    { title: "State", cell: ({ state }) => badge(state) },
    { title: "Updated", cell: ({ updated_ms }) => moment(updated_ms) },
  ]);
}

/**
 * @param {Context} context
 * @returns {View}
 */
export function templatesScreen({ me, route, signal }) {
  if (route.path[1] === "log") {
    const title = `Build of ${route.query.get("template")}`;
    const load = () => get("/build-log", { id: route.query.get("id") ?? "" });
    const log = live(signal, load, (text) =>
      textBox("Build log", String(text) || "Nothing has been logged yet."),
    );
    return {
      title,
      content: [heading(title, h("a", { href: "#/templates" }, "All templates")), log.element],
    };
  }
  const content = [
    heading("Templates"),
    live(signal, () => get("/templates"), showTemplates).element,
    h("h2", {}, "Builds"),
    live(signal, () => get("/builds"), showBuilds.bind(null, me)).element,
  ];
  return { title: "Templates", content };
}
