// The short way to a mirror: Debezium's topics of one schema, each kept as a table.

import { ApiError, loadCatalog } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { address, split } from "../../parts/address.js";
import { field, lockable, select, textInput } from "../../parts/fields.js";
import { Form } from "../../parts/form.js";
import { linkButton, page, prose, readOnlyNotice, section } from "../../parts/widgets.js";
import { toDraft, toSettings } from "./draft.js";
import { createConsumer, openInEditor, testButton } from "./editor.js";
import { nameField } from "./ends.js";
import { registryFields } from "./formats.js";
import { takesKeys } from "./targets.js";

/** @import { Screen } from "../../lib/router.js" */
/** @import { Catalog, Connector } from "../../lib/types.js" */

const FORMATS = { "": "JSON, with Kafka Connect's schemas", avro: "Avro, with a registry" };

/** @param {Form} form @param {Catalog} catalog */
function topicFields(form, catalog) {
  let schema = "public";
  const writePattern = () => {
    const start = `${split(form.get("from.address"))[1].replace(/\.$/, "")}.${schema}.`;
    form.set("from.topic_pattern", `${start.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")}.*`);
  };
  const writeSchema = (/** @type {unknown} */ typed) => {
    schema = String(typed ?? "");
    writePattern();
  };
  form.onChange((path) => path === "from.address" && writePattern());
  const only = (/** @type {Connector} */ each) =>
    each.source_options.some(({ path }) => path === "topic_pattern");
  const hint =
    "For MySQL, the database. Its tables are the topics `PREFIX.SCHEMA.TABLE`, those to come too.";
  return [
    address(form, "from.address", "Source", {
      catalog,
      side: "source",
      only,
      noun: "Topic prefix",
    }),
    field(
      "from.topic_pattern",
      "Database schema",
      textInput(schema, writeSchema, { required: true, mono: true }),
      { hint },
    ),
    select(form, "format", "Format", FORMATS),
    form.following(
      () => form.draft.format,
      (format) => format && registryFields(form, format),
    ),
  ];
}

/** @type {Screen} */
export async function newMirror(visit) {
  const catalog = await loadCatalog();
  const form = new Form(toDraft({ mode: "payload", unwrap: "debezium", to: [{ key: "auto" }] }));
  const disabled = catalog.config.read_only;
  const propose = (/** @type {Connector} */ { type }) =>
    type === "iceberg" ? "mirror.{_table}" : "{_table}";
  const create = () => {
    form.requireFilled();
    // In one table, the keys of different tables would overwrite each other.
    if (!form.get("to.0.address").includes("{_table}"))
      throw new ApiError(
        "Keep `{_table}` in the name, so that each table has its own mirror.",
        "to.0",
      );
    return createConsumer(form);
  };
  visit.hasUnsavedWork = () => form.isChanged();
  return page(
    {
      title: "Mirror a database",
      about: "Applies Debezium's changes, so that each table stays equal to its source.",
      back: ["Overview", "#/"],
      kind: "narrow",
    },
    readOnlyNotice(catalog.config),
    form.render(
      lockable(
        disabled,
        section(
          "Source",
          prose("Where Debezium writes. The prefix is its `topic.prefix`."),
          topicFields(form, catalog),
          nameField(form),
        ),
        section(
          "Target",
          prose("Postgres, Delta or Iceberg. `{_table}` stands for each table's name."),
          address(form, "to.0.address", "Target", {
            catalog,
            side: "target",
            only: takesKeys,
            propose,
          }),
        ),
      ),
      form.outcome,
      h(
        "div",
        "form-actions row",
        form.button("Create and start", create, { kind: "primary", disabled }),
        testButton(form, { settings: () => toSettings(form.draft) }),
        form.button("Open advanced editor", () => openInEditor(form.draft)),
        linkButton("Cancel", "#/", { kind: "quiet" }),
      ),
    ),
  );
}
