import { h, svg } from "../lib/dom.js";
import { duration, roughly } from "../lib/format.js";

const WIDTH = 300;
const HEIGHT = 60;
const FEWEST_SLOTS = 15;

/**
 * An area chart from zero, with the newest value at the right.
 * @param {object} chart
 * @param {"rate" | "backlog"} chart.kind
 * @param {string} chart.label
 * @param {string} chart.figure the present value
 * @param {number[]} chart.values oldest first
 * @param {number} [chart.intervalSeconds] given for a large chart, which labels its axes
 */
export function chart({ kind, label, figure, values, intervalSeconds }) {
  const peak = Math.max(0, ...values);
  const steps = Math.max(values.length, FEWEST_SLOTS) - 1;
  const x = (/** @type {number} */ index) => WIDTH * (1 - (values.length - 1 - index) / steps);
  const y = (/** @type {number} */ value) => HEIGHT - 1 - (value / (peak || 1)) * (HEIGHT - 4);
  const points = values.map((value, index) => `${x(index).toFixed(1)},${y(value).toFixed(1)}`);
  const line = `M${points.join(" ")}`;
  const picture = svg(
    "svg",
    {
      viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `${label}: lately at most ${roughly(peak)}`,
    },
    svg("path", { class: "axis", d: `M0,${y(0)}H${WIDTH}` }),
    values.length > 1 && [
      svg("path", { class: "area", d: `${line}V${y(0)}H${x(0).toFixed(1)}z` }),
      svg("path", { class: "line", d: line }),
    ],
  );
  return h(
    "div",
    `chart ${kind}${intervalSeconds ? " large" : ""}`,
    h("div", "chart-head", h("span", {}, label), h("strong", {}, figure)),
    picture,
    intervalSeconds !== undefined &&
      h(
        "div",
        "chart-head",
        h("span", {}, `${duration(steps * intervalSeconds * 1000)} ago`),
        h("span", {}, `peak ${roughly(peak)}`),
        h("span", {}, "now"),
      ),
  );
}
