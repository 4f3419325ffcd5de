// Says that the files differ from what the process holds.

import { api } from "../lib/api.js";
import { go } from "../lib/router.js";
import { button, notice, toastChange } from "./widgets.js";

/** @import { Child } from "../lib/dom.js" */

async function reload() {
  toastChange("Reloaded.", await api.post("config/reload"));
  await go();
}

/** @param {Child} title */
export function reloadNotice(title) {
  const text =
    "The earlier version stays in force until a reload, which restarts what has changed.";
  return notice("warn", title, text, button("Reload", reload, { icon: "replay", kind: "small" }));
}
