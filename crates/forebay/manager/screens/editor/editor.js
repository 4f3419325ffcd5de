// The full editor of a consumer.

import { api, latestRevision, loadCatalog, path, revisionToReplace } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { capital } from "../../lib/format.js";
import { clone } from "../../lib/json.js";
import { go } from "../../lib/router.js";
import { lockable } from "../../parts/fields.js";
import { Form } from "../../parts/form.js";
import { Tabs } from "../../parts/tabs.js";
import {
  button,
  linkButton,
  notice,
  page,
  prose,
  readOnlyNotice,
  section,
  testResult,
  toastChange,
} from "../../parts/widgets.js";
import { advancedSections } from "./advanced.js";
import { richestMode, toDraft, toSettings } from "./draft.js";
import { nameField, sourceFields } from "./ends.js";
import { PreviewPanel } from "./preview.js";
import { consequenceNotices, review } from "./review.js";
import { schemaSection } from "./schema.js";
import { shapeFields } from "./shape.js";
import { targetFields } from "./targets.js";
import { windowSections } from "./windows.js";

/** @import { Child } from "../../lib/dom.js" */
/** @import { Screen, Visit } from "../../lib/router.js" */
/** @import { Catalog, Guarantee, Message, Project, Schema, Settings } from "../../lib/types.js" */

/** What the simple screen hands to this one. @type {Settings | undefined} */
let carried;

/** @param {Settings} draft */
export function openInEditor(draft) {
  carried = draft;
  return go("#/new/consumer");
}

/** @param {Form} form @param {Message[]} [messages] those of the preview */
export async function createConsumer(form, messages, start = true) {
  form.requireFilled();
  const [{ name }, settings] = [form.draft, clone(toSettings(form.draft))];
  const answer = await review({ new_name: name, settings, messages });
  if (!answer) return;
  const body = { revision: await latestRevision(), name, settings, start, ...answer };
  toastChange(`Created ${name}.`, await api.post("config/consumers", body));
  await go(path`#/consumers/${name}`);
}

/** @param {Form} form @param {{ name?: string, settings: () => Settings }} editor @param {PreviewPanel} [preview] */
export function testButton(form, { name, settings }, preview) {
  const promise = (/** @type {Guarantee} */ { name: target, guarantee, reason }) =>
    notice("info", `${target}: ${guarantee}`, reason && prose(capital(reason)));
  const test = async () => {
    form.requireFilled();
    const { tests, guarantees, warnings, consequences } = await api.post("consumer-check", {
      name,
      settings: settings(),
      connect: true,
      review: true,
      messages: preview?.messages,
    });
    form.report(
      consequenceNotices(consequences),
      tests.map(testResult),
      guarantees.map(promise),
      warnings.map((/** @type {string} */ text) => notice("warn", null, prose(capital(text)))),
    );
  };
  return form.button("Test", test, { icon: "bolt" });
}

/**
 * @param {Visit} visit
 * @param {Form} form
 * @param {{ name?: string, settings: () => Settings, isLocked: boolean, catalog: Catalog, schemas: Schema[], projects: Project[] }} editor
 * @param {(preview: PreviewPanel) => Child} buttons
 */
function workbench(visit, form, editor, buttons) {
  const { catalog, schemas, isLocked, name } = editor;
  const preview = new PreviewPanel(form, editor);
  const hasPayload = () => richestMode(form.draft) === "payload";
  const hasRows = () => richestMode(form.draft) !== "passthrough";
  const tabs = new Tabs("Settings", {
    Basics: lockable(
      isLocked,
      section(
        "Source",
        "Where the messages come from.",
        sourceFields(form, catalog),
        !name && nameField(form),
      ),
      section("Shape", "What the targets get.", shapeFields(form, preview)),
      section("Targets", "Each one goes at its own pace.", targetFields(form, editor, preview)),
    ),
    Schema: lockable(
      isLocked,
      form.following(hasPayload, (isOffered) => isOffered && schemaSection(form, schemas, preview)),
    ),
    Windows: lockable(
      isLocked,
      form.following(hasRows, (isOffered) => isOffered && windowSections(form, catalog, preview)),
    ),
    Advanced: lockable(isLocked, advancedSections(form, catalog)),
  });
  const offerTabs = () => {
    tabs.offer("Schema", hasPayload());
    tabs.offer("Windows", hasRows());
  };
  offerTabs();
  form.onChange(offerTabs);
  tabs.select(visit.query.get("tab") ?? "");
  visit.hasUnsavedWork = () => form.isChanged();
  return form.render(
    tabs.list,
    h("div", "workbench", tabs.panels, preview.element),
    form.outcome,
    h(
      "div",
      "form-actions row",
      buttons(preview),
      testButton(form, editor, preview),
      linkButton("Cancel", "#/", { kind: "quiet" }),
    ),
  );
}

