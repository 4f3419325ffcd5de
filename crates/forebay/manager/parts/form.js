// A form edits a draft in place. A field writes only its own key, and only when the user changes
// it, so whatever else the draft holds is sent back as it came.

import { ApiError } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { clone, isTable } from "../lib/json.js";
import { go } from "../lib/router.js";
import { icon } from "./icons.js";
import { button, errorText, notice, whileBusy } from "./widgets.js";

/** @import { Child } from "../lib/dom.js" */
/** @import { Settings } from "../lib/types.js" */
/** @import { Look } from "./widgets.js" */

/** Tables that mean something by being there, and so stay when their last key goes. */
const KEPT_WHEN_EMPTY = /(^|\.)(tls|from|\d+)$/;

export class Form {
  /** @type {((path: string) => void)[]} */
  #listeners = [];
  #submit = () => {};
  #pristine;

  /** @param {Settings} settings */
  constructor(settings) {
    this.draft = clone(settings);
    this.#pristine = JSON.stringify(this.draft);
    /** Where results and errors that belong to no field are shown. */
    this.outcome = h("div", { class: "stack tight", role: "status" });
    this.element = h("form", { class: "stack", novalidate: true, autocomplete: "off" });
    this.element.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#submit();
    });
  }

  /** @param {...Child} content */
  render(...content) {
    return fill(this.element, content);
  }

  isChanged() {
    return JSON.stringify(this.draft) !== this.#pristine;
  }

  /** @param {string} path dotted @returns {any} */
  get(path) {
    return path.split(".").reduce((table, key) => table?.[key], this.draft);
  }

  /** @param {string} path @param {unknown} value undefined removes the key */
  set(path, value) {
    this.#write(path, value);
    const field = this.#fieldAt(path);
    if (field) markField(field, null);
    // What a test found was about the settings before this change.
    fill(this.outcome);
    for (const listener of this.#listeners) listener(path);
  }

  /** Sets a value as if the user had entered it. @param {string} path @param {string | undefined} value */
  enter(path, value) {
    const input = this.#fieldAt(path)?.querySelector("input, select");
    if (input && "value" in input) input.value = value ?? "";
    this.set(path, value);
  }

  /** @param {string} path @param {unknown} value */
  #write(path, value) {
    const cut = path.lastIndexOf(".");
    const [above, key] = [path.slice(0, Math.max(cut, 0)), path.slice(cut + 1)];
    const table = above ? this.get(above) : this.draft;
    if (typeof table !== "object" || table === null) {
      if (value !== undefined) this.#write(above, { [key]: value });
    } else if (value !== undefined) {
      table[key] = value;
    } else {
      delete table[key];
      const isSpent = isTable(table) && Object.keys(table).length === 0;
      if (above && isSpent && !KEPT_WHEN_EMPTY.test(above)) this.#write(above, undefined);
    }
  }

  /** @param {(path: string) => void} listener */
  onChange(listener) {
    this.#listeners.push(listener);
  }

  /**
   * Content that is drawn anew when `choose` gives another answer, and is otherwise left alone.
   * @template Choice
   * @param {() => Choice} choose
   * @param {(choice: Choice) => Child} draw
   */
  following(choose, draw) {
    let choice = choose();
    const holder = h("div", "stack", draw(choice));
    this.onChange(() => {
      if (!holder.isConnected) return;
      const next = choose();
      if (next === choice) return;
      choice = next;
      fill(holder, draw(choice));
    });
    return holder;
  }

  /**
   * A button whose failure is shown beside the field at fault.
   * @param {string} label
   * @param {() => unknown} action
   * @param {Look} [look]
   */
  button(label, action, look) {
    return button(label, () => this.#attempt(action), look);
  }

  /** The button that Enter presses, for a form that starts and changes nothing that runs. @param {string} label @param {() => unknown} action @param {Look} [look] */
  submitButton(label, action, { icon: picture, disabled, kind = "primary" } = {}) {
    const attributes = { type: "submit", class: `button ${kind}`, disabled };
    const element = h("button", attributes, picture && icon(picture), label);
    this.#submit = () => whileBusy(element, () => this.#attempt(action));
    return element;
  }

  /** @param {() => unknown} action */
  async #attempt(action) {
    fill(this.outcome);
    for (const field of this.element.querySelectorAll("[data-path]")) markField(field, null);
    const tried = JSON.stringify(this.draft);
    try {
      await action();
      if (tried !== JSON.stringify(this.draft)) fill(this.outcome);
    } catch (error) {
      this.#showError(error);
    }
  }

  /** Stops an action at the first field that is needed and empty, or that its own check refuses. */
  requireFilled() {
    for (const input of this.element.querySelectorAll(":is(input, select):invalid")) {
      const field = input.closest("[data-path]")?.getAttribute("data-path");
      const isRefused = input instanceof HTMLInputElement && input.validity.customError;
      const lack = input.matches("select") ? "Choose one." : "Fill this in.";
      throw new ApiError(isRefused ? input.validationMessage : lack, field);
    }
  }

  /** @param {...Child} content */
  report(...content) {
    fill(this.outcome, content).scrollIntoView({ block: "nearest" });
  }

  /** @param {unknown} error */
  #showError(error) {
    const details = error instanceof ApiError ? error : null;
    if (details?.field === "revision") {
      const text =
        "Someone changed this in the config file while you were editing, so nothing was saved. What you typed is still here.";
      const reload = button("Discard mine and load theirs", () => go(), { kind: "small" });
      this.report(notice("warn", "The file has changed", text, reload));
      return;
    }
    const field = this.#fieldAt(details?.field ?? "");
    if (!field) {
      this.report(notice("bad", null, errorText(error)));
      return;
    }
    markField(field, errorText(error));
    field.dispatchEvent(new Event("reveal", { bubbles: true }));
    const input =
      field.querySelector(":required:invalid") ?? field.querySelector("input, select, textarea");
    if (input instanceof HTMLElement) input.focus();
    field.scrollIntoView({ block: "nearest" });
  }

  /** The field for a path: its own, that of a table around it, or the first within it. @param {string} path */
  #fieldAt(path) {
    for (const steps = path.split("."); path && steps.length; steps.pop()) {
      const name = CSS.escape(steps.join("."));
      const field =
        this.element.querySelector(`[data-path="${name}"]`) ??
        (steps.join(".") === path ? this.element.querySelector(`[data-path^="${name}."]`) : null);
      if (field) return field;
    }
    return null;
  }
}

/** @param {Element} field @param {Child} error */
function markField(field, error) {
  const slot = field.querySelector(":scope > .field-error");
  if (!slot || (!error && !slot.firstChild)) return;
  fill(slot, error);
  for (const input of field.querySelectorAll(".input")) input.ariaInvalid = error ? "true" : null;
}
