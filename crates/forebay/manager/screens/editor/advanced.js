// The editor's Advanced tab.

import { api, path, revisionToReplace } from "../../lib/api.js";
import { fill, h } from "../../lib/dom.js";
import { address, split } from "../../parts/address.js";
import { openDialog } from "../../parts/dialog.js";
import {
  beside,
  byteSize,
  checkbox,
  describe,
  group,
  integer,
  pairs,
  select,
  text,
  timeSpan,
  toggle,
} from "../../parts/fields.js";
import { Form } from "../../parts/form.js";
import { button, facts, section, toastChange } from "../../parts/widgets.js";
import { richestMode } from "./draft.js";
import { batchFields, connectorAt } from "./ends.js";

/** @import { Catalog, Connection } from "../../lib/types.js" */

/** @param {Connection} connection whose settings are brought up to date */
async function editOptions(connection) {
  const route = path`connections/${connection.name}`;
  const loaded = await api.get(route);
  const form = new Form(loaded.settings);
  const hint = "They are saved at once, for every consumer that uses this connection.";
  await openDialog(`Options of ${connection.name}`, (close) => {
    const save = async () => {
      const revision = await revisionToReplace(route, loaded, "settings");
      toastChange("Saved the options.", await api.put(route, { revision, settings: form.draft }));
      connection.settings = (await api.get(route)).settings;
      close();
    };
    const footer = h(
      "footer",
      "row",
      button("Cancel", close),
      form.button("Save options", save, { kind: "primary" }),
    );
    return form.render(pairs(form, "options", "Client options", { hint }), form.outcome, footer);
  });
}

/** @param {Connection} connection */
function clientOptions(connection) {
  const list = h("div", "mono");
  const draw = () => {
    /** @type {[string, string][]} */
    const given = Object.entries(connection.settings.options ?? {}).map(([name, value]) => [
      name,
      describe(value),
    ]);
    return fill(list, given.length > 0 && facts(...given));
  };
  const edit = () => editOptions(connection).then(draw);
  return section(
    "Options",
    `Passed to the client of the connection ${connection.name}.`,
    draw(),
    h("div", {}, button("Edit options", edit, { kind: "small", icon: "edit" })),
  );
}

/** @param {Form} form @param {Catalog} catalog */
function intake(form, catalog) {
  const hasDeadline = () =>
    connectorAt(form, catalog, "from")?.source_options.some((each) => each.path === "ack_deadline");
  const deadline = () =>
    timeSpan(form, "from.ack_deadline", "Ack deadline", {
      placeholder: "The subscription's",
      hint: "From `10s` to `10m`: how long messages stay away after a crash.",
    });
  return [
    beside(
      integer(form, "from.max_messages", "Max messages", {
        placeholder: "No limit",
        hint: "The most in a micro-batch.",
      }),
      integer(form, "from.max_in_flight", "Max in flight", {
        placeholder: "10000",
        hint: "The most that are not yet acknowledged.",
      }),
    ),
    form.following(hasDeadline, (isOffered) => isOffered && deadline()),
    beside(
      select(form, "ack", "Acknowledge a message", {
        spooled: "Once it is on disk",
        delivered: "Once every target has it",
      }),
      select(form, "decompress", "Decompress bodies", { "": "No", gzip: "gzip" }),
    ),
    beside(
      byteSize(form, "max_message_size", "Largest message", { placeholder: "32MiB" }),
      timeSpan(form, "watchdog", "Check a silent source after", { placeholder: "60s" }),
    ),
  ];
}

/** @param {Form} form */
function unusualBodies(form) {
  const tombstones = {
    "": "Default",
    skip: "No row",
    row: "A row of nulls",
    reject: "A dead letter",
    delete: "A delete of its key",
  };
  return section(
    "Unusual bodies",
    null,
    select(form, "tombstones", "A message with no body gives", tombstones),
  );
}

/** @param {Form} form @param {Catalog} catalog */
function deadLetterFields(form, catalog) {
  const details = h("div", "stack");
  const draw = (/** @type {boolean} */ isOn) => {
    const at = form.get("dead_letters_to.address") ? "dead_letters_to.address" : "dead_letters_to";
    return fill(details, isOn && address(form, at, "Dead letter", { catalog, side: "target" }));
  };
  const write = (/** @type {boolean} */ isOn) => {
    form.set("dead_letters_to", undefined);
    draw(isOn);
  };
  const [label, isOn] = ["Send dead letters on", "dead_letters_to" in form.draft];
  return [
    group(
      "forwarding",
      label,
      { unlabelled: true },
      checkbox(label, isOn, write, { role: "switch" }),
    ),
    draw(isOn),
  ];
}

/** @param {Form} form @param {Catalog} catalog */
export function advancedSections(form, catalog) {
  const connectionWithOptions = () =>
    connectorAt(form, catalog, "from")?.fields?.some((each) => each.path === "options") &&
    catalog.connections.find(({ name }) => name === split(form.get("from.address"))[0]);
  return [
    section(
      "Batch",
      "A batch goes out when it is full, or when its oldest message is as old as the TTL. Left empty, each target uses its own default.",
      batchFields(form, "batch"),
    ),
    section("Taking messages", null, intake(form, catalog)),
    form.following(connectionWithOptions, (connection) => connection && clientOptions(connection)),
    section(
      "Duplicates",
      "For a source with no ids of its own, say where a message's id is.",
      beside(
        text(form, "dedup.header", "Id in the header", { mono: true }),
        text(form, "dedup.property", "Or in the property", {
          mono: true,
          suggestions: () => ["message_id"],
        }),
        timeSpan(form, "dedup.window", "Remember ids for", { placeholder: "24h" }),
      ),
    ),
    form.following(
      () => richestMode(form.draft),
      (mode) => mode === "payload" && unusualBodies(form),
    ),
    section(
      "Dead letters",
      "They stay on this disk, unless a topic or table takes them.",
      deadLetterFields(form, catalog),
    ),
    section(
      "Spool",
      null,
      beside(
        byteSize(form, "spool.max_size", "Largest size", {
          placeholder: "10GiB",
          hint: "At this size the source is paused.",
        }),
        timeSpan(form, "spool.keep", "Keep delivered messages for", {
          placeholder: "24h",
          hint: "So that a target can be rewound. By default within 256 MiB.",
        }),
      ),
      toggle(form, "enabled", "Enabled", {
        fallback: true,
        hint: "A consumer that is not enabled never runs.",
      }),
    ),
  ];
}
