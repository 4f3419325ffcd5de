// A schema's columns, to read or to edit.

import { fill, h } from "../lib/dom.js";
import { checkbox, group, text } from "./fields.js";
import { scroller, table } from "./tables.js";
import { button } from "./widgets.js";

/** @import { Column } from "../lib/types.js" */
/** @import { Form } from "./form.js" */

export const COLUMN_TYPES =
  "string bigint int double float decimal(18,2) boolean timestamp timestamp_ntz date binary json array<string> map<string,string>".split(
    " ",
  );
const PATTERNS = [
  ...["days", "s", "ms", "us", "ns"].map((unit) => `epoch_${unit}`),
  "%Y-%m-%d",
  "%d.%m.%Y",
  "%Y-%m-%d %H:%M:%S",
];

/** @param {Column[]} columns */
export function columnsTable(columns) {
  return table("Columns", columns, [
    ["Name", ({ name }) => name, "mono"],
    ["Type", ({ type }) => type, "mono"],
    ["Path", ({ path }) => path, "mono"],
    ["Pattern", ({ pattern }) => pattern, "mono"],
    ["Required", ({ nullable }) => (nullable === false ? "Yes" : "No")],
  ]);
}

/** @param {Form} form @param {string} path of the list @param {() => string[]} [paths] to suggest */
export function columnsEditor(form, path, paths) {
  const body = h("tbody");
  /** @type {() => Column[]} */
  const columns = () => form.get(path) ?? [];
  const replace = (/** @type {object[]} */ next) => {
    form.set(path, next);
    draw();
  };
  /** @param {Column} column @param {number} index */
  const row = (column, index) => {
    const [at, label] = [`${path}.${index}`, `Column ${index + 1}`];
    /** @param {string} key @param {import("./fields.js").Options} options */
    const cell = (key, options) =>
      h(
        "td",
        {},
        text(form, `${at}.${key}`, `${label} ${key}`, { mono: true, unlabelled: true, ...options }),
      );
    const require = (/** @type {boolean} */ isOn) =>
      form.set(`${at}.nullable`, isOn ? false : undefined);
    const remove = () => {
      replace(columns().toSpliced(index, 1));
      adder.focus();
    };
    return h(
      "tr",
      {},
      cell("name", { required: true }),
      cell("type", { required: true, suggestions: () => COLUMN_TYPES }),
      cell("path", { suggestions: paths }),
      cell("pattern", { suggestions: () => PATTERNS }),
      h(
        "td",
        "fit",
        checkbox(h("span", "unseen", `${label} is required`), column.nullable === false, require),
      ),
      h(
        "td",
        "fit",
        button("", remove, {
          icon: "cross",
          kind: "quiet square",
          name: `Remove ${label.toLowerCase()}`,
        }),
      ),
    );
  };
  const draw = () => fill(body, columns().map(row));
  const add = () => {
    replace([...columns(), { type: "string" }]);
    body.lastElementChild?.querySelector("input")?.focus();
  };
  const adder = button("Add column", add, { icon: "plus", kind: "small" });
  const headings = ["Name", "Type", "Path", "Pattern", "Required", h("span", "unseen", "Remove")];
  const head = h(
    "thead",
    {},
    h(
      "tr",
      {},
      headings.map((name) => h("th", { scope: "col" }, name)),
    ),
  );
  const hint =
    "A path is needed only where it differs from the name, and a pattern only for a date or time that is not ISO 8601.";
  const grid = scroller("Columns", "columns", h("table", {}, head, draw()));
  return group(path, "Columns", { hint, unlabelled: true }, grid, h("div", {}, adder));
}
