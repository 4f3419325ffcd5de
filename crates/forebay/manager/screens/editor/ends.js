// A consumer's name and source, and what a source and a target share.

import { address, connectorOf, split } from "../../parts/address.js";
import { describedFields } from "../../parts/described.js";
import { beside, byteSize, integer, more, text, timeSpan } from "../../parts/fields.js";

/** @import { Child } from "../../lib/dom.js" */
/** @import { Catalog, Field } from "../../lib/types.js" */
/** @import { Side } from "../../parts/address.js" */
/** @import { Form } from "../../parts/form.js" */

/** Options that have hand-made fields, and so are left out of the described ones. */
const OWN_FIELDS = /^(address|name|mode|batch|max_messages|max_in_flight|ack_deadline)(\.|$)/;

/**
 * The name of a new consumer, which follows its source until the user types one.
 * @param {Form} form
 */
export function nameField(form) {
  const propose = () =>
    split(form.get("from.address"))[1]
      .split("/")
      .findLast(Boolean)
      ?.replace(/[^\w.-]+/g, "-")
      .replace(/^[^a-z\d]+/i, "");
  let proposed = propose();
  form.onChange((path) => {
    if (path !== "from.address" || (form.draft.name ?? proposed) !== proposed) return;
    proposed = propose();
    form.enter("name", proposed || undefined);
  });
  return text(form, "name", "Consumer name", {
    required: true,
    hint: "Letters, digits, dashes, underscores and dots.",
  });
}

/** @param {Form} form @param {Catalog} catalog @param {string} at the path of `from` or of a target */
export function connectorAt(form, catalog, at) {
  return connectorOf(catalog, split(form.get(`${at}.address`))[0]);
}

/**
 * The options of whichever connector is chosen. Those of the one before it leave the draft.
 * @param {Form} form
 * @param {Catalog} catalog
 * @param {{ at: string, side: Side }} end
 * @param {(fields: Field[]) => Child} draw
 */
export function connectorOptions(form, catalog, { at, side }, draw) {
  /** @type {Field[]} */
  let before = [];
  return form.following(
    () => connectorAt(form, catalog, at),
    (connector) => {
      const fields = connector?.[`${side}_options`] ?? [];
      for (const { path } of before.filter(
        (old) => !fields.some((each) => each.path === old.path),
      )) {
        delete form.get(at)[path];
      }
      before = fields;
      return draw(fields.filter(({ path }) => !OWN_FIELDS.test(path)));
    },
  );
}

/** @param {Form} form @param {string} at @param {string} title @param {Field[]} fields @param {...Child} extra */
function folded(form, at, title, fields, ...extra) {
  const isAnySet = fields.some(({ path }) => form.get(`${at}.${path}`) !== undefined);
  return (
    fields.length + extra.length > 0 &&
    more(title, isAnySet, describedFields(form, `${at}.`, fields), extra)
  );
}

/** @param {Form} form @param {string} at @param {Field[]} fields @param {string} title @param {...Child} extra */
export function groupedOptions(form, at, fields, title, ...extra) {
  const isPgp = (/** @type {Field} */ { path }) => path.startsWith("pgp");
  const isMain = (/** @type {Field} */ { path, required }) =>
    (required && !path.includes(".")) || /^(topic|token|table|auth(\..*)?)$/.test(path);
  return [
    describedFields(form, `${at}.`, fields.filter(isMain)),
    folded(form, at, "PGP encryption", fields.filter(isPgp)),
    folded(
      form,
      at,
      title,
      fields.filter((each) => !isMain(each) && !isPgp(each)),
      ...extra,
    ),
  ];
}

/** @param {Form} form @param {Catalog} catalog */
export function sourceFields(form, catalog) {
  return [
    address(form, "from.address", "Source", { catalog, side: "source" }),
    connectorOptions(form, catalog, { at: "from", side: "source" }, (fields) =>
      groupedOptions(form, "from", fields, "Source options"),
    ),
  ];
}

/** @param {Form} form @param {string} at the path of the table `batch` */
export function batchFields(form, at) {
  const ttl = timeSpan(form, `${at}.ttl`, "Batch TTL", {
    placeholder: "e.g. 10s",
    required: form.get(at) !== undefined,
  });
  // A batch that is not full must go out some time.
  form.onChange(() =>
    ttl.querySelector("input")?.toggleAttribute("required", form.get(at) !== undefined),
  );
  return beside(
    integer(form, `${at}.messages`, "Batch messages", { placeholder: "e.g. 5000" }),
    byteSize(form, `${at}.bytes`, "Batch size", { placeholder: "e.g. 64MiB" }),
    ttl,
  );
}
