import { api, loadCatalog, path } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { iconOf } from "../parts/address.js";
import { describe } from "../parts/fields.js";
import { table } from "../parts/tables.js";
import {
  button,
  card,
  empty,
  linkButton,
  page,
  readOnlyNotice,
  testResult,
  tile,
} from "../parts/widgets.js";
import { consumerLinks } from "./consumer-card.js";

/** @import { Screen } from "../lib/router.js" */
/** @import { Connection } from "../lib/types.js" */

const PLACE_KEYS = [
  "url",
  "brokers",
  "project",
  "connection_string",
  "namespace",
  "region",
  "endpoint",
  "listen",
  "master",
];

/** @param {Connection} connection */
function placeOf({ settings }) {
  const key = PLACE_KEYS.find((each) => each in settings);
  return key && describe(settings[key]);
}

/** @type {Screen} */
export async function connections() {
  const { config, types, connections: all } = await loadCatalog();
  const outcome = h("div", { role: "status" });
  const adder = () =>
    !config.read_only &&
    linkButton("New connection", "#/new/connection", { icon: "plus", kind: "primary" });
  /** @param {Connection} connection */
  const actions = ({ name }) => {
    const test = async () => {
      fill(outcome);
      const result = await api.post("connection-test", { name });
      fill(outcome, testResult({ ...result, subject: `the connection ${name}` })).scrollIntoView({
        block: "nearest",
      });
    };
    return button("Test", test, { icon: "bolt", kind: "small", name: `Test ${name}` });
  };
  /** @param {Connection} connection */
  const title = ({ name, type }) =>
    h(
      "div",
      "row",
      tile(iconOf(type)),
      h("a", { class: "name", href: path`#/connections/${name}` }, name),
    );
  const list = table("Connections", all, [
    ["Name", title, "fit"],
    ["Type", ({ type }) => types.find((each) => each.type === type)?.title ?? type],
    ["Where", placeOf, "mono muted wrap"],
    ["Used by", ({ used_by: names }) => consumerLinks(names), "wrap"],
    ["", actions, "fit"],
  ]);
  const invitation =
    "Paste the connection string of a broker or a database, and test it. Consumers can then read from it and deliver to it.";
  return page(
    {
      title: "Connections",
      about: "The brokers, databases and stores that consumers use.",
      actions: all.length > 0 && adder(),
    },
    readOnlyNotice(config),
    card(null, all.length ? list : empty("plug", "No connections yet", invitation, adder())),
    outcome,
  );
}
