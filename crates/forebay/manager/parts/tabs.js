import { h, uniqueId } from "../lib/dom.js";

/** @import { Child } from "../lib/dom.js" */

/** Panels of which one is shown. A `reveal` event from within a panel brings it forward. */
export class Tabs {
  /** @type {Map<string, { tab: HTMLButtonElement, panel: HTMLElement }>} */
  #entries = new Map();

  /** @param {string} label @param {Record<string, Child>} panels by title */
  constructor(label, panels) {
    const onkeydown = (/** @type {KeyboardEvent} */ event) => this.#step(event);
    this.list = h("div", { class: "tabs", role: "tablist", "aria-label": label, onkeydown });
    this.panels = h("div");
    for (const [title, content] of Object.entries(panels)) {
      const id = uniqueId();
      const select = () => this.select(title);
      const tab = h("button", { type: "button", role: "tab", id, onclick: select }, title);
      const panel = h(
        "div",
        { role: "tabpanel", "aria-labelledby": id, onreveal: select },
        content,
      );
      this.#entries.set(title, { tab, panel });
      this.list.append(tab);
      this.panels.append(panel);
    }
    this.select(Object.keys(panels)[0] ?? "");
  }

  /** @param {string} chosen */
  select(chosen) {
    if (this.#entries.get(chosen)?.tab.hidden !== false) return;
    for (const [title, { tab, panel }] of this.#entries) {
      tab.ariaSelected = String(title === chosen);
      tab.tabIndex = title === chosen ? 0 : -1;
      panel.hidden = title !== chosen;
    }
  }

  /** @param {string} title @param {boolean} isOffered */
  offer(title, isOffered) {
    const entry = this.#entries.get(title);
    if (entry) entry.tab.hidden = !isOffered;
  }

  /** @param {KeyboardEvent} event */
  #step(event) {
    const tabs = [...this.#entries.values()].map(({ tab }) => tab).filter((tab) => !tab.hidden);
    const at = tabs.findIndex((tab) => tab.ariaSelected === "true");
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: -1 }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    const tab = tabs.at(to % tabs.length);
    tab?.click();
    tab?.focus();
  }
}
