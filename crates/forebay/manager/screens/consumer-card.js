// A consumer at a glance: its state, its flow from source to targets, and what is wrong.

import { api, path, withQuery } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { capital, count, duration, plural, roughly, size } from "../lib/format.js";
import { iconOf, split } from "../parts/address.js";
import { chart } from "../parts/chart.js";
import { icon } from "../parts/icons.js";
import { badge, button, linkButton, notice, prose, toast } from "../parts/widgets.js";

/** @import { Child } from "../lib/dom.js" */
/** @import { Connection, Consumer, Lane, Notice, Status, Trouble } from "../lib/types.js" */
/** @import { IconName } from "../parts/icons.js" */
/** @import { Tone } from "../parts/widgets.js" */
/** @typedef {Map<string, string>} Types connections' types by name */

export const TRIGGER = "_trigger";
/** Stands among a connection's users for the projects and their job files. */
const JOBS = "_jobs";
const MOST_LINKS = 4;
const SMALL_CHART_POINTS = 30;

/** @returns {Promise<Types>} */
export async function loadTypes() {
  // They only choose icons, and a config that does not parse must not hide what is running.
  /** @type {{ connections: Connection[] }} */
  const { connections } = await api.get("connections").catch(() => ({ connections: [] }));
  return new Map(connections.map(({ name, type }) => [name, type]));
}

/** @param {string} name */
export function titleOf(name) {
  if (name === JOBS) return "Jobs";
  return name === TRIGGER ? "Job trigger" : name;
}

/** @param {string} name */
export function editorOf(name) {
  return name === TRIGGER ? "#/jobs/trigger" : path`#/consumers/${name}/edit`;
}

/** @param {string[]} names @returns {Child} */
export function consumerLinks(names) {
  if (!names.length) return h("span", "muted", "Nothing yet");
  const links = names
    .slice(0, MOST_LINKS)
    .map((name, index) => [
      index > 0 && ", ",
      h("a", { href: name === JOBS ? "#/jobs" : path`#/consumers/${name}` }, titleOf(name)),
    ]);
  return [links, names.length > MOST_LINKS && ` and ${names.length - MOST_LINKS} more`];
}

/** Each fault that has not passed, with its place. @param {Status} status */
function troubles(status) {
  /** @type {[string, { error: Trouble | null }][]} */
  const places = [
    ["The consumer", status],
    ["The source", status.source],
  ];
  for (const lane of status.targets) places.push([`The target ${lane.name}`, lane]);
  return places.flatMap(([place, { error }]) => (error ? [{ place, ...error }] : []));
}

/** The targets that have left the config, and for which messages wait. @param {Status} status */
function stranded({ targets }) {
  return targets.filter(({ state, pending }) => state === "removed" && pending > 0);
}

/** The worst that holds. @param {Consumer} consumer @returns {[Tone, string]} */
export function healthOf({ status, is_draining: isDraining }) {
  if (status.state === "halted") return ["bad", "Halted"];
  if (status.state === "stopped") return ["plain", "Stopped"];
  const all = troubles(status);
  const isBlocked = status.source.state === "paused" || stranded(status).length > 0;
  if (isBlocked || all.some((each) => each.needs_action)) return ["bad", "Stuck"];
  if (all.length) return ["warn", "Retrying"];
  if (isDraining) return ["info", "Draining"];
  return status.source.state === "connecting" ? ["info", "Connecting"] : ["good", "Running"];
}

/** @param {Consumer} consumer */
export function needsAttention(consumer) {
  return ["bad", "warn"].includes(healthOf(consumer)[0]);
}

/** Start and Stop each keep their place, so a second click undoes nothing. @param {Consumer} consumer @param {() => Promise<unknown>} refresh */
export function controls({ name, status, is_draining: isDraining }, refresh, kind = "") {
  const isRunning = status.state === "running";
  /** @param {string} verb @param {IconName} picture @param {boolean} idle */
  const control = (verb, picture, idle) => {
    const act = async () => {
      toast((await api.post(path`consumers/${name}/${verb.toLowerCase()}`)).message);
      await refresh();
    };
    return button(verb, act, { icon: picture, kind, idle, name: `${verb} ${titleOf(name)}` });
  };
  return [
    linkButton("Edit", editorOf(name), { icon: "edit", kind, name: `Edit ${titleOf(name)}` }),
    control("Start", "play", isRunning && !isDraining),
    control("Stop", "stop", !isRunning),
  ];
}

/** @param {IconName} picture @param {Tone | null} trouble @param {string} title @param {...Child} details */
function stage(picture, trouble, title, ...details) {
  return h(
    "div",
    trouble ? `stage troubled tone-${trouble}` : "stage",
    icon(picture),
    h("div", {}, h("strong", { title }, title), h("span", {}, details)),
  );
}

/** @param {{ error: { needs_action: boolean } | null }} end @returns {Tone | null} */
function troubleOf({ error }) {
  return error && (error.needs_action ? "bad" : "warn");
}

/** @param {Consumer} consumer */
function backlogOf({
  status,
  backlog,
  dead_letters: deadLetters,
  oldest_undelivered_seconds: oldest,
}) {
  if (status.state === "halted") return "Cannot be read";
  if (oldest !== null) return `Oldest ${duration(oldest * 1000)}`;
  if (backlog > 0) return `${count(backlog)} undelivered`;
  const isShort = (/** @type {Lane} */ lane) =>
    lane.discarded + lane.lost + lane.forwarded + lane.no_rows + lane.open_windows > 0;
  return deadLetters > 0 || status.targets.some(isShort) ? "Nothing pending" : "All delivered";
}

