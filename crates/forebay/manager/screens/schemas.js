import { api, latestRevision, path, revisionToReplace } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { capital, count } from "../lib/format.js";
import { go } from "../lib/router.js";
import { columnsEditor, columnsTable } from "../parts/columns.js";
import { ask, openDialog } from "../parts/dialog.js";
import { checkbox, group, lockable, text } from "../parts/fields.js";
import { Form } from "../parts/form.js";
import { table } from "../parts/tables.js";
import {
  badge,
  button,
  card,
  empty,
  linkButton,
  notice,
  page,
  prose,
  readOnlyNotice,
  section,
  toastChange,
} from "../parts/widgets.js";
import { consumerLinks, editorOf } from "./consumer-card.js";

/** @import { Screen } from "../lib/router.js" */
/** @import { Column, Config, Schema } from "../lib/types.js" */

/** @type {[string, string]} */
const BACK = ["Schemas", "#/schemas"];

/** Columns to start a new schema with. @type {Column[] | undefined} */
let copied;

/** Where a schema's columns are changed. @param {Schema} schema */
export function placeOf({ name, kind }) {
  return kind === "repository" ? path`#/schemas/${name}` : `${editorOf(name)}?tab=Schema`;
}

/** @param {Schema} schema */
function view(schema) {
  const copy = () => {
    copied = schema.columns;
    return go("#/new/schema");
  };
  const content = (/** @type {() => void} */ close) => [
    card(null, columnsTable(schema.columns)),
    h(
      "footer",
      "row",
      button("Close", close),
      button("Copy to the repository", copy),
      linkButton("Edit", placeOf(schema), { icon: "edit" }),
    ),
  ];
  openDialog(`Columns of ${schema.name}`, content, "wide");
}

/** @type {Screen} */
export async function schemas() {
  /** @type {[Config, { schemas: Schema[], left_out: Record<string, string> }]} */
  const [config, { schemas: all, left_out: leftOut }] = await Promise.all([
    api.get("config"),
    api.get("schemas"),
  ]);
  const adder =
    !config.read_only &&
    linkButton("New schema", "#/new/schema", { icon: "plus", kind: "primary" });
  const list = table("Schemas", all, [
    [
      "Name",
      (each) => [
        h("a", { class: "name", href: placeOf(each) }, each.name),
        each.target && h("p", "hint", each.target),
      ],
      "wrap",
    ],
    ["Kind", ({ kind }) => badge(kind === "repository" ? "info" : "plain", capital(kind))],
    ["Columns", ({ columns }) => count(columns.length), "number"],
    ["Used by", ({ used_by: names }) => consumerLinks(names), "wrap"],
    [
      "",
      (each) =>
        button("View", () => view(each), { icon: "eye", kind: "small", name: `View ${each.name}` }),
      "fit",
    ],
  ]);
  const invitation =
    "A consumer in payload mode infers its own. Declare one here to fix the types, and to share it between consumers.";
  return page(
    {
      title: "Schemas",
      about:
        "The columns and types of rows: shared in the repository, built into one consumer, or inferred.",
      actions: all.length > 0 && adder,
    },
    readOnlyNotice(config),
    Object.entries(leftOut).map(([name, why]) =>
      notice(
        "warn",
        ["The schemas of ", consumerLinks([name]), " cannot be read"],
        prose(capital(why)),
      ),
    ),
    card(null, all.length ? list : empty("columns", "No schemas yet", invitation, adder)),
  );
}

/** @type {Screen} */
export async function newSchema(visit) {
  const form = new Form({ columns: copied ?? [{ type: "string" }] });
  copied = undefined;
  const config = await api.get("config");
  const save = async () => {
    form.requireFilled();
    toastChange(
      `Created ${form.draft.name}.`,
      await api.post("schemas", { revision: await latestRevision(), ...form.draft }),
    );
    await go(BACK[1]);
  };
  visit.hasUnsavedWork = () => form.isChanged();
  return page(
    { title: "New schema", about: "Any consumer in payload mode can then choose it.", back: BACK },
    readOnlyNotice(config),
    form.render(
      lockable(
        config.read_only,
        section(
          "Schema",
          null,
          text(form, "name", "Name", { required: true }),
          columnsEditor(form, "columns"),
        ),
      ),
      form.outcome,
      h(
        "div",
        "form-actions row",
        form.button("Create schema", save, { kind: "primary", disabled: config.read_only }),
        linkButton("Cancel", BACK[1], { kind: "quiet" }),
      ),
    ),
  );
}

/** @param {Form} form @param {Schema} schema @param {(name: string) => Promise<void>} detach */
function followers(form, { used_by: names }, detach) {
  const row = (/** @type {string} */ name) => {
    const write = (/** @type {boolean} */ isOn) =>
      form.set(
        "propagate",
        names.filter((each) => (each === name ? isOn : form.draft.propagate.includes(each))),
      );
    const look = { kind: "small push", name: `Change to built-in for ${name}` };
    return h(
      "div",
      "row",
      checkbox(name, true, write),
      form.button("Change to built-in", () => detach(name), look),
    );
  };
  const about =
    "Those that you tick take the update, and restart if they are running. The others keep today's columns as their own.";
  return (
    names.length > 0 &&
    section(
      "Propagate to",
      about,
      group("propagate", "Consumers", { unlabelled: true }, names.map(row)),
    )
  );
}

/** @type {Screen} */
export async function editSchema(visit, name) {
  const route = path`schemas/${name}`;
  const [config, loaded] = await Promise.all([api.get("config"), api.get(route)]);
  const form = new Form({ columns: loaded.columns, propagate: loaded.used_by });
  const disabled = config.read_only;
  const revision = () => revisionToReplace(route, loaded, "columns", "used_by");
  const back = visit.query.get("back")?.startsWith("#/")
    ? String(visit.query.get("back"))
    : BACK[1];
  const save = async () => {
    form.requireFilled();
    toastChange(
      `Updated ${name}.`,
      await api.put(route, { revision: await revision(), ...form.draft }),
    );
    await go(back);
  };
  const detach = async (/** @type {string} */ user) => {
    const effect = `${user} gets its own copy of the saved columns, and no longer follows ${name}.`;
    if (
      !(await ask(
        "Change to built-in?",
        effect + (form.isChanged() ? " Your unsaved edits here are lost." : ""),
        "Change to built-in",
        "primary",
      ))
    )
      return;
    toastChange(
      `${user} now has its own schema.`,
      await api.post(path`config/consumers/${user}/detach-schema`, { revision: await revision() }),
    );
    await go();
  };
  const remove = async () => {
    if (!(await ask(`Delete ${name}?`, "The schema leaves the repository.", "Delete"))) return;
    toastChange(`Deleted ${name}.`, await api.delete(route, { revision: await revision() }));
    await go(BACK[1]);
  };
  visit.hasUnsavedWork = () => form.isChanged();
  const caution =
    "In a table or change log that has rows, a column can only be widened, as from int to bigint. For another type, give it a new name and a path.";
  return page(
    { title: name, about: "A shared schema from the repository.", back: BACK },
    readOnlyNotice(config),
    form.render(
      lockable(
        disabled,
        section("Columns", caution, columnsEditor(form, "columns")),
        followers(form, loaded, detach),
      ),
      form.outcome,
      h(
        "div",
        "form-actions row",
        form.button("Update schema", save, { kind: "primary", disabled }),
        linkButton("Cancel", back, { kind: "quiet" }),
        form.button("Delete", remove, { icon: "trash", kind: "danger push", disabled }),
      ),
    ),
  );
}
