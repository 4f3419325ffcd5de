// Between a consumer's settings and the draft that the editor works on, in which `from` and each
// of `to` is always a table, and `name` stands beside the settings.

import { collapse, expand } from "../../parts/address.js";

/** @import { Settings } from "../../lib/types.js" */

/** The formats that have a table of options under their name. */
const FORMAT_KEYS = ["json", "xml", "csv", "avro", "protobuf"];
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

/** The keys for which the draft's mode and format have no use. @param {Settings} draft */
function idleKeys(draft) {
  const mode = richestMode(draft);
  if (mode === "passthrough") return [...PAYLOAD_KEYS, ...ROW_KEYS];
  if (mode === "message") return [...PAYLOAD_KEYS, ...(draft.format === "bytes" ? [] : ["format"])];
  const isOneValue = ["string", "bytes"].includes(draft.format);
  const own = draft.format === "tsv" ? "csv" : (draft.format ?? "json");
  return [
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
