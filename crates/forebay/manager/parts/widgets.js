// The pieces that every screen is made of.

import { fill, h } from "../lib/dom.js";
import { capital } from "../lib/format.js";
import { icon } from "./icons.js";

/** @import { Child } from "../lib/dom.js" */
/** @import { Change, Config, TestResult } from "../lib/types.js" */
/** @import { IconName } from "./icons.js" */
/** @typedef {"good" | "warn" | "bad" | "info" | "plain"} Tone */
/**
 * @typedef {object} Look
 * @property {IconName} [icon]
 * @property {string} [kind]
 * @property {string} [name] for screen readers
 * @property {boolean} [disabled]
 * @property {boolean} [idle] has nothing to do now. Unlike a disabled button, it keeps the focus
 */

const TOAST_MS = 5000;

/** @type {Record<Tone, IconName>} */
const TONE_ICONS = { good: "check", warn: "alert", bad: "alert", info: "info", plain: "lock" };

export const toasts = h("div", { class: "toasts", role: "status" });

/**
 * @param {{ title: string, about?: Child, back?: [string, string], actions?: Child, kind?: string }} head
 * @param {...Child} content
 */
export function page({ title, about, back, actions, kind = "" }, ...content) {
  return h(
    "div",
    `stack ${kind}`,
    h(
      "div",
      "page-head",
      h(
        "div",
        {},
        back && h("a", { class: "back", href: back[1] }, icon("back"), back[0]),
        h("h1", { tabindex: -1 }, title),
        about && h("p", {}, about),
      ),
      h("div", "row", actions),
    ),
    content,
  );
}

/**
 * @param {{ title: Child, about?: Child, actions?: Child } | null} head
 * @param {...Child} content
 */
export function card(head, ...content) {
  return h(
    "section",
    "card",
    head &&
      h(
        "div",
        "card-head",
        h("div", {}, h("h2", {}, head.title), head.about && h("p", "hint", head.about)),
        head.actions && h("div", "row", head.actions),
      ),
    content,
  );
}

/** A card with padded content. @param {string} title @param {Child} about @param {...Child} content */
export function section(title, about, ...content) {
  return card({ title, about }, h("div", "card-body stack", content));
}

/** @param {IconName} picture @param {string} title @param {Child} text @param {...Child} actions */
export function empty(picture, title, text, ...actions) {
  return h(
    "div",
    "empty",
    tile(picture),
    h("h2", {}, title),
    h("p", {}, text),
    actions.length > 0 && h("div", "row", actions),
  );
}

/** @param {IconName} picture */
export function tile(picture) {
  return h("span", "tile", icon(picture));
}

/**
 * Runs an action once at a time, and shows on its button that it is under way. The button is not
 * disabled meanwhile, since that would drop the keyboard's focus.
 * @param {Element} trigger
 * @param {() => unknown} action
 * @param {(error: unknown) => void} [onError]
 */
export async function whileBusy(trigger, action, onError = toastError) {
  if (trigger.ariaBusy) return;
  trigger.ariaBusy = "true";
  try {
    await action();
  } catch (error) {
    onError(error);
  } finally {
    trigger.ariaBusy = null;
  }
}

/** @param {string} label @param {(trigger: HTMLButtonElement) => unknown} action @param {Look} [look] */
export function button(label, action, look = {}) {
  const element = h(
    "button",
    {
      type: "button",
      disabled: look.disabled,
      "aria-disabled": look.idle || null,
      // A live update keeps a button's listener, and so must never give it another's label.
      "data-key": look.name ?? label,
      ...appearance(label, look),
    },
    look.icon && icon(look.icon),
    label,
  );
  element.addEventListener(
    "click",
    () => element.ariaDisabled || whileBusy(element, () => action(element)),
  );
  return element;
}

/** @param {string} label @param {string} href @param {Look} [look] */
export function linkButton(label, href, look = {}) {
  return h("a", { href, ...appearance(label, look) }, look.icon && icon(look.icon), label);
}

/** @param {string} label @param {Look} look */
function appearance(label, { kind = "", name }) {
  return { class: `button ${kind}`, "aria-label": name, title: label ? null : name };
}

/** @param {Tone} tone @param {Child} label */
export function badge(tone, label, hasDot = false) {
  return h("span", `badge tone-${tone}${hasDot ? " dot" : ""}`, label);
}

/** @param {Tone} tone @param {Child} title @param {Child} [text] @param {...Child} actions */
export function notice(tone, title, text, ...actions) {
  return h(
    "div",
    `notice tone-${tone}`,
    icon(TONE_ICONS[tone]),
    h("div", {}, title && h("strong", {}, title), text),
    actions,
  );
}

/** @param {Config} config */
export function readOnlyNotice({ read_only: isReadOnly, path }) {
  const text = `Forebay may not write to ${path}. Change the file itself, or make it writable.`;
  return isReadOnly && notice("plain", "The config file is read-only", text);
}

/** Forebay's own sentences, with what stands in backticks set as code. @param {string} text */
export function prose(text) {
  const parts = text
    .replace(/^`_trigger`/, "The trigger")
    .replaceAll("`_trigger`", "the trigger")
    .split(/`([^`]+)`/);
  return parts.map((part, index) => (index % 2 ? h("code", {}, part) : part));
}

/** @param {unknown} error @returns {Child} */
export function errorText(error) {
  return prose(capital(error instanceof Error ? error.message : String(error)));
}

/** @param {string} text */
export function toast(text) {
  const shown = notice("good", null, prose(text));
  fill(toasts, shown);
  setTimeout(() => shown.remove(), TOAST_MS);
}

/** A toast that stays until it is dismissed. @param {Tone} tone @param {Child} text */
function lastingToast(tone, text) {
  const look = /** @type {const} */ ({ icon: "cross", kind: "quiet small", name: "Dismiss" });
  fill(
    toasts,
    notice(
      tone,
      null,
      text,
      button("", () => fill(toasts), look),
    ),
  );
}

/** @param {unknown} error */
export function toastError(error) {
  lastingToast("bad", errorText(error));
}

/** An error is about the screen on which it came. */
export function dropErrorToasts() {
  for (const each of toasts.querySelectorAll(".tone-bad")) each.remove();
}

/** Says what a change to the config did. @param {string} text @param {Change} change */
export function toastChange(text, { restarted, warnings }) {
  const names = restarted.map((name) => `\`${name}\``).join(", ");
  const said = names ? `${text} Restarted ${names}.` : text;
  if (warnings.length) lastingToast("warn", prose([said, ...warnings.map(capital)].join("\n")));
  else toast(said);
}

/** @param {...([string, Child] | false)} pairs those without a value are left out */
export function facts(...pairs) {
  const given = pairs.filter((pair) => pair !== false).filter(([, value]) => (value ?? "") !== "");
  return h(
    "dl",
    "facts",
    given.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]),
  );
}

/** Users' text, exactly as it is. @param {string} label @param {string} text */
export function textBlock(label, text) {
  return h("pre", { class: "text-block", tabindex: 0, role: "group", "aria-label": label }, text);
}

/** @type {Record<string, string>} */
const CAUSES = {
  name: "a name was not found",
  network: "the server cannot be reached",
  tls: "TLS could not be set up",
  credentials: "the credentials were refused",
  permissions: "a permission is missing",
};

/** @param {TestResult} result */
export function testResult({ subject, ok, cause, error }) {
  const what = prose(capital(subject));
  if (ok) return notice("good", [what, " works"]);
  const why = CAUSES[cause?.toLowerCase() ?? ""];
  return notice("bad", [what, " failed", why && `: ${why}`], error && prose(capital(error)));
}
