// Labelled inputs, each tied to one dotted path of a form's draft.

import { fill, h, uniqueId } from "../lib/dom.js";
import { asText, isTable, parse } from "../lib/json.js";
import { button, prose } from "./widgets.js";

/** @import { Attributes, Child } from "../lib/dom.js" */
/** @import { Form } from "./form.js" */
/**
 * @typedef {object} Options
 * @property {string | null} [hint]
 * @property {string} [placeholder]
 * @property {boolean} [required]
 * @property {boolean} [masked]
 * @property {boolean} [mono]
 * @property {boolean} [fileOnly] only the config file may change it
 * @property {boolean} [unlabelled] the label is for screen readers alone
 * @property {() => string[]} [suggestions] asked for whenever the input takes the focus
 * @property {(text: string) => unknown} [read] makes the value from what was typed
 * @property {(text: string) => string | false} [refuse] why what was typed cannot be meant
 */

const FILE_ONLY = "For safety, this is changed in the config file only.";

/** @param {unknown} value @returns {value is { hidden: true, shown?: string }} */
export function isHidden(value) {
  return isTable(value) && value.hidden === true;
}

/** @param {unknown} value @returns {value is { env?: string, file?: string }} */
export function isReference(value) {
  return isTable(value) && Object.keys(value).length === 1 && ("env" in value || "file" in value);
}

/** A setting in a few words, with no secret. @param {unknown} value @returns {string} */
export function describe(value) {
  if (isHidden(value)) return value.shown ?? "••••••••";
  if (isReference(value)) return value.env ? `$${value.env}` : `file ${value.file}`;
  return Array.isArray(value) ? value.map(describe).join(", ") : asText(value);
}

/** Why an input does not show or take a value as usual. @param {unknown} value @param {Options} options */
function caveat(value, { fileOnly }) {
  if (isReference(value)) {
    return `Read from ${value.env ? "an environment variable" : "a file"}. ${FILE_ONLY}`;
  }
  if (fileOnly) return FILE_ONLY;
  return isHidden(value) ? "Saved, and never shown again. Type to replace it." : null;
}

/**
 * @param {string} path
 * @param {string} label
 * @param {HTMLElement} input
 * @param {Options} options
 * @param {Child} [body] what holds the input, if it does not stand alone
 */
export function field(path, label, input, { hint, unlabelled }, body = input) {
  input.id = uniqueId();
  input.setAttribute("aria-describedby", `${input.id}-error ${input.id}-hint`);
  return h(
    "div",
    { class: "field", "data-path": path },
    label && h("label", { for: input.id, class: unlabelled ? "unseen" : null }, label),
    body,
    h("p", { class: "field-error", id: `${input.id}-error` }),
    h("p", { class: "hint", id: `${input.id}-hint` }, hint && prose(hint)),
  );
}

/** Several inputs under one label. @param {string} path @param {string} label @param {Options} options @param {...Child} content */
export function group(path, label, { hint, unlabelled }, ...content) {
  const id = uniqueId();
  const element = h(
    "fieldset",
    { class: "field", "data-path": path },
    h("legend", unlabelled ? "unseen" : "", label),
    content,
    h("p", { class: "field-error", id }),
    h("p", "hint", hint && prose(hint)),
  );
  for (const input of element.querySelectorAll("input, select")) {
    if (!input.hasAttribute("aria-describedby")) input.setAttribute("aria-describedby", id);
  }
  return element;
}

/**
 * A bare text input. Emptying it removes the value, or brings back the secret that it replaced.
 * @param {unknown} value
 * @param {(value: unknown) => void} write
 * @param {Options} options
 * @param {Attributes} [attributes]
 */
export function textInput(value, write, options, attributes = {}) {
  const secret = isHidden(value) ? value : undefined;
  const input = h("input", {
    class: options.mono ? "input mono" : "input",
    type: options.masked && !isReference(value) ? "password" : "text",
    autocomplete: options.masked ? "new-password" : "off",
    autocapitalize: "off",
    spellcheck: "false",
    placeholder: secret ? describe(secret) : options.placeholder,
    required: options.required && !secret,
    readonly: options.fileOnly || isReference(value),
    value: secret ? "" : describe(value),
    ...attributes,
  });
  input.addEventListener("input", () => {
    const typed = options.masked ? input.value : input.value.trim();
    input.setCustomValidity((typed && options.refuse?.(typed)) || "");
    write(typed === "" ? secret : (options.read?.(typed) ?? typed));
  });
  return input;
}

/** Gives an input a list to pick from. @param {HTMLInputElement} input @param {() => string[] | Promise<string[]>} names */
export function suggest(input, names) {
  const list = h("datalist", { id: uniqueId() });
  input.setAttribute("list", list.id);
  input.addEventListener("focus", async () => {
    fill(
      list,
      (await names()).map((value) => h("option", { value })),
    );
  });
  return list;
}

