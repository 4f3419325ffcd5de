// A job drawn from left to right. Each component stands one column after the last that leads to it.

import { h, svg } from "../../lib/dom.js";
import { scroller } from "../../parts/tables.js";
import { TONES } from "./common.js";

/** @import { Component, Job } from "../../lib/types.js" */
/** @typedef {{ column: number, x: number, width: number, y: number, sources: Spot[], component?: Component }} Spot a component, or a place that a long link passes through */
/** @typedef {{ when: string, spots: Spot[] }} Edge */

const BOX = { width: 144, height: 52 };
const GAP_X = 68;
const GAP_Y = 22;
const MARGIN = 24;
const UNPLACED = { x: 0, width: 0, y: 0 };
const PADDING = 18;

/** @type {Record<string, [label: string, tone: string]>} */
const LINKS = {
  next: ["", "plain"],
  on_success: ["success", "good"],
  on_failure: ["failure", "bad"],
  on_true: ["true", "info"],
  on_false: ["false", "warn"],
};

/** The length of the longest way to each component. @param {Component[]} components */
function depths(components) {
  const depth = new Map(components.map(({ name }) => [name, 0]));
  // A job has no cycles, so this settles within as many rounds as it has components.
  for (let round = 0, hasMoved = true; hasMoved && round < components.length; round++) {
    hasMoved = false;
    for (const { name, links } of components) {
      const least = (depth.get(name) ?? 0) + 1;
      for (const { to } of links.filter((link) => (depth.get(link.to) ?? least) < least)) {
        depth.set(to, least);
        hasMoved = true;
      }
    }
  }
  return depth;
}

/** @param {Component[]} components */
function layOut(components) {
  const depth = depths(components);
  /** @type {Spot[]} */
  const spots = components.map((component) => ({
    column: depth.get(component.name) ?? 0,
    ...UNPLACED,
    sources: [],
    component,
  }));
  const byName = new Map(spots.map((spot) => [spot.component?.name, spot]));
  /** @type {Edge[]} */
  const edges = [];
  for (const start of byName.values()) {
    for (const { when, to } of start.component?.links ?? []) {
      const end = byName.get(to);
      if (!end) continue;
      const way = [start];
      for (let column = start.column + 1; column < end.column; column++) {
        way.push({ column, ...UNPLACED, sources: way.slice(-1) });
      }
      spots.push(...way.slice(1));
      end.sources.push(...way.slice(-1));
      edges.push({ when, spots: [...way, end] });
    }
  }
  const columns = Math.max(0, ...depth.values()) + 1;
  let x = 0;
  for (let column = 0; column < columns; column++) {
    const own = spots.filter((spot) => spot.column === column);
    // As wide as its longest name, since names that are cut may look alike.
    const width = Math.max(
      BOX.width,
      ...own.map(({ component }) => widthOf(component?.name ?? "")),
    );
    for (const spot of own) Object.assign(spot, { x, width });
    stack(own);
    x += width + GAP_X;
  }
  return { spots, edges, right: x - GAP_X };
}

const ruler = h("canvas").getContext("2d");

/** @param {string} name */
function widthOf(name) {
  if (!ruler) return 0;
  ruler.font = `600 13px ${getComputedStyle(document.body).fontFamily}`;
  return Math.ceil(ruler.measureText(name).width) + 2 * PADDING;
}

/** Places a column's spots level with what leads to them, and then apart. @param {Spot[]} spots */
function stack(spots) {
  const level = (/** @type {Spot} */ { sources }) =>
    Math.min(...sources.map(({ y }) => y), sources.length ? Infinity : 0);
  let free = 0;
  for (const spot of spots.toSorted((a, b) => level(a) - level(b))) {
    const half = spot.component ? BOX.height / 2 : GAP_Y / 2;
    spot.y = Math.max(level(spot), free + half);
    free = spot.y + half + GAP_Y;
  }
}

/** @param {Edge} edge */
function drawEdge({ when, spots }) {
  const [label, tone] = LINKS[when] ?? [when, "plain"];
  const legs = spots.slice(1).map((to, index) => {
    const from = spots[index] ?? to;
    const [left, right] = [from.x + from.width, to.x - (to.component ? 6 : 0)];
    const middle = (left + right) / 2;
    return {
      middle,
      y: (from.y + to.y) / 2,
      end: `${right + 6},${to.y}`,
      d: `${index ? "L" : "M"}${left},${from.y}C${middle},${from.y} ${middle},${to.y} ${right},${to.y}`,
    };
  });
  return svg(
    "g",
    `edge tone-${tone}`,
    svg("path", { d: legs.map(({ d }) => d).join("") }),
    svg("path", { class: "head", d: `M${legs.at(-1)?.end}l-8,-4v8z` }),
    svg("text", { x: legs[0]?.middle, y: (legs[0]?.y ?? 0) - 6 }, label),
  );
}

/** @param {Component} component */
function kindOf({ type, retries, repeats }) {
  return [type.replace("_", " "), repeats && `×${repeats}`, retries && `↻${retries}`]
    .filter(Boolean)
    .join("  ");
}

/** @param {Spot} spot @param {Map<string, string>} [states] */
function drawComponent({ x, width, y, component }, states) {
  if (!component) return null;
  const state =
    component.type === "start" && states?.size ? "SUCCESS" : states?.get(component.name);
  const look = states && (state ? `ran tone-${TONES[state]}` : "passed-over");
  const isTerminal = /^(start|end_)/.test(component.type);
  return svg(
    "g",
    {
      class: `node ${look ?? ""}`,
      transform: `translate(${x} ${y - BOX.height / 2})`,
    },
    svg("title", {}, component.name, component.calls && ` runs ${component.calls}`),
    svg("rect", { width, height: BOX.height, rx: isTerminal ? BOX.height / 2 : 9 }),
    svg("text", { x: width / 2, y: 23 }, component.name),
    svg("text", { x: width / 2, y: 39, class: "kind" }, kindOf(component)),
  );
}

/** The same in words, for screen readers. @param {Component[]} components */
function outline(components) {
  const sentence = (/** @type {Component} */ { name, type, links }) =>
    [`${name} (${type})`, ...links.map(({ when, to }) => `${when.replace("_", " ")}: ${to}`)].join(
      ", ",
    );
  return h(
    "ul",
    "unseen",
    components.map((each) => h("li", {}, sentence(each))),
  );
}

/** @param {Job} job @param {Map<string, string>} [states] how each component that ran stands */
export function graph({ components }, states) {
  const { spots, edges, right } = layOut(components);
  const width = right + 2 * MARGIN;
  const height = Math.max(0, ...spots.map(({ y }) => y)) + BOX.height / 2 + 2 * MARGIN;
  const frame = {
    width,
    height,
    viewBox: `${-MARGIN} ${-MARGIN} ${width} ${height}`,
    "aria-hidden": true,
  };
  const picture = svg(
    "svg",
    frame,
    edges.map(drawEdge),
    spots.map((spot) => drawComponent(spot, states)),
  );
  return scroller("The job's graph", "graph", [picture, outline(components)]);
}
