// Between a consumer's settings and the draft that the editor works on, in which `from` and each
// of `to` is always a table, and `name` stands beside the settings.

import { collapse, expand } from "../../parts/address.js";

/** @import { Settings } from "../../lib/types.js" */

/** The formats that have a table of options under their name. */
const FORMAT_KEYS = ["json", "xml", "csv", "avro", "protobuf"];
/** How a body is read. `where` does that in every mode. */
const READING_KEYS = [
  "format",
  "rows",
  "missing_rows",
  "schema",
  "time_zone",
  "unwrap",
  "encoding",
  ...FORMAT_KEYS,
];
const PAYLOAD_KEYS = ["rows", "missing_rows", "schema", "unknown", "tombstones", ...FORMAT_KEYS];
const ROW_KEYS = ["format", "metadata", "time_zone", "unwrap", "watermark", "window", "engine"];

/** @param {Settings} settings @returns {Settings} */
export function toDraft(settings) {
  return { ...settings, from: expand(settings.from), to: (settings.to ?? [undefined]).map(expand) };
}

/** The richest mode that any target gets, which decides the options on offer. @param {Settings} draft */
export function richestMode(draft) {
  const modes = [draft.mode, ...draft.to.map((/** @type {Settings} */ target) => target.mode)];
  return ["payload", "message"].find((mode) => modes.includes(mode)) ?? "passthrough";
}

/** Whether bodies are decoded, for rows or for a filter. @param {Settings} draft */
export function readsBodies(draft) {
  return richestMode(draft) === "payload" || [draft, ...draft.to].some((each) => each.where);
}

/** The keys for which the draft's mode and format have no use. @param {Settings} draft */
function idleKeys(draft) {
  const ofMode =
    {
      passthrough: [...PAYLOAD_KEYS, ...ROW_KEYS],
      message: [...PAYLOAD_KEYS, ...(draft.format === "bytes" ? [] : ["format"])],
    }[richestMode(draft)] ?? [];
  if (!readsBodies(draft)) return ofMode;
  const isOneValue = ["string", "bytes"].includes(draft.format);
  const own = draft.format === "tsv" ? "csv" : (draft.format ?? "json");
  return [
    ...ofMode.filter((key) => !READING_KEYS.includes(key)),
    ...(["bytes", "avro", "protobuf"].includes(draft.format) ? ["encoding"] : []),
    ...FORMAT_KEYS.filter((format) => format !== own),
    ...(isOneValue ? ["rows", "missing_rows"] : []),
  ];
}

/**
 * The settings to send. Keys that the user's change of mode or format has hidden are left out, but
 * stay in the draft in case the user changes back.
 * @param {Settings} draft
 * @param {Settings} [original] the draft as it was loaded
 * @returns {Settings}
 */
export function toSettings(draft, original) {
  const alreadyIdle = original ? idleKeys(original) : [];
  const dropped = ["name", ...idleKeys(draft).filter((key) => !alreadyIdle.includes(key))];
  const whole = { ...draft, from: collapse(draft.from), to: draft.to.map(collapse) };
  return Object.fromEntries(Object.entries(whole).filter(([key]) => !dropped.includes(key)));
}