/** @param {Form} form @param {string} path @param {string} label @param {Options} [options] */
export function text(form, path, label, options = {}) {
  const value = form.get(path);
  const input = textInput(value, (typed) => form.set(path, typed), options);
  const forget = () => {
    form.set(path, undefined);
    const blank = text(form, path, label, options);
    element.replaceWith(blank);
    blank.querySelector("input")?.focus();
  };
  const isRemovable = isHidden(value) && !options.required && !options.fileOnly;
  const body = isRemovable
    ? h("div", "row", input, button("Remove", forget, { name: `Remove ${label}` }))
    : [input, options.suggestions && suggest(input, options.suggestions)];
  const hint = caveat(value, options) ?? options.hint;
  /** @type {HTMLElement} */
  const element = field(path, label, input, { ...options, hint }, body);
  return element;
}

/** What is not a whole number is sent as typed, for the server to refuse. @type {typeof text} */
export function integer(form, path, label, options = {}) {
  const read = (/** @type {string} */ typed) =>
    /^(0|-?[1-9]\d*)$/.test(typed) ? parse(typed) : typed;
  return text(form, path, label, { ...options, read });
}

/**
 * The file reads a bare number as seconds or bytes, which is seldom what is meant in a form.
 * @param {string[]} units
 * @returns {typeof text}
 */
function quantity(units) {
  const refuse = (/** @type {string} */ typed) =>
    /^[\d.,]*[1-9][\d.,]*$/.test(typed) &&
    `Add a unit, as in ${units.map((unit) => typed + unit).join(" or ")}.`;
  return (form, path, label, options = {}) => integer(form, path, label, { ...options, refuse });
}

export const timeSpan = quantity(["s", "m", "h", "d"]);
export const byteSize = quantity(["KiB", "MiB", "GiB"]);

/** A moment on the browser's clock, kept with its offset. @type {typeof text} */
export function moment(form, path, label, options = {}) {
  const input = h("input", {
    class: "input",
    type: "datetime-local",
    step: 1,
    required: options.required,
  });
  input.addEventListener("input", () =>
    form.set(path, input.value ? new Date(input.value).toISOString() : undefined),
  );
  const zone = `In your time zone, ${Intl.DateTimeFormat().resolvedOptions().timeZone}.`;
  return field(path, label, input, { hint: [zone, options.hint].filter(Boolean).join(" ") });
}

/** A list whose items may hold commas, each on a line. @type {typeof text} */
export function lines(form, path, label, options = {}) {
  const attributes = {
    class: "input mono",
    rows: 3,
    spellcheck: "false",
    placeholder: options.placeholder,
  };
  const input = h(
    "textarea",
    attributes,
    [form.get(path) ?? []]
      .flat()
      .map((item) => item.replace(/\s*\n\s*/g, " "))
      .join("\n"),
  );
  input.addEventListener("input", () => {
    const items = input.value
      .split("\n")
      .map((line) => line.trim().replace(/,$/, ""))
      .filter(Boolean);
    form.set(path, items.length ? items : undefined);
  });
  return field(path, label, input, options);
}

/** Names with commas between them. @type {typeof text} */
export function list(form, path, label, options = {}) {
  const value = form.get(path);
  const hasReference = Array.isArray(value) && value.some(isTable);
  const read = (/** @type {string} */ typed) =>
    typed
      // Not within brackets, as in `bucket(4, id)`.
      .split(/,(?![^(]*\))/)
      .map((name) => name.trim())
      .filter(Boolean);
  return text(form, path, label, { fileOnly: hasReference, ...options, read });
}

/**
 * A bare select. A value that is not among the choices is added, so that it is not lost.
 * @param {Record<string, string>} choices labels by value; "" stands for no value
 * @param {string} value
 * @param {(value: string) => void} write
 * @param {Attributes} [attributes]
 */
export function selectInput(choices, value, write, attributes = {}) {
  const entries = Object.entries(
    Object.hasOwn(choices, value) ? choices : { ...choices, [value]: value },
  );
  const input = h(
    "select",
    { class: "input", ...attributes },
    entries.map(([name, label]) => h("option", { value: name, selected: name === value }, label)),
  );
  input.addEventListener("change", () => write(input.value));
  return input;
}

/** @param {string[]} names */
export function named(names) {
  return Object.fromEntries(names.map((name) => [name, name]));
}

/**
 * @param {Form} form
 * @param {string} path
 * @param {string} label
 * @param {Record<string, string>} choices the first is shown while there is no value
 * @param {Options} [options]
 */
export function select(form, path, label, choices, options = {}) {
  if (isTable(form.get(path)) || options.fileOnly) return text(form, path, label, options);
  const value = form.get(path) ?? ("" in choices ? "" : Object.keys(choices)[0]);
  const write = (/** @type {string} */ chosen) => form.set(path, chosen || undefined);
  return field(path, label, selectInput(choices, value, write), options);
}

/**
 * Radio buttons drawn as cards.
 * @param {string} path
 * @param {string} label
 * @param {Record<string, [title: string, hint?: string]>} choices
 * @param {string | undefined} value
 * @param {(value: string) => void} write
 */
