// What an operator can do to one target. Each dialog acts on what it has shown, and on nothing newer.

import { api, path } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { capital, plural } from "../lib/format.js";
import { COLUMN_TYPES } from "../parts/columns.js";
import { ask, openDialog } from "../parts/dialog.js";
import { beside, cards, moment, text } from "../parts/fields.js";
import { Form } from "../parts/form.js";
import { button, notice, prose, toast } from "../parts/widgets.js";

/** @import { Consumer, Lane, Overview } from "../lib/types.js" */
/** @typedef {(verb: string, body?: object) => Promise<any>} Post */

/** @param {Lane} lane */
function hasLostRows({ error }) {
  return error?.message.includes("forebay lane resume") ?? false;
}

/** @param {Lane} lane @param {Post} post */
async function skip({ name, pending, accepted, open_windows: windows }, post) {
  const what = [plural(pending, "pending message"), windows > 0 && plural(windows, "open window")];
  const effect = `${name} will go without them, and they count as discarded.`;
  if (await ask(`Skip ${what.filter(Boolean).join(" and ")}?`, effect, "Skip"))
    toast((await post("skip", { accepted })).message);
}

/** @param {Lane} lane @param {Post} post */
async function resume({ name, error }, post) {
  const cause = h("p", {}, prose(capital(error?.message ?? "")));
  if (await ask(`Go on without what ${name} has lost?`, cause, "Go on without them"))
    toast((await post("resume")).message);
}

/** @param {Lane} lane @param {Post} post */
function rewind(lane, post) {
  /** @type {Record<string, [string, string]>} */
  const choices = {
    ...(hasLostRows(lane) && { lost: ["What it has lost", "Each message arrives once"] }),
    time: ["Since a time", "By when Forebay received them"],
    start: ["Everything", "All that the spool still keeps"],
  };
  const form = new Form({ from: Object.keys(choices)[0] });
  const letters =
    " Its dead letters are tried again and also stay listed, so drop them afterwards.";
  const twice = `A target with no key then has twice whatever it had already.${lane.dead_letters ? letters : ""}`;
  const details = (/** @type {string} */ from) => [
    from === "time" && moment(form, "to", "Since", { required: true }),
    from !== "lost" && notice("warn", null, twice),
  ];
  return openDialog(
    `Send ${lane.name} messages again`,
    (close) => {
      const send = async () => {
        form.requireFilled();
        const to = { time: form.draft.to, start: "start" }[String(form.draft.from)];
        toast((await post("rewind", { to })).message);
        close();
      };
      return form.render(
        cards("from", "Which messages", choices, form.draft.from, (from) => form.set("from", from)),
        form.following(() => form.draft.from, details),
        form.outcome,
        h(
          "footer",
          "row",
          button("Cancel", close),
          form.button("Rewind", send, { kind: "primary" }),
        ),
      );
    },
    "wide",
  );
}

/** @param {Lane} lane @param {Post} post */
function widen(lane, post) {
  const form = new Form({});
  const plan = h("div", { class: "stack tight", role: "status" });
  /** @type {string[]} */
  let shown = [];
  return openDialog(
    `Widen a column of ${lane.name}`,
    (close) => {
      const carryOut = async () => {
        await post("widen", { ...form.draft, confirm: shown });
        toast(`Widened ${plural(shown.length, "column")}.`);
        close();
      };
      const confirm = form.button("Widen", carryOut, { kind: "primary", idle: true });
      const show = (/** @type {string[]} */ changes) => {
        shown = changes;
        confirm.ariaDisabled = changes.length ? null : "true";
        fill(
          plan,
          changes.map((change) => notice("info", null, prose(change))),
        );
      };
      const look = async () => {
        const asked = JSON.stringify(form.draft);
        const { changes, replayed } = await post("widen", form.draft);
        if (asked !== JSON.stringify(form.draft)) return;
        show(changes);
        if (!changes.length) fill(plan, notice("good", "No column needs widening"));
        if (replayed > 0)
          plan.append(h("p", "muted", `${plural(replayed, "dead letter")} will be replayed.`));
      };
      form.onChange(() => show([]));
      return form.render(
        h(
          "p",
          "muted",
          "Leave both empty for what the schema and the dead letters need; a declared column is first changed in its schema. The table may be rewritten, and takes no rows meanwhile.",
        ),
        beside(
          text(form, "column", "Column", { mono: true }),
          text(form, "type", "New type", { mono: true, suggestions: () => COLUMN_TYPES }),
        ),
        plan,
        form.outcome,
        h("footer", "row", button("Cancel", close), form.button("Show the changes", look), confirm),
      );
    },
    "wide",
  );
}

/** @param {Consumer} consumer @param {Lane} lane @param {() => Promise<unknown>} refresh */
export function laneActions({ name, is_trigger: isTrigger }, lane, refresh) {
  /** @type {Post} */
  const post = (verb, body) =>
    api.post(path`consumers/${name}/${verb}`, { target: lane.name, ...body });
  /** @param {string} verb @param {typeof skip} open @param {boolean} idle */
  const action = (verb, open, idle) => {
    // The button outlives this status.
    const act = async () => {
      /** @type {Overview} */
      const { consumers } = await api.get("overview", { consumer: name });
      const now = consumers[0]?.status.targets.find((each) => each.name === lane.name);
      if (now) await open(now, post);
      await refresh();
    };
    return button(`${verb}…`, act, { kind: "small", idle, name: `${verb} ${lane.name}` });
  };
  const isRemoved = lane.state === "removed";
  return h(
    "div",
    "row lane-actions",
    action("Skip", skip, lane.pending + lane.open_windows === 0),
    action("Rewind", rewind, isRemoved),
    !isTrigger &&
      action("Widen", widen, isRemoved || lane.rows + lane.dead_letters + lane.pending === 0),
    hasLostRows(lane) && action("Resume", resume, false),
  );
}
