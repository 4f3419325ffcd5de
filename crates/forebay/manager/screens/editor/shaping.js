// What one target, or each of them, gets of the rows: `where`, `mask`, `select` and `key`.

import { fill, h } from "../../lib/dom.js";
import {
  beside,
  field,
  lines,
  list,
  more,
  pairs,
  selectInput,
  text,
  toggle,
} from "../../parts/fields.js";

/** @import { Form } from "../../parts/form.js" */
/** @import { PreviewPanel } from "./preview.js" */

const MASKS = ["hash", "null", "drop", "last(4)"];
const KEYS = {
  "": "No: keep every row",
  columns: "By these columns",
  auto: "By the message's key",
};

/**
 * @param {Form} form
 * @param {PreviewPanel} preview
 * @param {string} [at] the path of a target, whose keys replace the consumer's
 */
export function shapingFields(form, preview, at) {
  const pathOf = (/** @type {string} */ key) => (at ? `${at}.${key}` : key);
  const inherited = (/** @type {string} */ key) => (at ? form.draft[key] : undefined);
  const inForce = (/** @type {string} */ key) => form.get(pathOf(key)) ?? inherited(key);
  const isSet = (/** @type {string} */ key) => form.get(pathOf(key)) !== undefined;
  // A mask that is set stays in view in any mode: dropping it unseen would be a leak.
  const hasColumns = () =>
    (inForce("mode") ?? "passthrough") !== "passthrough" || ["mask", "select"].some(isSet);
  const needsKey = () =>
    isSet("mask_key") ||
    (Object.values(inForce("mask") ?? {}).includes("hash") && !inherited("mask_key"));
  const masks = () =>
    pairs(form, pathOf("mask"), "Masks", {
      noun: "mask",
      placeholder: "hash",
      required: true,
      inherited: inherited("mask"),
      names: () => preview.columns().map(({ name }) => name),
      suggestions: () => MASKS,
      hint: "A field, and `hash`, `null`, `drop` or `last(4)`.",
    });
  const columnFields = () => [
    form.following(() => JSON.stringify(inherited("mask")), masks),
    form.following(
      needsKey,
      (isNeeded) =>
        isNeeded &&
        text(form, pathOf("mask_key"), "Key of the hashes", {
          masked: true,
          required: true,
          hint: "A long secret. Keep a copy: another key gives other hashes.",
        }),
    ),
    lines(form, pathOf("select"), "Columns to give", {
      placeholder: inherited("select")?.join("\n") ?? "All",
      hint: "One on a line: a name, `price * qty as total`, or `* except (a, b)`.",
    }),
  ];
  return more(
    at ? "Filter, mask and select" : "Filter, mask and select, for targets with none of their own",
    ["where", "mask", "select"].some(isSet),
    text(form, pathOf("where"), "Only rows where", {
      mono: true,
      placeholder: inherited("where") ?? "e.g. total > 0 and country = 'DE'",
    }),
    form.following(hasColumns, (isOffered) => isOffered && columnFields()),
  );
}

/** @param {Form} form @param {PreviewPanel} preview @param {string} at the path of a target */
export function keyFields(form, preview, at) {
  const details = h("div", "stack");
  const suggestions = () => preview.columns().map(({ name }) => name);
  const draw = (/** @type {string} */ kind) =>
    fill(
      details,
      kind && [
        beside(
          kind === "columns" &&
            list(form, `${at}.key`, "Key columns", {
              mono: true,
              required: !form.draft.key,
              placeholder: form.draft.key?.toString(),
              suggestions,
            }),
          text(form, `${at}.version`, "Newest by the column", {
            mono: true,
            placeholder: form.draft.version ?? "The source's order",
            suggestions,
          }),
        ),
        text(form, `${at}.delete_when`, "Delete a key when", {
          mono: true,
          placeholder: form.draft.delete_when ?? "e.g. op = 'delete'",
        }),
        toggle(form, `${at}.partial`, "Keep a column's value where a message lacks it", {
          fallback: form.draft.partial,
        }),
      ],
    );
  const write = (/** @type {string} */ kind) => {
    if (!kind) for (const key of ["version", "delete_when", "partial"]) delete form.get(at)[key];
    // An empty list turns off the consumer's key.
    const none = !kind && form.draft.key ? [] : undefined;
    form.set(`${at}.key`, kind === "auto" ? kind : none);
    draw(kind);
  };
  const key = form.get(`${at}.key`) ?? form.draft.key;
  const first = key === "auto" ? key : key?.length ? "columns" : "";
  return [
    field(`${at}.keyed`, "One row for each key", selectInput(KEYS, first, write), {}),
    draw(first),
  ];
}
