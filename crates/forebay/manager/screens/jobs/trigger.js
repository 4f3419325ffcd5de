import { api, loadCatalog, revisionToReplace } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { go } from "../../lib/router.js";
import { address, collapse, expand } from "../../parts/address.js";
import { beside, integer, lockable, more, quantity, text, toggle } from "../../parts/fields.js";
import { Form } from "../../parts/form.js";
import { notice, readOnlyNotice, section, testResult, toastChange } from "../../parts/widgets.js";
import { sourceFields } from "../editor/ends.js";
import { jobsPage } from "./common.js";

/** @import { Screen } from "../../lib/router.js" */
/** @import { Catalog } from "../../lib/types.js" */

/** @param {Form} form @param {Catalog} catalog @param {"success" | "failure"} key @param {string} label */
function resultFields(form, catalog, key, label) {
  const isOn = () => form.get(`${key}.enabled`) ?? key in form.draft;
  return [
    toggle(form, `${key}.enabled`, `Send a message on ${key}`, { fallback: isOn() }),
    form.following(
      isOn,
      (isShown) =>
        isShown && [
          address(form, form.get(`${key}.to.address`) ? `${key}.to.address` : `${key}.to`, label, {
            catalog,
            side: "target",
          }),
          toggle(form, `${key}.compress`, `Compress ${key} messages with gzip`),
        ],
    ),
  ];
}

/** @param {Form} form */
function settingsOf({ draft }) {
  const isUnused = (/** @type {[string, any]} */ [key, value]) =>
    ["success", "failure"].includes(key) && value.enabled === false && !value.to;
  const kept = Object.entries(draft).filter((entry) => !isUnused(entry));
  return { ...Object.fromEntries(kept), from: collapse(draft.from) };
}

/** @type {Screen} */
export async function trigger(visit) {
  const [catalog, loaded] = await Promise.all([loadCatalog(), api.get("trigger")]);
  const form = new Form({ ...loaded.settings, from: expand(loaded.settings?.from) });
  const disabled = catalog.config.read_only;
  const save = async () => {
    form.requireFilled();
    const revision = await revisionToReplace("trigger", loaded, "settings");
    toastChange("Saved the trigger.", {
      ...(await api.put("trigger", { revision, settings: settingsOf(form) })),
      restarted: [],
    });
    await go();
  };
  const test = async () => {
    form.requireFilled();
    form.report(
      (await api.post("trigger/test", { settings: settingsOf(form) })).tests.map(testResult),
    );
  };
  visit.hasUnsavedWork = () => form.isChanged();
  const rare = more(
    "More settings",
    false,
    beside(
      text(form, "dedup.header", "Request id in the header", { mono: true }),
      text(form, "dedup.property", "Or in the property", { mono: true }),
    ),
    beside(
      integer(form, "max_running_jobs", "Jobs at once", { placeholder: "16" }),
      quantity(form, "keep_history", "Keep history for", { placeholder: "30d" }),
    ),
  );
  const content = form.render(
    lockable(
      disabled,
      section(
        "Requests",
        "One listener serves all projects.",
        toggle(form, "enabled", "Listen for requests", { fallback: true }),
        sourceFields(form, catalog),
        rare,
      ),
      section(
        "Results",
        "Where the outcome of each requested run is published.",
        resultFields(form, catalog, "success", "Success"),
        resultFields(form, catalog, "failure", "Failure"),
      ),
    ),
    form.outcome,
    h(
      "div",
      "form-actions row",
      form.submitButton("Save trigger", save, { disabled }),
      form.button("Test", test, { icon: "bolt" }),
    ),
  );
  return jobsPage(
    "Trigger",
    h(
      "div",
      "narrow stack",
      readOnlyNotice(catalog.config),
      !loaded.settings &&
        notice("info", "There is no trigger yet", "Choose where requests come from, and save."),
      content,
    ),
  );
}