/** What the editor offers to pick from. A fault in the jobs leaves out only them. */
async function loadChoices() {
  const [catalog, { schemas }, { projects }] = await Promise.all([
    loadCatalog(),
    api.get("schemas"),
    api.get("jobs").catch(() => ({ projects: [] })),
  ]);
  return { catalog, schemas, projects };
}

/** @type {Screen} */
export async function newConsumer(visit) {
  const form = new Form(carried ?? toDraft({ mode: "payload" }));
  carried = undefined;
  const choices = await loadChoices();
  const { catalog } = choices;
  const disabled = catalog.config.read_only;
  return page(
    { title: "New consumer", back: ["Overview", "#/"] },
    readOnlyNotice(catalog.config),
    workbench(
      visit,
      form,
      { ...choices, isLocked: disabled, settings: () => toSettings(form.draft) },
      (preview) => [
        form.button("Create and start", () => createConsumer(form, preview.messages), {
          kind: "primary",
          disabled,
        }),
        form.button("Create stopped", () => createConsumer(form, preview.messages, false), {
          disabled,
        }),
      ],
    ),
  );
}

/** @type {Screen} */
export async function editConsumer(visit, name) {
  const route = path`config/consumers/${name}`;
  const [choices, loaded] = await Promise.all([loadChoices(), api.get(route)]);
  const { catalog } = choices;
  const original = toDraft(loaded.settings);
  const form = new Form(original);
  const settings = () => toSettings(form.draft, original);
  const disabled = catalog.config.read_only || loaded.running;
  /** @param {boolean} starts @param {Message[]} messages */
  const save = async (starts, messages) => {
    form.requireFilled();
    const reviewed = clone(settings());
    if (!(await review({ name, settings: reviewed, messages }))) return;
    const revision = await revisionToReplace(route, loaded, "settings");
    toastChange(`Saved ${name}.`, await api.put(route, { revision, settings: reviewed }));
    // If the start fails, a second save must not take this one for someone else's.
    Object.assign(loaded, await api.get(route));
    if (starts) await api.post(path`consumers/${name}/start`);
    await go(path`#/consumers/${name}`);
  };
  const stop = async () => {
    await api.post(path`consumers/${name}/stop`);
    await go();
  };
  const why =
    "A consumer must be stopped before it is edited. Nothing is lost meanwhile: messages wait at the source.";
  return page(
    { title: `Edit ${name}`, back: [name, path`#/consumers/${name}`] },
    loaded.running &&
      catalog.config.outdated.includes(name) &&
      notice(
        "warn",
        "These are the settings in the file",
        `${name} runs on earlier ones until it is reloaded or started again.`,
      ),
    readOnlyNotice(catalog.config) ||
      (loaded.running &&
        notice(
          "warn",
          `${name} is running`,
          why,
          button("Stop and edit", stop, { icon: "stop", kind: "small" }),
        )),
    workbench(visit, form, { ...choices, name, isLocked: disabled, settings }, (preview) => [
      form.button("Save and start", () => save(true, preview.messages), {
        kind: "primary",
        disabled,
      }),
      form.button("Save", () => save(false, preview.messages), { disabled }),
    ]),
  );
}
