// Shows the screen that the address's hash names, and ends its polling when the user leaves.

import { withQuery } from "./api.js";
import { fill } from "./dom.js";

/** @import { Query } from "./api.js" */
/** @import { Child } from "./dom.js" */
/** @typedef {(visit: Visit, ...segments: string[]) => Promise<Child>} Screen */
/**
 * @typedef {object} Frame
 * @property {HTMLElement} main
 * @property {[RegExp, Screen][]} routes
 * @property {(path: string) => void} onArrive
 * @property {(error: unknown) => void} onPoll called with null when a poll succeeds
 * @property {(error: unknown) => Child} failure
 * @property {() => Child} loading
 */

const POLL_MS = 2000;
const LOADING_AFTER_MS = 250;

/** One stay on a screen. */
export class Visit {
  isOver = false;
  hasUnsavedWork = () => false;

  /** @param {string} hash */
  constructor(hash) {
    const [path = "", search = ""] = hash.startsWith("#/") ? hash.slice(1).split("?") : ["/"];
    this.hash = hash;
    this.path = path;
    this.query = new URLSearchParams(search);
  }

  /** Keeps a choice in the address, for a reload and for Back. @param {Query} query */
  remember(query) {
    if (this.isOver) return;
    this.hash = withQuery(`#${this.path}`, query);
    history.replaceState(null, "", this.hash);
  }

  /**
   * Calls `update` again and again while the screen is in view, until it returns false.
   * @param {() => Promise<unknown>} update
   */
  async poll(update, intervalMs = POLL_MS) {
    for (;;) {
      await new Promise((resolve) => setTimeout(resolve, intervalMs));
      if (this.isOver) return;
      if (document.hidden) continue;
      try {
        const goesOn = (await update()) !== false;
        frame.onPoll(null);
        if (!goesOn) return;
      } catch (error) {
        if (!this.isOver) frame.onPoll(error);
      }
    }
  }
}

/** @type {Frame} */
let frame;
let current = new Visit("");

/** @param {Frame} given */
export function startRouter(given) {
  frame = given;
  addEventListener("hashchange", () => {
    if (current.hasUnsavedWork() && !confirm("Leave this page and lose your changes?")) {
      history.pushState(null, "", current.hash);
    } else {
      show(true);
    }
  });
  addEventListener("beforeunload", (event) => {
    if (current.hasUnsavedWork()) event.preventDefault();
  });
  show(false);
}

/** Goes to a screen, or loads this one afresh, with no question about unsaved work. */
export function go(hash = location.hash) {
  if (hash !== location.hash) history.pushState(null, "", hash);
  return show(true);
}

/** @param {boolean} movesFocus */
async function show(movesFocus) {
  current.isOver = true;
  const visit = new Visit(location.hash);
  current = visit;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  frame.onArrive(visit.path);
  // The screen that is being left must not take input that was meant for the next.
  frame.main.inert = true;
  const slow = setTimeout(
    () => visit.isOver || fill(frame.main, frame.loading()),
    LOADING_AFTER_MS,
  );
  const content = await render(visit).catch(frame.failure);
  clearTimeout(slow);
  if (visit.isOver) return;
  fill(frame.main, content).inert = false;
  const heading = frame.main.querySelector("h1");
  document.title = `${heading?.textContent} · Forebay`;
  scrollTo(0, 0);
  if (movesFocus) heading?.focus();
}

/** @param {Visit} visit */
async function render(visit) {
  for (const [pattern, screen] of frame.routes) {
    const match = pattern.exec(visit.path);
    if (match) return screen(visit, ...match.slice(1).map(decodeURIComponent));
  }
  throw new Error("There is no such page.");
}
