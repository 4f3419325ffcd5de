// The live preview. The source is read once; each later edit decodes those same messages again.

import { ApiError, api } from "../../lib/api.js";
import { fill, h, patch } from "../../lib/dom.js";
import { capital, count, plural } from "../../lib/format.js";
import { clone } from "../../lib/json.js";
import { split } from "../../parts/address.js";
import { ask } from "../../parts/dialog.js";
import { field, selectInput } from "../../parts/fields.js";
import { rowsTable, scroller } from "../../parts/tables.js";
import { badge, button, card, errorText, notice, prose } from "../../parts/widgets.js";

/** @import { Child } from "../../lib/dom.js" */
/** @import { Message, Preview, Rows, Settings, TreeNode } from "../../lib/types.js" */
/** @import { Form } from "../../parts/form.js" */

const SETTLE_MS = 300;
const MOST_REJECTIONS = 3;
/** Keys that do not shape the previewed rows, and must not spoil the preview while half typed. */
const UNRELATED = [
  "name",
  "from",
  "to",
  "batch",
  "dedup",
  "spool",
  "watermark",
  "window",
  "engine",
  "watchdog",
];

/** @param {TreeNode | null | undefined} node @returns {TreeNode[]} */
function flatten(node) {
  return node ? [node, ...node.children.flatMap(flatten)] : [];
}

/** @param {Preview} preview @returns {Rows} */
function withRoutes({ columns, rows, routes }) {
  if (!routes.length) return { columns, rows };
  return {
    columns: [{ name: "Goes to", type: "route" }, ...columns],
    rows: rows.map((row, index) => [routes[index] ?? null, ...row]),
  };
}

