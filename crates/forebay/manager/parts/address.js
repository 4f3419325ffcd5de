// Picks an address: a connection or a built-in prefix, and the name after the colon.

import { api, path as route } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { isTable } from "../lib/json.js";
import { addConnection } from "../screens/connection-form.js";
import { beside, describe, group, isHidden, isReference, suggest, text } from "./fields.js";
import { button } from "./widgets.js";

/** @import { Catalog, Connector } from "../lib/types.js" */
/** @import { Form } from "./form.js" */
/** @import { IconName } from "./icons.js" */
/** @typedef {"source" | "target"} Side */

/** @type {Record<string, IconName>} */
const ICONS = {
  changelog: "layers",
  delta: "layers",
  file: "file",
  iceberg: "layers",
  http: "globe",
  inbox: "inbox",
  postgres: "database",
  spark: "bolt",
  store: "cloud",
};

/** @param {string} type of a connection, or a built-in prefix @returns {IconName} */
export function iconOf(type) {
  return (Object.hasOwn(ICONS, type) && ICONS[type]) || "queue";
}

/** @param {unknown} address @returns {[prefix: string, name: string]} */
export function split(address) {
  const written = address === undefined ? "" : describe(address);
  if (/^https?:\/\//.test(written)) return ["http", written];
  const colon = written.indexOf(":");
  return colon < 0 ? ["", written] : [written.slice(0, colon), written.slice(colon + 1)];
}

/** @param {Catalog} catalog @param {string} prefix @returns {Connector | undefined} */
export function connectorOf({ connections, types, builtIn }, prefix) {
  const connection = connections.find(({ name }) => name === prefix);
  return (connection ? types : builtIn).find(({ type }) => type === (connection?.type ?? prefix));
}

/** An address as a table, so that options can stand beside it. @param {any} end */
export function expand(end) {
  return isTable(end) && !isHidden(end) && !isReference(end) ? end : { address: end };
}

/** The reverse of `expand`. @param {Record<string, any>} end */
export function collapse(end) {
  return Object.keys(end).every((key) => key === "address") ? (end.address ?? "") : end;
}

/** @param {Catalog} catalog @param {(connector?: Connector) => unknown} fits @param {string} chosen */
function prefixOptions(catalog, fits, chosen) {
  const usable = catalog.connections.filter(({ name }) => fits(connectorOf(catalog, name)));
  /** @param {string} value @param {string} label */
  const option = (value, label) => h("option", { value, selected: value === chosen }, label);
  const own = usable.map(({ name }) =>
    option(name, `${name} (${connectorOf(catalog, name)?.title})`),
  );
  const builtIn = catalog.builtIn.filter(fits).map(({ type, title }) => option(type, title));
  return [
    option("", "Choose…"),
    chosen && !fits(connectorOf(catalog, chosen)) && option(chosen, chosen),
    own.length > 0 && h("optgroup", { label: "Connections" }, own),
    builtIn.length > 0 && h("optgroup", { label: "Built in" }, builtIn),
  ];
}

/** @param {Connector | undefined} connector @param {Side} side */
function nounOf(connector, side) {
  if (!connector) return side === "source" ? "Queue or topic" : "Table, topic or folder";
  return connector[`${side}_noun`] ?? "Name";
}

/** The names that a broker lists, or none. @param {Catalog} catalog @param {string} prefix @param {Side} side @returns {Promise<string[]>} */
async function listNames(catalog, prefix, side) {
  if (!catalog.connections.some(({ name }) => name === prefix)) return [];
  // Listing is a convenience that often needs a permission of its own; typing works without it.
  const listing = await api.get(route`connections/${prefix}/addresses`).catch(() => ({}));
  return listing[`${side}s`] ?? [];
}

/**
 * @param {Form} form
 * @param {string} path of the address itself
 * @param {string} label
 * @param {object} options
 * @param {Catalog} options.catalog
 * @param {Side} options.side
 * @param {(connector: Connector) => boolean} [options.only] narrows what is offered
 * @param {(connector: Connector) => string} [options.propose] a name to start with
 * @param {string} [options.noun] what the name is, if not one that the connection lists
 */
export function address(form, path, label, { catalog, side, only, propose, noun: ownNoun }) {
  const fits = (/** @type {Connector | undefined} */ connector) =>
    connector?.[side] && (only?.(connector) ?? true);
  const value = form.get(path);
  if (isTable(value)) return text(form, path, label, { required: true, mono: true });
  const [first, firstName] = split(value);
  const prefix = h("select", {
    class: "input",
    required: true,
    "aria-label": `${label} connection`,
  });
  const name = h("input", {
    class: "input mono",
    required: true,
    value: firstName,
    spellcheck: "false",
  });
  const [nounLabel, listed] = [h("span"), h("span", "muted")];
  let names = Promise.resolve(/** @type {string[]} */ ([]));
  const write = () => {
    const lead = prefix.value === "http" ? "" : `${prefix.value}:`;
    form.set(path, prefix.value ? lead + name.value.trim() : undefined);
  };
  const follow = async () => {
    const chosen = prefix.value;
    const noun = ownNoun ?? nounOf(connectorOf(catalog, chosen), side);
    name.ariaLabel = `${label} ${noun === "URL" ? noun : noun.toLowerCase()}`;
    name.placeholder = chosen === "http" ? "https://example.com/hook" : "";
    fill(nounLabel, noun);
    fill(listed);
    if (ownNoun) return;
    names = listNames(catalog, chosen, side);
    const found = (await names).length;
    if (found && prefix.value === chosen) fill(listed, ` · ${plural(found, "name")} to pick from`);
  };
  const offer = (/** @type {string} */ chosen) =>
    fill(prefix, prefixOptions(catalog, fits, chosen));
  let proposed = "";
  const choose = () => {
    const connector = connectorOf(catalog, prefix.value);
    const root = catalog.config.files_root.replace(/^\.\/?$|\/$/, "");
    if (!name.value || name.value === proposed) {
      proposed =
        (connector?.is_path && root ? `${root}/` : "") +
        ((connector && propose?.(connector)) ?? "");
      name.value = proposed;
    }
    write();
    follow();
  };
  const create = async () => {
    const made = await addConnection(catalog, fits);
    if (!made) return;
    offer(made);
    choose();
    name.focus();
  };
  offer(first);
  follow();
  prefix.addEventListener("focus", () => {
    if (prefix.dataset.known !== String(catalog.connections.length)) offer(prefix.value);
    prefix.dataset.known = String(catalog.connections.length);
  });
  prefix.addEventListener("change", choose);
  name.addEventListener("input", write);
  const adder = button("New", create, {
    icon: "plus",
    name: `New connection for ${label.toLowerCase()}`,
  });
  const list = suggest(name, () => names);
  const left = h(
    "div",
    "field",
    h("span", "caption", "Connection"),
    h("div", "row", prefix, adder),
  );
  const right = h("div", "field", h("span", "caption", nounLabel, listed), name, list);
  return group(path.replace(/\.address$/, ""), label, { unlabelled: true }, beside(left, right));
}
