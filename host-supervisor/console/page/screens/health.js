// The host, the cluster and each owner's account.

import { get, send } from "../lib/api.js";
import { h, replace } from "../lib/dom.js";
import { bytes, sentence } from "../lib/format.js";
import { live } from "../lib/live.js";
import { badge, button, heading, meter, muted, table } from "../lib/widgets.js";

/**
 * @param {string} title
 * @param {number} used
 * @param {number | null} limit
 * @param {(amount: number) => string} show
 */
const figure = (title, used, limit, show) =>
  h(
    "div",
    { class: "card figure" },
    muted(title),
    h("div", {}, h("strong", {}, show(used)), limit !== null && muted(` of ${show(limit)}`)),
    limit !== null && meter(used, limit, title),
  );

/** @param {number} amount */
const count = (amount) => amount.toLocaleString();

/** @param {Capacity} host */
const showHost = (host) =>
  h(
    "div",
    { class: "figures" },
    figure("Guests' memory", host.guest_memory_bytes, host.guest_memory_limit_bytes, bytes),
    figure("Guests' CPUs", host.guest_cpus, null, count),
    figure("Free memory", host.host_free_memory_bytes, null, bytes),
    figure("Free disk", host.host_free_disk_bytes, null, bytes),
  );

/** @param {ClusterNode} node */
const memory = ({ memory_bytes: used, memory_limit_bytes: limit }) =>
  limit > 0 && [meter(used, limit, "Memory"), `${bytes(used)} of ${bytes(limit)}`];

/** @param {ClusterNode[]} nodes */
const showNodes = (nodes) =>
  table(nodes, (node) => node.name, [
    { title: "Node", cell: ({ name }) => h("span", { class: "name" }, name) },
    { title: "State", cell: ({ state }) => badge(state) },
    { title: "Running", cell: ({ running, sandboxes }) => `${running} of ${sandboxes}` },
    { title: "Memory", cell: memory, class: "use" },
    { title: "VMM", cell: ({ vmm }) => vmm, class: "minor" },
  ]);

/** @param {Account} account */
function showAccount({ owner, lines }) {
  const figures = lines.map(({ resource, used, limit, is_bytes }) =>
    figure(resource.replaceAll("_", " "), used, limit, is_bytes ? bytes : count),
  );
  return h(
    "section",
    { key: owner },
    h("h2", {}, `Quota of ${owner}`),
    h("div", { class: "figures" }, figures),
  );
}

/** @param {Health} health */
const render = ({ host, fallback_warning, cluster_error, nodes, accounts }) => [
  fallback_warning && h("div", { class: "notice warn" }, h("span", {}, sentence(fallback_warning))),
  cluster_error && h("div", { class: "notice bad" }, h("span", {}, sentence(cluster_error))),
  host && showHost(host),
  nodes && nodes.length > 0 && [h("h2", {}, "Cluster"), showNodes(nodes)],
  accounts.map(showAccount),
];

/**
 * @param {Context} context
 * @returns {View}
 */
export function healthScreen({ me, signal }) {
  const checks = h("div");
  async function examine() {
    /** @type {Finding[]} */
    const findings = await send("/health/examine");
    const shown = table(findings, (_, index) => index, [
      { title: "Check", cell: ({ check }) => check, class: "tight" },
      { title: "Result", cell: ({ status }) => badge(status), class: "tight" },
      { title: "Detail", cell: ({ detail }) => detail },
    ]);
    replace(checks, shown);
  }
  const content = [
    heading("Health", me.is_operator && button("Check the host", examine)),
    checks,
    live(signal, () => get("/health"), render).element,
  ];
  return { title: "Health", content };
}