export class PreviewPanel {
  /** @type {Preview | undefined} */
  #latest;
  /** @type {Message[]} */
  #messages = [];
  /** @type {(() => void)[]} */
  #listeners = [];
  #origin = "";
  #isFromSource = false;
  /** A sample that the settings could not read, to try again when they change. @type {object | undefined} */
  #failed;
  /** The index of the target whose rows are shown. */
  #target = 0;
  #picker = h("div");
  #asked = 0;
  #timer = 0;
  #sample = h("textarea", {
    class: "input mono",
    rows: 4,
    spellcheck: "false",
    placeholder: '{"order": 7, "lines": [{"sku": "A"}, {"sku": "B"}]}',
  });
  #problem = h("div", { class: "stack tight", role: "status" });
  #result = h("div", "stack");
  #parse = button("Parse sample", () => this.#load({ sample: this.#sample.value }), {
    icon: "play",
    disabled: true,
  });
  #form;
  #editor;

  /**
   * @param {Form} form
   * @param {{ name?: string, settings: () => Settings, isLocked: boolean }} editor
   */
  constructor(form, editor) {
    this.#form = form;
    this.#editor = editor;
    this.#sample.addEventListener("input", () => {
      this.#parse.disabled = this.#sample.value.trim() === "";
      this.#clear();
    });
    form.onChange((path) => this.#follow(path));
    const peek = button("Peek at the source", () => this.#load({ peek: true }), { icon: "eye" });
    this.element = card(
      { title: "Preview", about: "The rows that these settings give. Nothing is stored." },
      h(
        "div",
        "card-body stack",
        field("sample", "Sample message", this.#sample, {}),
        h("div", "row", peek, this.#parse),
        this.#drawPicker(),
        this.#problem,
        this.#result,
      ),
    );
  }

  get messages() {
    return this.#messages;
  }

  /** Shows the rows of the target that is being edited. @param {string} path what has changed */
  #follow(path) {
    const [key = "", index] = path.split(".");
    if (key === "from" && this.#isFromSource && !/^from\.(max_|ack_)/.test(path)) this.#clear();
    if (key === "to") {
      this.#target = index ? Number(index) : this.#form.draft.to.length - 1;
      this.#drawPicker();
    }
    if (key === "to" || !UNRELATED.includes(key)) this.#reload();
  }

  #drawPicker() {
    /** @type {Settings[]} */
    const targets = this.#form.draft.to;
    const labels = targets.map(({ name, address }, index) => [
      index,
      name ?? (split(address)[1] || `Target ${index + 1}`),
    ]);
    const choose = (/** @type {string} */ index) => {
      this.#target = Number(index);
      this.#reload();
    };
    const input = selectInput(Object.fromEntries(labels), String(this.#target), choose);
    return fill(this.#picker, targets.length > 1 && field("previewed", "Rows for", input, {}));
  }

  #reload() {
    clearTimeout(this.#timer);
    const input = this.#failed ?? (this.#messages.length > 0 && { messages: this.#messages });
    if (input) this.#timer = setTimeout(() => this.#load({ ...input }), SETTLE_MS);
    else fill(this.#problem);
  }

  /** Forgets messages that are no longer those of the source or the sample. */
  #clear() {
    clearTimeout(this.#timer);
    this.#asked += 1;
    this.#messages = [];
    this.#latest = undefined;
    this.#failed = undefined;
    this.#isFromSource = false;
    fill(this.#problem);
    fill(this.#result);
  }

  /** @param {() => void} listener called when other messages have been loaded */
  onMessages(listener) {
    this.#listeners.push(listener);
  }

  headerNames() {
    return [...new Set(this.#messages.flatMap(({ headers }) => Object.keys(headers)))];
  }

  columns() {
    return this.#latest?.columns ?? [];
  }

  inferredColumns() {
    const columns = this.#latest?.inferred?.columns;
    return columns?.length ? clone(columns) : undefined;
  }

  valuePaths() {
    return flatten(this.#latest?.tree)
      .filter(({ kind }) => kind === "value")
      .map(({ path }) => path);
  }

  /** @param {Record<string, unknown>} input one of `sample`, `messages` and `peek` @returns {Promise<void>} */
  async #load(input) {
    const kept = Object.entries(this.#editor.settings()).filter(
      ([key]) => !UNRELATED.includes(key) || (key === "from" && input.peek),
    );
    const settings = Object.fromEntries(kept);
    const { batch: _batch, run_job: _job, ...target } = this.#form.draft.to[this.#target];
    clearTimeout(this.#timer);
    this.#asked += 1;
    const turn = this.#asked;
    try {
      if (input.peek && !settings.from)
        throw new Error("Choose a source first, or paste a sample.");
      const preview = await api.post("preview", {
        name: this.#editor.name,
        settings,
        target,
        ...input,
      });
      if (turn !== this.#asked) return;
      if (!input.messages) this.#adopt(preview);
      this.#show(preview);
    } catch (error) {
      if (error instanceof ApiError && error.field === "allow_redelivery") {
        const isAgreed = await ask(
          "Peeking here counts as a delivery",
          h("p", {}, errorText(error)),
          "Peek anyway",
          "primary",
        );
        if (isAgreed) await this.#load({ peek: true, allow_redelivery: true });
      } else if (turn === this.#asked) {
        if (input.sample) this.#failed = input;
        fill(this.#problem, notice("bad", null, errorText(error)));
        patch(this.#result, this.#structure());
      }
    }
  }

  /** @param {Preview} preview */
  #adopt({ messages, origin }) {
    this.#messages = messages;
    this.#failed = undefined;
    this.#isFromSource = origin !== "sample";
    this.#origin =
      origin === "sample"
        ? "the sample"
        : `${plural(messages.length, "message")} from the ${origin}`;
    const body = messages[0]?.text ?? "";
    if (origin !== "sample" && body) {
      this.#sample.value = body;
      this.#parse.disabled = false;
    }
    const { mode, format } = this.#form.draft;
    if (
      mode === "payload" &&
      !format &&
      !this.#editor.isLocked &&
      body.trimStart().startsWith("<")
    ) {
      this.#form.enter("format", "xml");
    }
    for (const listener of this.#listeners) listener();
  }

  /** @param {Preview} preview */
  #show(preview) {
    this.#latest = preview;
    const { messages, rejections, row_count: total, rows, rescued, filtered } = preview;
    const rejected = rejections
      .slice(0, MOST_REJECTIONS)
      .map(({ message, reason }) =>
        notice("warn", `Message ${message} would be a dead letter`, prose(reason)),
      );
    fill(
      this.#problem,
      !messages.length &&
        notice("info", "No message is waiting", "Publish one, or paste a sample."),
      rejected,
      preview.unknown_names && notice("warn", null, prose(capital(preview.unknown_names))),
    );
    const summary = h(
      "div",
      "row",
      h("h3", {}, plural(total, "row")),
      h(
        "span",
        "muted small",
        `of ${this.#origin}`,
        rows.length < total && `; the first ${count(rows.length)} are shown`,
      ),
      filtered > 0 && badge("info", `${plural(filtered, "message")} filtered`),
      rescued > 0 && badge("warn", `${plural(rescued, "value")} rescued`),
      rejections.length > 0 && badge("warn", plural(rejections.length, "dead letter")),
    );
    const table = rows.length > 0 && card(null, rowsTable("Preview rows", withRoutes(preview)));
    patch(
      this.#result,
      this.#structure(),
      messages.length > 0 && h("div", { class: "stack tight", "data-key": "rows" }, summary, table),
    );
  }

  #structure() {
    const tree = this.#latest?.tree;
    if (!tree?.children.length) return null;
    const canPick = !this.#editor.isLocked && flatten(tree).some((node) => node.row_path);
    return h(
      "div",
      "stack tight",
      h(
        "div",
        "row",
        h("h3", {}, "Structure"),
        canPick && h("span", "muted small", "Click a repeating element to get a row for each"),
      ),
      scroller("Structure", "tree", h("ul", {}, this.#branch(tree))),
    );
  }

  /** @param {TreeNode} node @returns {Child} */
  #branch({ name, path, row_path: rowPath, count: times, value, children }) {
    const isChosen = () => this.#form.draft.rows === rowPath;
    const label = rowPath
      ? h(
          "button",
          {
            type: "button",
            "aria-pressed": isChosen(),
            "aria-label": `A row for each ${name} ×${count(times)}`,
            disabled: this.#editor.isLocked,
            onclick: () => this.#form.enter("rows", isChosen() ? undefined : rowPath),
          },
          name,
          h("span", {}, ` ×${count(times)}`),
        )
      : h("span", {}, name);
    return h(
      "li",
      { "data-key": `${path} ${rowPath}` },
      h("div", {}, label, value !== null && h("span", "muted", value)),
      children.length > 0 &&
        h(
          "ul",
          {},
          children.map((child) => this.#branch(child)),
        ),
    );
  }
}
