// The simple screen: a source, a target, and nothing else that is not needed.

import { loadCatalog } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { address } from "../../parts/address.js";
import { describedFields } from "../../parts/described.js";
import { lockable } from "../../parts/fields.js";
import { Form } from "../../parts/form.js";
import { linkButton, page, readOnlyNotice, section } from "../../parts/widgets.js";
import { toDraft } from "./draft.js";
import { createConsumer, openInEditor } from "./editor.js";
import { connectorOptions, nameField } from "./ends.js";

/** @import { Screen } from "../../lib/router.js" */

/** @type {Screen} */
export async function newPassthrough(visit) {
  const catalog = await loadCatalog();
  const form = new Form(toDraft({}));
  const disabled = catalog.config.read_only;
  /** @param {string} at @param {"source" | "target"} side @param {string} label */
  const end = (at, side, label) => [
    address(form, `${at}.address`, label, { catalog, side }),
    connectorOptions(form, catalog, { at, side }, (fields) =>
      describedFields(
        form,
        `${at}.`,
        fields.filter(({ required }) => required),
      ),
    ),
  ];
  visit.hasUnsavedWork = () => form.isChanged();
  return page(
    {
      title: "New passthrough consumer",
      about: "Forwards each message as it came, with its key and headers.",
      back: ["Overview", "#/"],
      kind: "narrow",
    },
    readOnlyNotice(catalog.config),
    form.render(
      lockable(
        disabled,
        section(
          "Source",
          "Where the messages come from.",
          end("from", "source", "Source"),
          nameField(form),
        ),
        section("Target", "Where they go.", end("to.0", "target", "Target")),
      ),
      form.outcome,
      h(
        "div",
        "form-actions row",
        form.button("Create and start", () => createConsumer(form), { kind: "primary", disabled }),
        form.button("Open advanced editor", () => openInEditor(form.draft)),
        linkButton("Cancel", "#/", { kind: "quiet" }),
      ),
    ),
  );
}
