// A consumer's targets.

import { fill, h } from "../../lib/dom.js";
import { address } from "../../parts/address.js";
import { beside, integer, select, text } from "../../parts/fields.js";
import { button, prose } from "../../parts/widgets.js";
import { batchFields, connectorAt, connectorOptions, groupedOptions } from "./ends.js";
import { runJobFields } from "./run-job.js";
import { keyFields, shapingFields } from "./shaping.js";

/** @import { Catalog, Connector, Project } from "../../lib/types.js" */
/** @import { Form } from "../../parts/form.js" */
/** @import { PreviewPanel } from "./preview.js" */

const ROUTED = ["changelog", "delta", "file", "iceberg", "postgres", "store"];

/** Those that can keep one row for each key. @param {Connector | undefined} connector */
export function takesKeys(connector) {
  return ["postgres", "delta", "iceberg"].includes(connector?.type ?? "");
}

/** @param {Form} form @param {string} at */
function laneFields(form, at) {
  const modes = {
    "": "As the consumer",
    passthrough: "Passthrough",
    message: "Message",
    payload: "Payload",
  };
  return [
    beside(
      text(form, `${at}.name`, "Target name", { placeholder: "Its address" }),
      select(form, `${at}.mode`, "Target mode", modes),
    ),
    batchFields(form, `${at}.batch`),
    form.following(
      () => String(form.get(`${at}.address`)).includes("{"),
      (hasRoutes) =>
        hasRoutes && integer(form, `${at}.max_routes`, "Most routes", { placeholder: "100" }),
    ),
  ];
}

/** @param {Form} form @param {{ catalog: Catalog, projects: Project[] }} editor @param {PreviewPanel} preview */
export function targetFields(form, { catalog, projects }, preview) {
  const list = h("div", "stack");
  const replace = (/** @type {object[]} */ targets) => {
    // The old fields go first, since their paths are about to mean other targets.
    fill(list);
    form.set("to", targets);
    draw();
  };
  /** @param {unknown} _ @param {number} index */
  const target = (_, index) => {
    const [at, label] = [`to.${index}`, index ? `Target ${index + 1}` : "Target"];
    const remove = () => {
      replace(form.draft.to.toSpliced(index, 1));
      adder.focus();
    };
    const hasRows = () => (form.get(`${at}.mode`) ?? form.draft.mode) === "payload";
    const canRoute = () => hasRows() && ROUTED.includes(connectorAt(form, catalog, at)?.type ?? "");
    const canHaveKey = () =>
      form.get(`${at}.key`) !== undefined ||
      (hasRows() &&
        (takesKeys(connectorAt(form, catalog, at)) || form.get(`${at}.table`) === "delta"));
    const routes =
      "A `{column}` in the name, as in `events_{type}`, sends each row to a table or file of its own.";
    return h(
      "div",
      { class: "target stack", role: "group", "aria-label": `Settings of target ${index + 1}` },
      form.draft.to.length > 1 &&
        h(
          "div",
          "row",
          h("h3", {}, `Target ${index + 1}`),
          button("Remove", remove, {
            kind: "quiet small push",
            name: `Remove target ${index + 1}`,
          }),
        ),
      address(form, `${at}.address`, label, { catalog, side: "target" }),
      form.following(canRoute, (isOffered) => isOffered && h("p", "hint", prose(routes))),
      form.following(canHaveKey, (isOffered) => isOffered && keyFields(form, preview, at)),
      runJobFields(form, projects, `${at}.run_job`),
      connectorOptions(form, catalog, { at, side: "target" }, (fields) =>
        groupedOptions(form, at, fields, "Target options", laneFields(form, at)),
      ),
      shapingFields(form, preview, at),
    );
  };
  const draw = () => fill(list, form.draft.to.map(target));
  const add = () => {
    replace([...form.draft.to, {}]);
    list.lastElementChild?.querySelector("select")?.focus();
  };
  const adder = button("Add target", add, { icon: "plus", kind: "small" });
  return [draw(), h("div", {}, adder)];
}
