// The mode, and the options that follow from it.

import { fill, h } from "../../lib/dom.js";
import {
  cards,
  checkbox,
  checklist,
  field,
  list,
  select,
  selectInput,
} from "../../parts/fields.js";
import { readsBodies, richestMode } from "./draft.js";
import { formatFields } from "./formats.js";
import { shapingFields } from "./shaping.js";

/** @import { Form } from "../../parts/form.js" */
/** @import { PreviewPanel } from "./preview.js" */

/** @type {Record<string, [string, string]>} */
const MODES = {
  passthrough: ["Passthrough", "Each message as it came"],
  message: ["Message", "A row for each message, with its headers"],
  payload: ["Payload", "Rows and columns from inside the body"],
};
const METADATA = ["message_id", "key", "published_at", "received_at", "source"];

/** Typed, or picked among those that the preview has seen. @param {Form} form @param {PreviewPanel} preview */
function headerNames(form, preview) {
  const typed = list(form, "headers", "Header names", {
    mono: true,
    placeholder: "e.g. trace-id, x-*",
    hint: "Names or globs, with commas between them.",
  });
  const seen = h("div", "row");
  /** @type {() => string[]} */
  const chosen = () => form.draft.headers ?? [];
  const pick = (/** @type {string} */ name) =>
    checkbox(h("code", {}, name), chosen().includes(name), (isOn) => {
      form.set("headers", isOn ? [...chosen(), name] : chosen().filter((other) => other !== name));
      for (const input of typed.querySelectorAll("input")) input.value = chosen().join(", ");
    });
  const draw = () => fill(seen, preview.headerNames().map(pick));
  typed.addEventListener("input", () => {
    // With no list at all the default would apply, which in most modes is every header.
    if (!form.draft.headers) form.set("headers", []);
    draw();
  });
  preview.onMessages(draw);
  return [typed, draw()];
}

/** @param {Form} form @param {PreviewPanel} preview @param {boolean} isPayload */
function headerFields(form, preview, isPayload) {
  const { headers } = form.draft;
  const isAll = headers ? String(headers) === "*" : !isPayload;
  const first = isAll ? "all" : headers?.length ? "chosen" : "none";
  const names = h("div", "stack tight", first === "chosen" && headerNames(form, preview));
  const write = (/** @type {string} */ choice) => {
    const isDefault = choice === (isPayload ? "none" : "all");
    form.set("headers", isDefault ? undefined : choice === "all" ? ["*"] : []);
    fill(names, choice === "chosen" && headerNames(form, preview));
  };
  const input = selectInput(
    { all: "All", none: "None", chosen: "Those that I choose" },
    first,
    write,
  );
  return [field("forwarded", "Headers to forward", input, {}), names];
}

/** @param {Form} form @param {PreviewPanel} preview */
export function shapeFields(form, preview) {
  const byMode = (/** @type {string} */ mode) => [
    headerFields(form, preview, mode === "payload"),
    mode !== "passthrough" &&
      checklist(
        form,
        "metadata",
        "Metadata to add as columns",
        mode === "payload" ? METADATA : ["source"],
      ),
  ];
  const body = () => (readsBodies(form.draft) ? "read" : richestMode(form.draft));
  const bodyFields = (/** @type {string} */ use) =>
    use === "read"
      ? formatFields(form)
      : use === "message" &&
        select(form, "format", "Keep the body as", { "": "Text (UTF-8)", bytes: "Bytes" });
  const isShaped = ["where", "mask", "mask_key", "select"].some((key) => key in form.draft);
  const write = (/** @type {string} */ mode) => {
    if (
      mode === "message" &&
      form.draft.format !== "bytes" &&
      !readsBodies({ ...form.draft, mode })
    )
      delete form.draft.format;
    form.set("mode", mode);
  };
  return [
    cards("mode", "Mode", MODES, form.draft.mode ?? "passthrough", write),
    form.following(body, bodyFields),
    form.following(() => richestMode(form.draft), byMode),
    isShaped && shapingFields(form, preview),
  ];
}
