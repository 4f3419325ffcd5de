import { h, uniqueId } from "../lib/dom.js";
import { button } from "./widgets.js";

/** @import { Child } from "../lib/dom.js" */

/**
 * Opens a modal dialog. The browser keeps the focus inside, and gives it back on closing.
 * @param {string} title
 * @param {(close: () => void) => Child} content
 * @returns {Promise<void>} settles once it has closed
 */
export function openDialog(title, content, kind = "") {
  const id = uniqueId();
  const dialog = h("dialog", { class: kind, "aria-labelledby": id });
  dialog.append(
    h(
      "div",
      "stack",
      h("h2", { id }, title),
      content(() => dialog.close()),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve();
    });
  });
}

/** @param {string} title @param {Child} text @param {string} verb */
export async function ask(title, text, verb, kind = "danger") {
  let isAgreed = false;
  await openDialog(title, (close) => {
    const agree = () => {
      isAgreed = true;
      close();
    };
    return [
      h("div", "muted stack tight", typeof text === "string" ? h("p", {}, text) : text),
      h("footer", "row", button("Cancel", close), button(verb, agree, { kind })),
    ];
  });
  return isAgreed;
}
