// The checkpoints and forks around a sandbox.

import { get, sandboxPath } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { moment, nameOf } from "../lib/format.js";
import { live } from "../lib/live.js";
import { badge, button, code, empty, muted, sandboxLink } from "../lib/widgets.js";
import { fork, rollBack } from "../parts/actions.js";
import { MAX_ATTEMPTS } from "../parts/attempts.js";

/** @typedef {{node: TreeNode, children: Branch[]}} Branch */

/** @param {TreeNode[]} nodes */
function nest(nodes) {
  /** @type {Branch[]} */
  const path = [];
  for (const node of nodes) {
    const branch = { node, children: [] };
    path[node.depth - 1]?.children.push(branch);
    path[node.depth] = branch;
  }
  return path.slice(0, 1);
}

/** @param {Branch[]} children */
function compareLink(children) {
  const ids = children.flatMap(({ node }) => (node.kind === "sandbox" ? node.id : [])).slice(-MAX_ATTEMPTS);
  return (
    ids.length > 1 &&
    h("a", { class: "button", href: `#/compare/${ids.join(",")}` }, `Compare ${ids.length} forks`)
  );
}

/**
 * @param {Me} me
 * @param {string} id
 * @param {TreeNode[]} nodes
 */
function render(me, id, nodes) {
  const byId = new Map(nodes.map((node) => [node.id, node]));
  const viewed = byId.get(id);
  /** @type {Map<string, string>} */
  const lastCheckpoints = new Map();

  /** @param {Checkpoint} checkpoint */
  function describeCheckpoint(checkpoint) {
    const { id, name, sandbox, parent, trigger, created_ms } = checkpoint;
    const previous = lastCheckpoints.get(sandbox);
    lastCheckpoints.set(sandbox, id);
    const from = previous && parent !== previous && byId.get(parent ?? "");
    const owner = byId.get(sandbox);
    return [
      h("span", { class: "name" }, name || (trigger ? "Turn" : "Checkpoint")),
      trigger && code(trigger),
      muted(`${moment(created_ms)} · ${id}`, from && ` · after a rollback to ${nameOf(from)}`),
      owner?.kind === "sandbox" && owner.parent === id && badge(`${nameOf(owner)} went on from here`),
    ];
  }

  /** @param {TreeNode} node */
  function describe(node) {
    if (node.kind === "checkpoint") return describeCheckpoint(node);
    if (node.kind === "removed") return [sandboxLink(node), badge("removed")];
    return [sandboxLink(node), badge(node.state), muted(moment(node.created_ms))];
  }

  /**
   * @param {Branch} branch
   * @returns {Child}
   */
  function show({ node, children }) {
    const isCheckpoint = node.kind === "checkpoint";
    const actions = [
      compareLink(children),
      isCheckpoint && viewed?.kind === "sandbox" && button("Roll back", () => rollBack(viewed, node)),
      node.kind !== "removed" &&
        button("Fork", () => fork(me, isCheckpoint ? "checkpoints" : "sandboxes", node)),
    ];
    const row = h(
      "div",
      {
        class: `node ${node.kind}`,
        role: "group",
        "aria-label": nameOf(node),
        "aria-current": node.id === id && "true",
      },
      h("div", { class: "about" }, describe(node)),
      h("div", { class: "actions" }, actions),
    );
    return h("li", { key: node.id }, row, children.length > 0 && h("ul", {}, children.map(show)));
  }

  const isAlone = nodes.length === 1;
  if (isAlone && viewed?.kind === "removed")
    return empty("No checkpoints or forks remain", "See History for what it did.");
  const turns = me.is_operator && [
    " With ",
    code("--checkpoint-on"),
    ", each of an agent's turns gets a checkpoint.",
  ];
  return [
    h("div", { class: "tree card" }, h("ul", {}, nest(nodes).map(show))),
    isAlone &&
      empty(
        "No checkpoints or forks yet",
        "Checkpoint saves a point to return to, and Fork makes copies.",
        turns,
      ),
  ];
}

/**
 * @param {Context} context
 * @param {string} id
 */
export const treeTab = ({ me, signal }, id) =>
  live(signal, () => get(`${sandboxPath(id)}/tree`), render.bind(null, me, id)).element;
