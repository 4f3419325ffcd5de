// The editor's Windows tab: watermark, window and engine.

import { fill, h } from "../../lib/dom.js";
import { beside, cards, list, named, pairs, select, text, timeSpan } from "../../parts/fields.js";
import { section } from "../../parts/widgets.js";

/** @import { Catalog } from "../../lib/types.js" */
/** @import { Form } from "../../parts/form.js" */
/** @import { PreviewPanel } from "./preview.js" */

/** @type {Record<string, [string, string]>} */
const TIMES = {
  none: ["None", "Rows are never late"],
  event: ["Event time", "A timestamp in the row"],
  processing: ["Processing time", "When the message arrived"],
};
/** @type {Record<string, [string, string]>} */
const SHAPES = {
  none: ["None", "Deliver the rows themselves"],
  fixed: ["Fixed or sliding", "Totals for each span of time"],
  session: ["Sessions", "Totals for each burst of activity"],
};

/** @param {Form} form @param {PreviewPanel} preview */
function watermarkFields(form, preview) {
  const time = () => (form.draft.watermark ? (form.draft.watermark.time ?? "event") : "none");
  const write = (/** @type {string} */ chosen) => {
    const { column: _, ...rest } = form.draft.watermark ?? {};
    form.set("watermark", chosen === "none" ? undefined : { ...rest, time: chosen });
  };
  const suggestions = () =>
    preview
      .columns()
      .filter(({ type }) => type.startsWith("timestamp"))
      .map(({ name }) => name);
  const details = (/** @type {string} */ chosen) =>
    chosen !== "none" && [
      beside(
        chosen === "event" &&
          text(form, "watermark.column", "Time column", {
            required: true,
            mono: true,
            suggestions,
            hint: "A column of type `timestamp`.",
          }),
        timeSpan(form, "watermark.delay", "Delay", {
          placeholder: "e.g. 10m",
          hint: "How long to wait for late rows.",
        }),
      ),
      beside(
        chosen === "event" &&
          timeSpan(form, "watermark.max_future", "Furthest in the future", {
            placeholder: "1h",
            hint: "Turns away a row that would close every window. `off` sets no limit.",
          }),
        timeSpan(form, "watermark.idle", "Idle time", {
          placeholder: "Never",
          hint: "Closes the last window after this much silence.",
        }),
      ),
    ];
  return [cards("watermark", "Time", TIMES, time(), write), form.following(time, details)];
}

/** @param {Form} form */
function windowFields(form) {
  const details = h("div", "stack");
  const draw = (/** @type {string} */ shape) =>
    fill(
      details,
      shape === "fixed" &&
        beside(
          timeSpan(form, "window.size", "Size", { required: true, placeholder: "e.g. 1h" }),
          timeSpan(form, "window.slide", "Slide", { placeholder: "The size" }),
        ),
      shape === "session" &&
        timeSpan(form, "window.gap", "Gap", {
          required: true,
          placeholder: "e.g. 5m",
          hint: "This much silence ends a session.",
        }),
      shape !== "none" && [
        list(form, "window.by", "Group by", { mono: true, placeholder: "e.g. country, city" }),
        pairs(form, "window.aggregate", "Aggregates", {
          noun: "aggregate",
          placeholder: "sum(total)",
          hint: "Such as `count(*)`, `sum(total)`, `avg(total)`, `min(total)` or `max(total)`.",
        }),
      ],
    );
  const write = (/** @type {string} */ shape) => {
    const {
      size: _size,
      slide: _slide,
      gap: _gap,
      ...rest
    } = form.draft.window ?? { aggregate: { rows: "count(*)" } };
    form.set("window", shape === "none" ? undefined : rest);
    draw(shape);
  };
  const { window: given } = form.draft;
  const first = given ? ("gap" in given ? "session" : "fixed") : "none";
  return [cards("window", "Kind of window", SHAPES, first, write), draw(first)];
}

/** @param {Form} form @param {Catalog} catalog @param {PreviewPanel} preview */
export function windowSections(form, catalog, preview) {
  const clusters = catalog.connections
    .filter(({ type }) => type === "spark")
    .map(({ name }) => name);
  const hint = clusters.length
    ? null
    : "To offer a cluster here, add a `spark` connection to the config file.";
  return [
    section(
      "Watermark",
      "Says how far time has got, and so which rows are late.",
      watermarkFields(form, preview),
    ),
    section(
      "Window",
      "Delivers totals in place of rows. It needs a watermark.",
      windowFields(form),
    ),
    section(
      "Engine",
      null,
      select(
        form,
        "engine",
        "Run on",
        { "": "This machine (embedded)", ...named(clusters) },
        { hint },
      ),
    ),
  ];
}
