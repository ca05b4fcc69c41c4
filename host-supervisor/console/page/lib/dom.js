// Builds and updates elements. A string only ever becomes a text node or an attribute's value.

/** @typedef {Record<string, string | number | boolean | undefined | ((event: any) => unknown)>} Props */

/** @type {WeakMap<Element, Props>} */
const propsOf = new WeakMap();
/** The user or a running action sets these, so an update leaves them. */
const LIVE_ATTRIBUTES = ["open", "aria-busy"];

/**
 * @param {Child} child
 * @returns {Node[]}
 */
function toNodes(child) {
  if (Array.isArray(child)) return child.flatMap(toNodes);
  return child ? [typeof child === "string" ? document.createTextNode(child) : child] : [];
}

/** @param {Event} event */
function dispatch(event) {
  const handler = propsOf.get(/** @type {Element} */ (event.currentTarget))?.[`on${event.type}`];
  if (typeof handler === "function") handler(event);
}

/**
 * @param {Element} element
 * @param {Props} props
 */
function setProps(element, props) {
  const old = propsOf.get(element);
  for (const [name, value] of Object.entries({ ...old, ...props })) {
    if (name === "key" || (old && LIVE_ATTRIBUTES.includes(name))) continue;
    if (typeof value === "function") element.addEventListener(name.slice(2), dispatch);
    else if (!(name in props) || value === undefined || value === false) element.removeAttribute(name);
    else if (value !== old?.[name]) element.setAttribute(name, value === true ? "" : String(value));
  }
  propsOf.set(element, props);
}

/**
 * `key` gives an element an identity across updates, and `onNAME` a handler.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Props} props
 * @param {Child[]} children
 */
export function h(tag, props = {}, ...children) {
  const element = document.createElement(tag);
  setProps(element, props);
  for (const node of toNodes(children)) element.append(node);
  return element;
}

/**
 * @param {keyof SVGElementTagNameMap} tag
 * @param {Props} props
 * @param {Node[]} children
 */
export function svg(tag, props, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  setProps(element, props);
  element.append(...children);
  return element;
}

/**
 * @param {Element} parent
 * @param {Child} children
 */
export function replace(parent, children) {
  parent.replaceChildren(...toNodes(children));
}

/**
 * Names each node by its key, or else by its place among those of its kind.
 * @param {Node[]} nodes
 */
function byIdentity(nodes) {
  /** @type {Map<string, number>} */
  const counts = new Map();
  return new Map(
    nodes.map((node) => {
      const kind = `${node.nodeName} ${node instanceof Element ? propsOf.get(node)?.key : ""}`;
      counts.set(kind, (counts.get(kind) ?? 0) + 1);
      return [`${kind} ${counts.get(kind)}`, node];
    }),
  );
}

/**
 * Does as `replace` does, but keeps the nodes that are still wanted, with their focus, selection and scroll.
 * @param {Element} parent
 * @param {Child} children
 */
export function update(parent, children) {
  const old = byIdentity([...parent.childNodes]);
  const wanted = byIdentity(toNodes(children));
  for (const [identity, node] of old) if (!wanted.has(identity)) parent.removeChild(node);
  let next = parent.firstChild;
  for (const [identity, fresh] of wanted) {
    const node = old.get(identity) ?? fresh;
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    if (node === fresh) continue;
    if (node instanceof Element && fresh instanceof Element) {
      setProps(node, propsOf.get(fresh) ?? {});
      update(node, [...fresh.childNodes]);
    } else if (node.nodeValue !== fresh.nodeValue) {
      node.nodeValue = fresh.nodeValue;
    }
  }
}
