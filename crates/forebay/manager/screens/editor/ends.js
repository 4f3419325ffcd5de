// A consumer's name, source and targets.

import { fill, h } from "../../lib/dom.js";
import { address, connectorOf, split } from "../../parts/address.js";
import { describedFields } from "../../parts/described.js";
import { beside, integer, more, quantity, select, text } from "../../parts/fields.js";
import { button } from "../../parts/widgets.js";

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
function groupedOptions(form, at, fields, title, ...extra) {
  const isPgp = (/** @type {Field} */ { path }) => path.startsWith("pgp");
  const isMain = (/** @type {Field} */ { path, required }) =>
    required || ["topic", "token"].includes(path);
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
  return beside(
    integer(form, `${at}.messages`, "Batch messages", { placeholder: "e.g. 5000" }),
    quantity(form, `${at}.bytes`, "Batch size", { placeholder: "e.g. 64MiB" }),
    quantity(form, `${at}.ttl`, "Batch TTL", { placeholder: "e.g. 10s" }),
  );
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
  ];
}

/** @param {Form} form @param {Catalog} catalog */
export function targetFields(form, catalog) {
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
    return h(
      "div",
      "target stack",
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
      connectorOptions(form, catalog, { at, side: "target" }, (fields) =>
        groupedOptions(form, at, fields, "Target options", laneFields(form, at)),
      ),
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