/** @param {Consumer} consumer @param {Types} types */
export function flow(consumer, types) {
  const { from, status } = consumer;
  const picture = (/** @type {string} */ address) =>
    iconOf(types.get(split(address)[0]) ?? split(address)[0]);
  const target = (/** @type {Lane} */ lane) =>
    stage(
      picture(lane.address),
      troubleOf(lane),
      lane.name,
      ["paused", "removed"].includes(lane.state) && `${capital(lane.state)} · `,
      `${count(lane.delivered)} delivered`,
      lane.pending > 0 && ` · ${count(lane.pending)} pending`,
      lane.no_rows > 0 && ` · ${count(lane.no_rows)} with no row`,
    );
  const { state, lag } = status.source;
  const source = [
    `${capital(state)} · ${count(status.received)} received`,
    !!lag && ` · ${count(lag)} at the broker`,
  ];
  return h(
    "div",
    "flow",
    stage(picture(from ?? ""), troubleOf(status.source), from ?? "Source", source),
    icon("arrow"),
    stage(
      "lock",
      troubleOf(status),
      `Spool · ${size(status.spool.size_bytes)}`,
      backlogOf(consumer),
    ),
    icon("arrow"),
    h("div", "stack tight", status.targets.map(target)),
  );
}

/** Messages come in batches, which would make a steady rate look like a comb. @param {number[]} rates */
function smoothed(rates) {
  return rates.map((_, index) => {
    const recent = rates.slice(Math.max(0, index - 2), index + 1);
    return recent.reduce((sum, rate) => sum + rate) / recent.length;
  });
}

/** @param {Consumer} consumer */
export function rateOf({ rate, history }) {
  return smoothed(history.rate).at(-1) ?? rate;
}

/** @param {Consumer} consumer @param {number} [intervalSeconds] given for large charts */
export function charts(consumer, intervalSeconds) {
  const { backlog, history } = consumer;
  const shown = (/** @type {number[]} */ values) =>
    intervalSeconds ? values : values.slice(-SMALL_CHART_POINTS);
  return [
    chart({
      kind: "rate",
      label: "Rate",
      figure: `${roughly(rateOf(consumer))}/s`,
      values: shown(smoothed(history.rate)),
      intervalSeconds,
    }),
    chart({
      kind: "backlog",
      label: "Backlog",
      figure: roughly(backlog),
      values: shown(history.backlog),
      intervalSeconds,
    }),
  ];
}

/** @param {Pick<Notice, "message">} each @param {string} [target] */
export function noticeOf({ message }, target) {
  return notice("info", target, prose(capital(message)));
}

/** One that several targets have is shown once. @param {Status} status */
function targetNotices({ targets }) {
  const all = targets.flatMap(({ name, notices }) => notices.map((each) => ({ ...each, name })));
  // Dead letters have a badge.
  const byText = Map.groupBy(
    all.filter(({ kind }) => kind !== "dead_letters"),
    ({ message }) => message,
  );
  return [...byText].map(([message, same]) =>
    noticeOf({ message }, same.map(({ name }) => name).join(", ")),
  );
}

/** Every fault and every notice. @param {Consumer} consumer @param {string} now the server's time */
export function concerns({ status, last_error: last }, now) {
  const age = (/** @type {string} */ time) =>
    duration(Math.max(1000, Date.parse(now) - Date.parse(time)));
  const faults = troubles(status).map(({ place, message, needs_action: needsAction, since }) =>
    needsAction
      ? notice(
          "bad",
          `${place} has needed your attention for ${age(since)}`,
          prose(capital(message)),
        )
      : notice(
          "warn",
          `${place} has been failing for ${age(since)}, and is being tried again`,
          prose(capital(message)),
        ),
  );
  const left = stranded(status).map(({ name, pending }) =>
    notice(
      "bad",
      `${plural(pending, "message")} cannot reach ${name}`,
      "That target has left the config. Put it back, or skip them.",
    ),
  );
  return h(
    "div",
    "stack tight",
    faults,
    left,
    status.notices.map((each) => noticeOf(each)),
    targetNotices(status),
    // It may not have been tried since, so nothing says that it is over.
    last &&
      !faults.length &&
      h("p", "hint", `Last error, which began ${age(last.at)} ago: `, prose(capital(last.message))),
  );
}

/** @param {Consumer} consumer */
export function badges(consumer) {
  const { name, mode, dead_letters: deadLetters, is_trigger: isTrigger } = consumer;
  const href = withQuery("#/dead-letters", { consumer: name });
  return [
    badge(...healthOf(consumer), true),
    h("span", "muted small", !isTrigger && mode && `${capital(mode)} mode`),
    deadLetters > 0 &&
      h("a", { class: "badge tone-warn", href }, plural(deadLetters, "dead letter")),
  ];
}

/** @param {Consumer} consumer @param {{ types: Types, now: string, refresh: () => Promise<unknown> }} context */
export function consumerCard(consumer, { types, now, refresh }) {
  const { name } = consumer;
  const title = h(
    "h2",
    {},
    h("a", { class: "name", href: path`#/consumers/${name}` }, titleOf(name)),
  );
  return h(
    "article",
    { class: "card consumer", "data-key": name, "aria-label": titleOf(name) },
    h(
      "div",
      "row",
      title,
      badges(consumer),
      h("div", { class: "row push", "data-key": "controls" }, controls(consumer, refresh, "small")),
    ),
    h("div", "consumer-body", flow(consumer, types), charts(consumer)),
    concerns(consumer, now),
  );
}
