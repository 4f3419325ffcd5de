// The editor's Schema tab.

import { path } from "../../lib/api.js";
import { fill, h } from "../../lib/dom.js";
import { clone, isTable } from "../../lib/json.js";
import { columnsEditor, columnsTable } from "../../parts/columns.js";
import { beside, cards, named, select, text } from "../../parts/fields.js";
import { button, card, linkButton, section } from "../../parts/widgets.js";

/** @import { Column, Schema } from "../../lib/types.js" */
/** @import { Form } from "../../parts/form.js" */
/** @import { PreviewPanel } from "./preview.js" */

/** @type {Record<string, [string, string]>} */
const KINDS = {
  inferred: ["Inferred", "From the messages. It gains columns as they do"],
  own: ["Built-in", "This consumer's own columns"],
  shared: ["Repository", "Shared with other consumers"],
};
const UNKNOWN = {
  ignore: "Ignore them",
  rescue: "Keep them in _rescued",
  reject: "Make a dead letter",
};

/** @param {unknown} schema */
function kindOf(schema) {
  if (schema === undefined) return "inferred";
  return isTable(schema) ? "own" : "shared";
}

/** @param {Form} form @param {Schema[]} shared @param {() => void} detach */
function sharedFields(form, shared, detach) {
  if (!shared.length)
    return h("p", "muted", "The repository is empty. Add a schema under Schemas.");
  const view = (/** @type {Schema | undefined} */ schema) =>
    schema && [
      card(null, columnsTable(schema.columns)),
      h(
        "div",
        "row",
        button("Change to built-in", detach, { kind: "small" }),
        linkButton("Update the shared schema", path`#/schemas/${schema.name}`, { kind: "small" }),
      ),
    ];
  return [
    select(form, "schema", "Schema", named(shared.map(({ name }) => name))),
    form.following(() => shared.find(({ name }) => name === form.draft.schema), view),
  ];
}

/** @param {Form} form @param {PreviewPanel} preview */
function ownFields(form, preview) {
  const editor = h("div");
  const draw = () =>
    fill(
      editor,
      columnsEditor(form, "schema.columns", () => preview.valuePaths()),
    );
  const take = () => {
    const columns = preview.inferredColumns();
    if (!columns) throw new Error("Parse a sample or peek at the source first.");
    form.set("schema.columns", columns);
    draw();
  };
  return [
    draw(),
    h(
      "div",
      {},
      button("Replace by the columns of the preview", take, { kind: "small", icon: "eye" }),
    ),
  ];
}

/** @param {Form} form @param {Schema[]} schemas @param {PreviewPanel} preview */
export function schemaSection(form, schemas, preview) {
  const shared = schemas.filter(({ kind }) => kind === "repository");
  const [picker, details] = [h("div"), h("div", "stack")];
  /** Kept while another kind is tried. @type {{ columns: Column[] } | undefined} */
  let own;
  const draw = (/** @type {string} */ kind) => {
    fill(
      details,
      kind === "own" && ownFields(form, preview),
      kind === "shared" && sharedFields(form, shared, detach),
      beside(
        kind !== "inferred" && select(form, "unknown", "Fields that no column takes", UNKNOWN),
        text(form, "time_zone", "Zone of times that name none", { placeholder: "UTC" }),
      ),
    );
  };
  const choose = (/** @type {string} */ kind) => {
    const { schema } = form.draft;
    if (isTable(schema)) own = /** @type {any} */ (schema);
    const columns = shared.find(({ name }) => name === schema)?.columns ??
      preview.inferredColumns() ?? [{ type: "string" }];
    if (kind === "inferred") delete form.draft.unknown;
    form.set(
      "schema",
      { inferred: undefined, own: own ?? { columns: clone(columns) }, shared: shared[0]?.name }[
        kind
      ],
    );
    draw(kind);
  };
  const drawPicker = () =>
    fill(
      picker,
      cards("schema", "Where the columns come from", KINDS, kindOf(form.draft.schema), choose),
    );
  const detach = () => {
    own = undefined;
    choose("own");
    drawPicker();
    details.querySelector("input")?.focus();
  };
  draw(kindOf(form.draft.schema));
  return section(
    "Schema",
    "With declared columns, a value that does not fit makes its message a dead letter.",
    drawPicker(),
    details,
  );
}
