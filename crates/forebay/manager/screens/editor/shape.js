// The mode, and the options that follow from it.

import { fill, h } from "../../lib/dom.js";
import {
  beside,
  cards,
  checkbox,
  checklist,
  field,
  list,
  more,
  select,
  selectInput,
  text,
} from "../../parts/fields.js";
import { richestMode } from "./draft.js";

/** @import { Form } from "../../parts/form.js" */
/** @import { PreviewPanel } from "./preview.js" */

/** @type {Record<string, [string, string]>} */
const MODES = {
  passthrough: ["Passthrough", "Each message as it came"],
  message: ["Message", "A row for each message, with its headers"],
  payload: ["Payload", "Rows and columns from inside the body"],
};
const FORMATS = {
  json: "JSON",
  xml: "XML",
  csv: "CSV",
  tsv: "TSV",
  avro: "Avro",
  protobuf: "Protobuf",
  string: "Text (UTF-8)",
  bytes: "Bytes",
};
const METADATA = ["message_id", "key", "published_at", "received_at", "source"];

/** @param {Form} form @param {string} format */
function formatOptions(form, format) {
  if (format === "xml") {
    return list(form, "xml.lists", "Elements that are always lists", {
      mono: true,
      hint: "For those that may come only once in the first messages.",
    });
  }
  if (format === "protobuf") {
    return beside(
      text(form, "protobuf.schema_file", "Schema file", { placeholder: "e.g. order.proto" }),
      text(form, "protobuf.message", "Message", { placeholder: "e.g. shop.Order" }),
      text(form, "protobuf.registry", "Or a registry's URL"),
    );
  }
  if (format !== "avro") return null;
  return more(
    "Where the Avro schema comes from",
    form.draft.avro !== undefined,
    h(
      "p",
      "hint",
      "With none of these, it is the container's own, or is derived from the consumer's schema.",
    ),
    beside(
      text(form, "avro.registry", "Registry URL"),
      text(form, "avro.schema_file", "Schema file", { placeholder: "e.g. order.avsc" }),
    ),
    beside(
      text(form, "avro.username", "Registry user"),
      text(form, "avro.password", "Registry password", { masked: true }),
    ),
  );
}

/** @param {Form} form */
function payloadFields(form) {
  const format = () => form.draft.format ?? "json";
  const rowPath = (/** @type {string} */ chosen) =>
    !["string", "bytes"].includes(chosen) &&
    text(form, "rows", "Row path", {
      mono: true,
      placeholder: "The whole document",
      hint: "Or click a repeating element in the preview.",
    });
  return [
    beside(select(form, "format", "Format", FORMATS), form.following(format, rowPath)),
    form.following(format, (chosen) => formatOptions(form, chosen)),
  ];
}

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
    mode === "payload" && payloadFields(form),
    mode === "message" &&
      select(form, "format", "Keep the body as", { "": "Text (UTF-8)", bytes: "Bytes" }),
    headerFields(form, preview, mode === "payload"),
    mode !== "passthrough" &&
      checklist(
        form,
        "metadata",
        "Metadata to add as columns",
        mode === "payload" ? METADATA : ["source"],
      ),
  ];
  const write = (/** @type {string} */ mode) => {
    if (mode === "message" && form.draft.format !== "bytes") delete form.draft.format;
    form.set("mode", mode);
  };
  return [
    cards("mode", "Mode", MODES, form.draft.mode ?? "passthrough", write),
    form.following(() => richestMode(form.draft), byMode),
  ];
}
