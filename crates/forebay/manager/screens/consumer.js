// One consumer in detail.

import { api, latestRevision, path, withQuery } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { capital, count, dateTime, plural, size } from "../lib/format.js";
import { go } from "../lib/router.js";
import { ask, openDialog } from "../parts/dialog.js";
import { reloadNotice } from "../parts/reload.js";
import { table } from "../parts/tables.js";
import { button, card, facts, page, prose, section, toast, toastChange } from "../parts/widgets.js";
import { badges, charts, concerns, controls, flow, loadTypes, titleOf } from "./consumer-card.js";
import { laneActions } from "./lane-actions.js";

/** @import { Screen } from "../lib/router.js" */
/** @import { ChangeLog, Consumer, Guarantee, Lane, Overview } from "../lib/types.js" */

/** @param {string} name @param {Lane} lane */
async function showLateRows(name, lane) {
  /** @type {{ late_rows: { reason: string, row: string }[], total: number }} */
  const reply = await api.get(path`consumers/${name}/late-rows`, { target: lane.name });
  const about = `These rows are in no total. Oldest first: ${count(reply.late_rows.length)} of the ${count(reply.total)} that are kept.`;
  const rows = table("Late rows", reply.late_rows, [
    ["Reason", ({ reason }) => prose(reason), "wrap"],
    ["Row", ({ row }) => row, "mono wrap"],
  ]);
  const content = (/** @type {() => void} */ close) => [
    h("p", "muted", about),
    card(null, rows),
    h("footer", "row", button("Close", close)),
  ];
  openDialog(`Late rows of ${lane.name}`, content, "wide");
}

/** @param {Lane} lane */
function progressOfTime({ watermark, open_windows: open, next_window_end: end }) {
  const parts = [
    watermark && `Watermark ${dateTime(watermark)}`,
    open > 0 && plural(open, "open window"),
    end && `the next ends ${dateTime(end)}`,
  ];
  return parts.filter(Boolean).join(" · ");
}

/** @param {Lane} lane */
function filesOf({ table: lake }) {
  if (!lake) return "";
  const upkeep = lake.last_upkeep_at ? ` · last upkeep ${dateTime(lake.last_upkeep_at)}` : "";
  return `${plural(lake.files, "file")} (${size(lake.size_bytes)}) · ${plural(lake.snapshots, "snapshot")}${upkeep}`;
}

/** @param {Consumer} consumer @param {Guarantee[]} guarantees @param {ChangeLog[]} logs @param {() => Promise<unknown>} refresh */
function lanes(consumer, guarantees, logs, refresh) {
  const { name, status } = consumer;
  /** @param {Lane} lane */
  const title = (lane) => {
    const promise = guarantees.find((each) => each.name === lane.name);
    const isLog = logs.some((log) => log.consumer === name && log.target === lane.name);
    return [
      isLog
        ? h("a", { href: path`#/change-logs/${name}/${lane.name}` }, lane.name)
        : h("span", "name", lane.name),
      promise &&
        h(
          "p",
          "hint",
          prose(capital([promise.guarantee, promise.reason].filter(Boolean).join(": "))),
        ),
      h("p", "hint", progressOfTime(lane)),
      h("p", "hint", filesOf(lane)),
      laneActions(consumer, lane, refresh),
    ];
  };
  /** @param {Lane} lane */
  const deadLetters = ({ name: target, dead_letters: total }) =>
    total
      ? h("a", { href: withQuery("#/dead-letters", { consumer: name, target }) }, count(total))
      : "0";
  /** @param {Lane} lane */
  const lateRows = (lane) =>
    button(count(lane.late_rows), () => showLateRows(name, lane), {
      kind: "small",
      name: `Show ${count(lane.late_rows)} late rows`,
    });
  /** @type {(heading: string, key: keyof Lane, cell?: (lane: Lane) => Node) => [string, (lane: Lane) => Node | string, string][]} */
  const ifAny = (heading, key, cell) =>
    status.targets.some((lane) => lane[key])
      ? [[heading, cell ?? ((lane) => count(Number(lane[key]))), "number"]]
      : [];
  return table(
    "Targets",
    status.targets,
    [
      ["Target", title, "wrap"],
      ["State", ({ state }) => capital(state)],
      ["Delivered", ({ delivered }) => count(delivered), "number"],
      ["Pending", ({ pending }) => count(pending), "number"],
      ["Dead letters", deadLetters, "number"],
      ...ifAny("Waiting for Spark", "held"),
      ...ifAny("Dead letters sent on", "forwarded"),
      ...ifAny("Discarded", "discarded"),
      ...ifAny("Lost", "lost"),
      ...ifAny("Rows", "rows"),
      ...ifAny("Filtered", "filtered"),
      ...ifAny("Stale changes", "stale"),
      ...ifAny("With no row", "no_rows"),
      ...ifAny("Rescued values", "rescued"),
      ...ifAny("Late rows", "late_rows", lateRows),
    ],
    (lane) => lane.name,
  );
}

