// Fields that the server describes: a connection's settings, and the options beside an address.

import { h } from "../lib/dom.js";
import { capital } from "../lib/format.js";
import { authFields } from "./auth.js";
import {
  beside,
  byteSize,
  checkbox,
  group,
  integer,
  list,
  named,
  optionalBoolean,
  pairs,
  select,
  text,
  timeSpan,
} from "./fields.js";

/** @import { Child } from "../lib/dom.js" */
/** @import { Field } from "../lib/types.js" */
/** @import { Form } from "./form.js" */

const ACRONYMS = /\b(url|tls|sasl|ca|id|pgp|ttl)\b/gi;
/** Secret as a whole, but shown while they are typed, since a typo in them is hard to find. */
const TYPED_IN_CLEAR = /^(url|connection_string)$/;

/** @param {string} path */
function labelOf(path) {
  return capital(path.replaceAll(/[._]/g, " ")).replace(ACRONYMS, (word) => word.toUpperCase());
}

/**
 * @param {Form} form
 * @param {string} prefix the path of the table that holds them, with its dot
 * @param {Field[]} described
 * @param {Record<string, string>} [examples] placeholders by path
 * @returns {Child}
 */
export function describedFields(form, prefix, described, examples = {}) {
  const fields = described.filter(({ path }) => !path.startsWith("auth."));
  const isShown = (/** @type {Field} */ { editable, path }) =>
    editable || form.get(prefix + path) !== undefined;
  const absent = fields.filter((each) => !isShown(each) && each.kind !== "table");
  /** Short fields of one table, or of none, stand side by side. @type {Child[][]} */
  const lines = [];
  let lastTable = null;
  for (const each of fields.filter(isShown)) {
    const element = describedField(form, prefix + each.path, each, examples[each.path]);
    if (!element) continue;
    const isWide =
      each.required || TYPED_IN_CLEAR.test(each.path) || ["map", "table"].includes(each.kind);
    const table = isWide ? null : each.path.replace(/[^.]*$/, "");
    if (table === null || table !== lastTable || lines.at(-1)?.length === 2) lines.push([]);
    lines.at(-1)?.push(element);
    lastTable = table;
  }
  const names = absent.map(({ path }, index) => [index > 0 && ", ", h("code", {}, path)]);
  return [
    lines.map((line) => beside(line)),
    absent.length > 0 && h("p", "hint", "For safety, only the config file can set ", names, "."),
  ];
}

/** @param {Form} form @param {string} path @param {Field} described @param {string} [placeholder] */
function describedField(form, path, described, placeholder) {
  const { kind, required, secret, editable, description, choices, unit } = described;
  const label = labelOf(described.path);
  const options = { hint: description, required, placeholder, fileOnly: !editable };
  if (described.path === "auth") return authFields(form, path, { hint: description });
  if (kind === "table")
    return described.path.endsWith("tls") && tlsSwitch(form, path, label, description);
  if (!editable) return text(form, path, label, options);
  switch (unit ?? kind) {
    case "duration":
      return timeSpan(form, path, label, options);
    case "size":
      return byteSize(form, path, label, options);
    case "integer":
      return integer(form, path, label, options);
    case "boolean":
      return optionalBoolean(form, path, label, options);
    case "choice":
      return select(form, path, label, { "": "Default", ...named(choices ?? []) }, options);
    case "list":
      return list(form, path, label, options);
    case "map":
      return pairs(form, path, label, { hint: description });
    default:
      return text(form, path, label, {
        ...options,
        masked: secret && !TYPED_IN_CLEAR.test(described.path),
      });
  }
}

/** @param {Form} form @param {string} path @param {string} label @param {string | null} hint */
function tlsSwitch(form, path, label, hint) {
  const given = form.get(path);
  const write = (/** @type {boolean} */ isOn) => form.set(path, isOn ? (given ?? {}) : undefined);
  const disabled = Object.keys(given ?? {}).length > 0;
  const input = checkbox(`Use ${label}`, given !== undefined, write, { role: "switch", disabled });
  return group(path, label, { hint, unlabelled: true }, input);
}