export function cards(path, label, choices, value, write) {
  const name = uniqueId();
  const inputs = Object.entries(choices).map(([choice, [title, hint]]) =>
    h(
      "label",
      "choice",
      h("input", { type: "radio", name, checked: choice === value, onchange: () => write(choice) }),
      h("strong", {}, title),
      hint && h("span", "hint", hint),
    ),
  );
  return group(path, label, {}, h("div", "choices", inputs));
}

/** @param {Child} label @param {boolean} checked @param {(isOn: boolean, input: HTMLInputElement) => unknown} write @param {Attributes} [attributes] */
export function checkbox(label, checked, write, attributes = {}) {
  const input = h("input", { type: "checkbox", checked, ...attributes });
  input.addEventListener("change", () => write(input.checked, input));
  return h("label", "check", input, label);
}

/** @param {Form} form @param {string} path @param {string} label @param {Options & { fallback?: boolean }} [options] */
export function toggle(form, path, label, { fallback = false, hint } = {}) {
  const write = (/** @type {boolean} */ isOn) => form.set(path, isOn);
  const input = checkbox(label, form.get(path) ?? fallback, write, { role: "switch" });
  return group(path, label, { hint, unlabelled: true }, input);
}

/** Not a switch, since the default depends on other things. @type {typeof text} */
export function optionalBoolean(form, path, label, { hint } = {}) {
  const write = (/** @type {string} */ chosen) =>
    form.set(path, chosen ? chosen === "true" : undefined);
  const choices = { "": "Default", true: "Yes", false: "No" };
  return field(path, label, selectInput(choices, String(form.get(path) ?? ""), write), { hint });
}

/** Any of a few names, as a list. @param {Form} form @param {string} path @param {string} label @param {string[]} names @param {Options} [options] */
export function checklist(form, path, label, names, options = {}) {
  /** @type {() => string[]} */
  const chosen = () => form.get(path) ?? [];
  const boxes = names.map((name) =>
    checkbox(h("code", {}, name), chosen().includes(name), (isOn) => {
      const next = isOn ? [...chosen(), name] : chosen().filter((other) => other !== name);
      form.set(path, next.length ? next : undefined);
    }),
  );
  return group(path, label, options, h("div", "row", boxes));
}

/**
 * A table of names and values.
 * @param {Form} form
 * @param {string} path
 * @param {string} label
 * @param {Options & { noun?: string, inherited?: object, names?: () => string[] }} [options]
 *   `inherited` holds while the table is not set, and `names` are to pick from
 */
export function pairs(form, path, label, { noun = "option", inherited, names, ...options } = {}) {
  /** @type {Set<{ name: unknown, value: unknown }>} */
  const entries = new Set();
  const rows = h("div", "stack tight");
  const write = () => {
    const given = [...entries]
      .filter(({ name }) => name)
      .map(({ name, value }) => [name, value ?? ""]);
    form.set(path, given.length || inherited ? Object.fromEntries(given) : undefined);
  };
  /** @param {string} name @param {unknown} value */
  const add = (name, value) => {
    const entry = { name: /** @type {unknown} */ (name), value };
    /** @param {"name" | "value"} part @param {Options} own */
    const input = (part, own) => {
      const change = (/** @type {unknown} */ typed) => {
        entry[part] = typed;
        write();
      };
      return textInput(
        entry[part],
        change,
        { mono: true, ...own },
        { "aria-label": `${label}: ${part}` },
      );
    };
    const remove = () => {
      entries.delete(entry);
      row.remove();
      adder.focus();
      write();
    };
    const refuse = (/** @type {string} */ typed) =>
      [...entries].some((other) => other !== entry && other.name === typed) &&
      `There are two for ${typed}.`;
    const first = input("name", {
      placeholder: "name",
      fileOnly: isReference(value),
      required: options.required,
      refuse,
    });
    const second = input("value", {
      placeholder: options.placeholder ?? "value",
      required: options.required,
    });
    const row = h(
      "div",
      "row",
      first,
      names && suggest(first, names),
      second,
      options.suggestions && suggest(second, options.suggestions),
      button("", remove, { icon: "cross", kind: "quiet small", name: `Remove ${noun} ${name}` }),
    );
    entries.add(entry);
    rows.append(row);
    return first;
  };
  const adder = button(`Add ${noun}`, () => add("", undefined).focus(), {
    icon: "plus",
    kind: "small",
  });
  for (const [name, value] of Object.entries(form.get(path) ?? inherited ?? {})) add(name, value);
  return group(path, label, options, h("div", "stack tight", rows, h("div", {}, adder)));
}

/** Fields side by side, where there is room. @param {...Child} content */
export function beside(...content) {
  return h("div", "fields", content);
}

/** Fields that most people do not need. It opens when one of them is at fault. @param {string} title @param {boolean} open @param {...Child} content */
export function more(title, open, ...content) {
  const details = h("details", { open }, h("summary", {}, title), h("div", "stack", content));
  details.addEventListener("reveal", () => details.toggleAttribute("open", true));
  return details;
}

/** @param {boolean} disabled @param {...Child} content */
export function lockable(disabled, ...content) {
  return h("fieldset", { class: "stack", disabled }, content);
}
