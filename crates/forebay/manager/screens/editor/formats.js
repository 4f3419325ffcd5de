// How bodies are read: the envelope, the format and its options.

import { fill, h } from "../../lib/dom.js";
import { authFields } from "../../parts/auth.js";
import {
  beside,
  field,
  integer,
  list,
  more,
  optionalBoolean,
  select,
  selectInput,
  text,
} from "../../parts/fields.js";

/** @import { Child } from "../../lib/dom.js" */
/** @import { Form } from "../../parts/form.js" */

const FORMATS = {
  json: "JSON",
  xml: "XML",
  csv: "CSV",
  tsv: "TSV",
  avro: "Avro",
  protobuf: "Protobuf",
  string: "Text",
  bytes: "Bytes",
};
const ENVELOPES = {
  "": "None",
  debezium: "Debezium's change event",
  connect: "Kafka Connect's schema and payload",
  sns: "Amazon SNS",
  cloudevents: "CloudEvents",
  datacontract: ".NET DataContract",
};
/** Nothing can be wrapped within these. */
const INNERMOST = ["debezium", "connect"];
const DELIMITERS = { "": "Detect", ",": "Comma", ";": "Semicolon", "|": "Bar", "\t": "Tab" };
const ENCODINGS = ["utf-8", "windows-1252", "iso-8859-2", "shift_jis", "gb18030", "utf-16le"];

/** A choice for each envelope, the outermost first. @param {Form} form */
function envelopeFields(form) {
  const holder = h("div", "fields");
  /** @type {() => string[]} */
  const chosen = () => [form.draft.unwrap ?? []].flat();
  /** @param {string} name @param {number} depth */
  const choice = (name, depth) => {
    const write = (/** @type {string} */ next) => {
      const names = [...chosen().slice(0, depth), next].filter(Boolean);
      form.set("unwrap", names.length > 1 ? names : names[0]);
      draw().querySelectorAll("select")[depth]?.focus();
    };
    return field(
      "unwrap",
      depth ? `Envelope ${depth + 1}, within that` : "Envelope",
      selectInput(ENVELOPES, name, write),
      {},
    );
  };
  /** @type {() => HTMLElement} */
  const draw = () =>
    fill(
      holder,
      [...chosen(), ...(INNERMOST.includes(chosen().at(-1) ?? "") ? [] : [""])].map(choice),
    );
  return draw();
}

/** @param {Form} form @param {string} format */
export function registryFields(form, format) {
  return [
    text(form, `${format}.registry`, "Registry URL", {
      hint: "A Confluent-compatible schema registry.",
    }),
    beside(
      text(form, `${format}.username`, "Registry user"),
      text(form, `${format}.password`, "Registry password", { masked: true }),
    ),
    authFields(form, `${format}.auth`, { hint: "In the place of a user and password." }),
  ];
}

/** @param {Form} form */
function csvFields(form) {
  return [
    beside(
      select(form, "csv.delimiter", "Delimiter", DELIMITERS),
      optionalBoolean(form, "csv.header", "A line names the columns"),
    ),
    beside(
      integer(form, "csv.skip_lines", "Lines above the header", { placeholder: "Detect" }),
      list(form, "csv.nulls", "What stands for null", {
        mono: true,
        placeholder: "e.g. NULL, \\N",
      }),
    ),
    beside(
      text(form, "csv.quote", "Quote", { mono: true, placeholder: '"' }),
      text(form, "csv.escape", "Escape", { mono: true, placeholder: "A doubled quote" }),
    ),
  ];
}

/** @param {Form} form @param {string} format @returns {Child} */
function optionsOf(form, format) {
  /** @param {string} placeholder @param {string} hint */
  const schemaFile = (placeholder, hint) =>
    text(form, `${format}.schema_file`, "Schema file", { placeholder, hint });
  switch (format) {
    case "json":
      return registryFields(form, format);
    case "csv":
    case "tsv":
      return csvFields(form);
    case "xml":
      return list(form, "xml.lists", "Elements that are always lists", {
        mono: true,
        hint: "For those that may come only once in the first messages.",
      });
    case "avro":
      return [
        schemaFile("e.g. order.avsc", "A container file needs neither this nor a registry."),
        registryFields(form, format),
      ];
    case "protobuf":
      return [
        beside(
          schemaFile("e.g. order.proto", "Not needed with a registry."),
          text(form, "protobuf.message", "Message type", { placeholder: "e.g. shop.Order" }),
        ),
        registryFields(form, format),
      ];
    default:
      return null;
  }
}

/** @param {Form} form */
export function formatFields(form) {
  const format = () => form.draft.format ?? "json";
  const hasPaths = (/** @type {string} */ chosen) => !["string", "bytes"].includes(chosen);
  const rowPath = (/** @type {string} */ chosen) =>
    hasPaths(chosen) &&
    text(form, "rows", "Row path", {
      mono: true,
      placeholder: "The whole document",
      hint: "Or click a repeating element in the preview.",
    });
  const options = (/** @type {string} */ chosen) => {
    const needsSchema = ["avro", "protobuf"].includes(chosen);
    const isAnySet = [chosen === "tsv" ? "csv" : chosen, "encoding", "missing_rows"].some(
      (key) => key in form.draft,
    );
    const missing = { "": "A dead letter", skip: "No row" };
    return (
      chosen !== "bytes" &&
      more(
        "Format options",
        needsSchema || isAnySet,
        optionsOf(form, chosen),
        beside(
          !needsSchema &&
            text(form, "encoding", "Encoding", {
              placeholder: "utf-8",
              suggestions: () => ENCODINGS,
            }),
          hasPaths(chosen) &&
            select(form, "missing_rows", "A row path that finds nothing gives", missing),
        ),
      )
    );
  };
  return [
    beside(select(form, "format", "Format", FORMATS), form.following(format, rowPath)),
    envelopeFields(form),
    form.following(format, options),
  ];
}