/** @param {Consumer} consumer */
function spool({ status, spool_max_bytes: limit }) {
  const actions = [status.spool, ...status.targets].flatMap((each) => each.actions);
  return section(
    "Spool",
    "Messages are encrypted to disk here before the source is acknowledged.",
    facts(
      ["Size", size(status.spool.size_bytes) + (limit ? ` of ${size(limit)}` : "")],
      ["Received", count(status.received)],
      status.source.lag !== null && ["Waiting at the broker", count(status.source.lag)],
      ["Duplicates dropped", count(status.duplicates)],
      ["Waiting for", status.spool.held_by],
      ...actions.map(
        ({ at, what }) => /** @type {[string, string]} */ ([dateTime(at), capital(what)]),
      ),
    ),
  );
}

/** @param {string} name */
async function remove(name) {
  const text =
    "It leaves the config. What it has delivered stays where it is. It must be stopped, with nothing pending.";
  if (!(await ask(`Delete ${name}?`, text, "Delete"))) return;
  toastChange(
    `Deleted ${name}.`,
    await api.delete(path`config/consumers/${name}`, { revision: await latestRevision() }),
  );
  await go("#/");
}

/** @param {string} name */
async function drain(name) {
  const text =
    "It takes no more from its source until it is started again, and delivers what it holds at once. Its dead letters stay on this disk.";
  if (await ask(`Drain ${titleOf(name)}?`, text, "Drain", "primary"))
    toast((await api.post(path`consumers/${name}/drain`)).message);
}

/** @type {Screen} */
export async function consumer(visit, name) {
  const [actions, body] = [h("div", "row"), h("div", "stack")];
  const load = () => api.get("overview", { consumer: name });
  const [first, types, { outdated }, { consumers: configured }, { changelogs }] = await Promise.all(
    [
      load(),
      loadTypes(),
      api.get("config"),
      api.get("config/consumers").catch(() => ({ consumers: [] })),
      api.get("changelogs").catch(() => ({ changelogs: [] })),
    ],
  );
  const isConfigured = configured.some(
    (/** @type {{ name: string }} */ each) => each.name === name,
  );
  const { guarantees = [] } = isConfigured ? await api.get(path`config/consumers/${name}`) : {};
  /** @param {Overview} overview */
  const draw = ({ consumers: [shown], now, interval_seconds: interval }) => {
    if (!shown) throw new Error(`There is no consumer named ${name}.`);
    patch(
      actions,
      controls(shown, refresh),
      button("Drain", () => drain(name).then(refresh), {
        idle: shown.is_draining || shown.status.state === "halted",
      }),
      isConfigured && button("Delete", () => remove(name), { icon: "trash", kind: "danger" }),
    );
    patch(
      body,
      h(
        "div",
        "card consumer",
        h("div", "row", badges(shown)),
        flow(shown, types),
        concerns(shown, now),
      ),
      h(
        "div",
        "fields",
        charts(shown, interval).map((each) => h("div", "card card-body", each)),
      ),
      card(
        { title: "Targets", about: "Counted in messages, since each target was added." },
        lanes(shown, guarantees, changelogs, refresh),
      ),
      spool(shown),
    );
  };
  const refresh = async () => draw(await load());
  draw(first);
  visit.poll(refresh);
  return page(
    { title: titleOf(name), back: ["Overview", "#/"], actions },
    outdated.includes(name) && reloadNotice("Its settings in the files have changed"),
    body,
  );
}
