import { api, loadCatalog, path, revisionToReplace } from "../../lib/api.js";
import { h, patch } from "../../lib/dom.js";
import { plural } from "../../lib/format.js";
import { go } from "../../lib/router.js";
import { address, collapse, expand } from "../../parts/address.js";
import { ask } from "../../parts/dialog.js";
import { beside, integer, lockable, more, text, timeSpan, toggle } from "../../parts/fields.js";
import { Form } from "../../parts/form.js";
import { reloadNotice } from "../../parts/reload.js";
import { notice, readOnlyNotice, section, testResult, toastChange } from "../../parts/widgets.js";
import { consumerCard, loadTypes, TRIGGER } from "../consumer-card.js";
import { sourceFields } from "../editor/ends.js";
import { jobsPage, jobsTrouble } from "./common.js";

/** @import { Screen, Visit } from "../../lib/router.js" */
/** @import { Catalog, Overview, Settings } from "../../lib/types.js" */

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

/** Results that wait for a topic go when it is switched off. @param {Settings | null} saved @param {Settings} next */
async function acceptsLostResults(saved, next) {
  const sends = (/** @type {Settings | undefined} */ topic) => topic && topic.enabled !== false;
  const off = ["success", "failure"].filter((key) => sends(saved?.[key]) && !sends(next[key]));
  const waiting = off.length ? ((await api.get("status")).jobs?.unreported ?? 0) : 0;
  const effect = `Those that tell of ${off.join(" or ")} will never be sent. Their runs stay in the history.`;
  return !waiting || ask(`Give up ${plural(waiting, "waiting result")}?`, effect, "Switch it off");
}

/** How the trigger is doing, kept up to date. @param {Visit} visit */
async function liveState(visit) {
  const [holder, types] = [h("div", "stack"), await loadTypes()];
  const refresh = async () => {
    /** @type {Overview} */
    const { consumers, now, jobs } = await api.get("overview", { consumer: TRIGGER });
    patch(
      holder,
      consumers.map((each) => consumerCard(each, { types, now, refresh })),
      jobsTrouble(jobs),
    );
  };
  await refresh();
  visit.poll(refresh);
  return holder;
}

/** @type {Screen} */
export async function trigger(visit) {
  const [catalog, loaded, state] = await Promise.all([
    loadCatalog(),
    api.get("trigger"),
    liveState(visit),
  ]);
  const form = new Form({ ...loaded.settings, from: expand(loaded.settings?.from) });
  const disabled = catalog.config.read_only;
  const save = async () => {
    form.requireFilled();
    if (!(await acceptsLostResults(loaded.settings, settingsOf(form)))) return;
    const revision = await revisionToReplace("trigger", loaded, "settings");
    toastChange("Saved the trigger.", {
      ...(await api.put("trigger", { revision, settings: settingsOf(form) })),
      restarted: [],
    });
    // If the start fails, a second save must not take this one for someone else's.
    Object.assign(loaded, await api.get("trigger"));
    const isStopped = (await api.get("status")).consumers[TRIGGER]?.state !== "running";
    if (isStopped && form.draft.enabled !== false) await api.post(path`consumers/${TRIGGER}/start`);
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
      timeSpan(form, "keep_history", "Keep history for", {
        placeholder: "30d",
        hint: "Older runs are erased.",
      }),
    ),
  );
  const content = form.render(
    lockable(
      disabled,
      section(
        "Requests",
        "One listener serves all projects.",
        toggle(form, "enabled", "Listen for requests", {
          fallback: true,
          hint: "Saving with this on starts the trigger, also if it was stopped.",
        }),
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
      form.button("Save trigger", save, { kind: "primary", disabled }),
      form.button("Test", test, { icon: "bolt" }),
    ),
  );
  return jobsPage(
    "Trigger",
    catalog.config.outdated.includes(TRIGGER) &&
      reloadNotice("The trigger does not run as the file has it below"),
    state,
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
