// The form of a connection: on a page of its own, or in a dialog over the consumer that needs it.

import { api, latestRevision, loadCatalog, path, revisionToReplace } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { go } from "../lib/router.js";
import { describedFields } from "../parts/described.js";
import { ask, openDialog } from "../parts/dialog.js";
import { cards, field, lockable, more, text, textInput } from "../parts/fields.js";
import { Form } from "../parts/form.js";
import {
  button,
  card,
  linkButton,
  notice,
  page,
  readOnlyNotice,
  section,
  testResult,
  toastChange,
} from "../parts/widgets.js";
import { titleOf } from "./consumer-card.js";

/** @import { Screen } from "../lib/router.js" */
/** @import { Catalog, Connector, Field } from "../lib/types.js" */

/** @type {[string, string]} */
const BACK = ["Connections", "#/connections"];

/** Which type and key a pasted string is for. @type {[RegExp, string, string][]} */
const RECOGNISED = [
  [/^amqps?:\/\//, "rabbitmq", "url"],
  [/^postgres(ql)?:\/\//, "postgres", "url"],
  [/^(s3|gs|az):\/\//, "store", "url"],
  [/^Endpoint=sb:/i, "servicebus", "connection_string"],
  [/^[\w.-]+:\d+(, ?[\w.-]+:\d+)*$/, "kafka", "brokers"],
];

/** @type {Record<string, Record<string, string>>} */
const EXAMPLES = {
  rabbitmq: { url: "amqp://user:password@host:5672/vhost" },
  postgres: { url: "postgres://user:password@host:5432/database" },
  kafka: { brokers: "kafka-1:9092,kafka-2:9092" },
  store: { url: "s3://bucket/folder" },
  sqs: { region: "eu-west-1" },
};

/** @param {Form} form @param {Connector | undefined} connector */
function settingsFields(form, connector) {
  if (!connector?.fields) return null;
  const isRare = (/** @type {Field} */ { path: key, required }) =>
    !required && /^(tls|options|max_|timeout|session_token|instance_)/.test(key);
  const rare = connector.fields.filter(isRare);
  const isAnySet = rare.some((each) => form.get(each.path) !== undefined);
  return [
    describedFields(
      form,
      "",
      connector.fields.filter((each) => !isRare(each)),
      EXAMPLES[connector.type],
    ),
    rare.length > 0 && more("More settings", isAnySet, describedFields(form, "", rare)),
  ];
}

/** @param {Form} form @param {string} [saved] the name of the connection that it edits */
function testButton(form, saved) {
  const test = async () => {
    form.requireFilled();
    const { name: _, ...settings } = form.draft;
    const result = await api.post("connection-test", { name: saved, settings });
    form.report(testResult({ ...result, subject: "the connection" }));
  };
  return form.button("Test", test, { icon: "bolt" });
}

/** @param {Form} form @param {Catalog} catalog @param {Connector[]} types */
function newFields(form, catalog, types) {
  const [picker, details] = [h("div"), h("div", "stack")];
  let proposedName = "";
  /** @param {string} type @param {object} settings */
  const choose = (type, settings) => {
    const ownName = form.draft.name !== proposedName && form.draft.name;
    const isTaken = (/** @type {string} */ name) =>
      catalog.connections.some((each) => each.name === name);
    proposedName = type;
    for (let n = 2; isTaken(proposedName); n++) proposedName = `${type}-${n}`;
    form.draft = { name: ownName || proposedName, type, ...settings };
    fill(form.outcome);
    fill(
      details,
      text(form, "name", "Name", {
        required: true,
        hint: "Consumers refer to the connection by this name.",
      }),
      settingsFields(
        form,
        types.find((each) => each.type === type),
      ),
    );
  };
  /** A URL or connection string goes along to another type that has the same key. @param {string} type */
  const pick = (type) => {
    const fields = types.find((each) => each.type === type)?.fields ?? [];
    const isPasted = (/** @type {Field} */ each) =>
      RECOGNISED.some(([, , key]) => key === each.path);
    const kept = fields.filter((each) => isPasted(each) && each.path in form.draft);
    choose(type, Object.fromEntries(kept.map((each) => [each.path, form.draft[each.path]])));
  };
  const titles = Object.fromEntries(
    types.map(({ type, title }) => [type, /** @type {[string]} */ ([title])]),
  );
  const drawPicker = () => fill(picker, cards("type", "Type", titles, form.draft.type, pick));
  const recognise = (/** @type {unknown} */ pasted) => {
    const [, type, key] = RECOGNISED.find(([pattern]) => pattern.test(String(pasted))) ?? [];
    if (!type || !key || !(type in titles)) return;
    choose(type, { [key]: pasted });
    drawPicker();
  };
  const paste = textInput(undefined, recognise, {
    mono: true,
    placeholder: "amqp://…   postgres://…   Endpoint=sb://…   host:9092",
  });
  const hint =
    "Paste one to fill in the form, or choose a type below. Secrets are stored encrypted.";
  return [field("pasted", "Connection string", paste, { hint }), drawPicker(), details];
}

/** @param {Form} form @returns {Promise<string>} */
async function create(form) {
  form.requireFilled();
  const { name, ...settings } = form.draft;
  const change = await api.post("connections", {
    revision: await latestRevision(),
    name,
    settings,
  });
  toastChange(`Saved the connection ${name}.`, change);
  return name;
}

/** Keeps buttons off until a type is chosen. @param {Form} form @param {HTMLButtonElement[]} buttons */
function needingType(form, ...buttons) {
  const update = () => {
    for (const each of buttons) each.disabled = !form.draft.type;
  };
  form.element.addEventListener("input", update);
  form.element.addEventListener("change", update);
  update();
  return buttons;
}

/**
 * Asks for a new connection, and adds it to the catalog.
 * @param {Catalog} catalog
 * @param {(connector: Connector) => unknown} fits
 * @returns {Promise<string | undefined>} its name, unless the user gave up
 */
export async function addConnection(catalog, fits) {
  const form = new Form({});
  const types = catalog.types.filter((each) => each.editable && fits(each));
  let name;
  const content = (/** @type {() => void} */ close) => {
    const save = async () => {
      name = await create(form);
      catalog.connections = (await api.get("connections")).connections;
      close();
    };
    const buttons = needingType(form, testButton(form), form.submitButton("Save connection", save));
    return form.render(
      newFields(form, catalog, types),
      form.outcome,
      h("footer", "row", button("Cancel", close), buttons),
    );
  };
  await openDialog("New connection", content, "wide");
  return name;
}

/** @type {Screen} */
export async function newConnection(visit) {
  const catalog = await loadCatalog();
  const form = new Form({});
  const save = async () => {
    await create(form);
    await go(BACK[1]);
  };
  visit.hasUnsavedWork = () => form.isChanged();
  const fields = newFields(
    form,
    catalog,
    catalog.types.filter((each) => each.editable),
  );
  const buttons = needingType(form, form.submitButton("Save connection", save), testButton(form));
  return page(
    {
      title: "New connection",
      about: "A broker, database or object store that consumers can use.",
      back: BACK,
      kind: "narrow",
    },
    readOnlyNotice(catalog.config),
    form.render(
      lockable(catalog.config.read_only, card(null, h("div", "card-body stack", fields))),
      form.outcome,
      h("div", "form-actions row", buttons, linkButton("Cancel", BACK[1], { kind: "quiet" })),
    ),
  );
}

/** @type {Screen} */
export async function editConnection(visit, name) {
  const route = path`connections/${name}`;
  const [catalog, loaded] = await Promise.all([loadCatalog(), api.get(route)]);
  const connector = catalog.types.find(({ type }) => type === loaded.type);
  const disabled = catalog.config.read_only || !loaded.editable;
  const form = new Form(loaded.settings);
  const revision = () => revisionToReplace(route, loaded, "settings");
  const save = async () => {
    form.requireFilled();
    toastChange(
      `Saved the connection ${name}.`,
      await api.put(route, { revision: await revision(), settings: form.draft }),
    );
    await go(BACK[1]);
  };
  const remove = async () => {
    if (
      !(await ask(
        `Delete ${name}?`,
        "The connection and its saved secrets leave the config.",
        "Delete",
      ))
    )
      return;
    toastChange(
      `Deleted the connection ${name}.`,
      await api.delete(route, { revision: await revision() }),
    );
    await go(BACK[1]);
  };
  visit.hasUnsavedWork = () => form.isChanged();
  const users = loaded.used_by.map(titleOf).join(", ");
  const about = users
    ? `Used by ${users}. Saving restarts those that are running.`
    : "No consumer uses it yet.";
  const reason = `A connection of this type can start programs, so it is changed in ${catalog.config.path} only.`;
  return page(
    { title: name, about, back: BACK, kind: "narrow" },
    readOnlyNotice(catalog.config),
    !loaded.editable && notice("plain", "Shown for reference", reason),
    form.render(
      lockable(
        disabled,
        section(connector?.title ?? loaded.type, null, settingsFields(form, connector)),
      ),
      form.outcome,
      h(
        "div",
        "form-actions row",
        form.button("Save connection", save, { kind: "primary", disabled }),
        testButton(form, name),
        linkButton("Cancel", BACK[1], { kind: "quiet" }),
        form.button("Delete", remove, { icon: "trash", kind: "danger push", disabled }),
      ),
    ),
  );
}
