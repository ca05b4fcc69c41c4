// Draws the frames that the server's emulator sends.

import { h, replace } from "../lib/dom.js";

const BASIC =
  "1c2128 f47067 57ab5a c69026 539bf5 b083f0 39c5cf c5ced8 6e7a87 ff938a 6bc46d daaa3f 6cb6ff dcbdfb 56d4dd ffffff".split(
    " ",
  );
const FOREGROUND = "#d7dee6";
const BACKGROUND = "#10151b";
const STYLES = ["bold", "dim", "italic", "underline"];
const INVERSE = 1 << STYLES.length;
const PROBE_COLUMNS = 100;

/** @param {number} value */
function color(value) {
  if (value < 0) return "";
  if (value < 16) return `#${BASIC[value]}`;
  if (value > 255) return `#${(value & 0xffffff).toString(16).padStart(6, "0")}`;
  const level = (/** @type {number} */ step) => (Math.floor(step) % 6 ? 55 + 40 * (Math.floor(step) % 6) : 0);
  const parts = [36, 6, 1].map((unit) => (value < 232 ? level((value - 16) / unit) : 8 + 10 * (value - 232)));
  return `rgb(${parts.join(" ")})`;
}

/** @param {Run} run */
function span([text, columns, foreground, background, flags]) {
  const element = h("span", { class: STYLES.filter((_, bit) => flags & (1 << bit)).join(" ") }, text);
  const { style } = element;
  style.width = `${columns}ch`;
  style.color = flags & INVERSE ? color(background) || BACKGROUND : color(foreground);
  style.backgroundColor = flags & INVERSE ? color(foreground) || FOREGROUND : color(background);
  return element;
}

export class Display {
  rows = h("div", { class: "rows" });
  cursor = h("div", { class: "cursor", hidden: true });
  probe = h("div", { class: "probe", "aria-hidden": "true" }, "0".repeat(PROBE_COLUMNS));
  element = h("div", { class: "display" }, this.rows, this.cursor, this.probe);

  /**
   * Returns how many whole cells lie above and to the left of a point, by default the far corner.
   * @param {{clientX: number, clientY: number}} [point]
   */
  cellsTo(point) {
    const box = this.element.getBoundingClientRect();
    const probe = this.probe.getBoundingClientRect();
    return {
      rows: Math.floor(((point?.clientY ?? box.bottom) - box.top) / probe.height),
      columns: Math.floor(((point?.clientX ?? box.right) - box.left) / (probe.width / PROBE_COLUMNS)),
    };
  }

  /** @param {Frame} frame */
  draw({ height, rows, cursor }) {
    while (this.rows.children.length > height) this.rows.lastChild?.remove();
    while (this.rows.children.length < height) this.rows.append(h("div"));
    for (const [index, runs] of rows) {
      const row = this.rows.children[index];
      if (row) replace(row, runs.map(span));
    }
    this.cursor.hidden = !cursor;
    if (cursor) this.cursor.style.translate = `${cursor[1]}ch ${cursor[0]}lh`;
  }
}
