import { h } from "../lib/dom.js";
import { button } from "./widgets.js";

/** @import { Child } from "../lib/dom.js" */
/** @import { Rows } from "../lib/types.js" */

const LONGEST_CELL = 2000;

/** A box that scrolls, also by keyboard. @param {string} label @param {string} kind @param {Child} content */
export function scroller(label, kind, content) {
  return h(
    "div",
    { class: `scroller ${kind}`, tabindex: 0, role: "group", "aria-label": label },
    content,
  );
}

/**
 * @template Item
 * @param {string} label
 * @param {Item[]} items
 * @param {[heading: Child, cell: (item: Item) => Child, kind?: string][]} columns
 * @param {(item: Item) => string} [key] for a table that is patched
 */
export function table(label, items, columns, key) {
  const headings = columns.map(([heading, , kind]) =>
    h(
      "th",
      { scope: "col", class: kind === "number" ? kind : null },
      heading || h("span", "unseen", "Actions"),
    ),
  );
  const rows = items.map((item) =>
    h(
      "tr",
      { "data-key": key?.(item) },
      columns.map(([heading, cell, kind]) =>
        h("td", { class: heading ? kind : "fit actions" }, cell(item)),
      ),
    ),
  );
  return scroller(
    label,
    "",
    h("table", {}, h("thead", {}, h("tr", {}, headings)), h("tbody", {}, rows)),
  );
}

/** Typed rows, with each cell as the text that the server sent. @param {string} label @param {Rows} data */
export function rowsTable(label, { columns, rows }) {
  const headings = columns.map(({ name, type }) =>
    h("th", { scope: "col" }, name, h("span", { title: type }, type)),
  );
  const body = h(
    "tbody",
    {},
    rows.map((row) => h("tr", {}, row.map(dataCell))),
  );
  return scroller(label, "data", h("table", {}, h("thead", {}, h("tr", {}, headings)), body));
}

/** @param {string | null} value */
function dataCell(value) {
  if (value === null) return h("td", "null", "null");
  const shown = value.length > LONGEST_CELL ? `${value.slice(0, LONGEST_CELL)}…` : value;
  return h("td", { title: shown.length > 40 ? shown : null }, shown);
}

/** Pages through a list whose replies each name where the next page starts. */
export class Pager {
  /** @type {(string | number)[]} */
  #starts = [];
  /** @type {string | number | null} */
  #next = null;
  #earlier;
  #later;

  /** @param {string} noun @param {() => Promise<unknown>} load */
  constructor(noun, load) {
    const back = () => {
      this.#starts.pop();
      return load();
    };
    const on = () => {
      if (this.#next !== null) this.#starts.push(this.#next);
      return load();
    };
    this.#earlier = button("Previous", back, { kind: "small", name: `Previous page of ${noun}` });
    this.#later = button("Next", on, { kind: "small", name: `Next page of ${noun}` });
    this.element = h("div", { class: "row pager", hidden: true }, this.#earlier, this.#later);
  }

  get start() {
    return this.#starts.at(-1);
  }

  reset() {
    this.#starts = [];
  }

  /** @param {string | number | null} next */
  loaded(next) {
    const focused = document.activeElement;
    this.#next = next;
    this.#earlier.disabled = this.#starts.length === 0;
    this.#later.disabled = next === null;
    this.element.hidden = this.#earlier.disabled && this.#later.disabled;
    if (focused === this.#later && this.#later.disabled) this.#earlier.focus();
    if (focused === this.#earlier && this.#earlier.disabled) this.#later.focus();
  }
}
