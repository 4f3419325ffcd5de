// A consumer at a glance: its state, its flow from source to targets, and what is wrong.

import { api, path, withQuery } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { capital, count, duration, plural, roughly, size } from "../lib/format.js";
import { iconOf, split } from "../parts/address.js";
import { chart } from "../parts/chart.js";
import { icon } from "../parts/icons.js";
import { badge, button, linkButton, notice, prose, toast } from "../parts/widgets.js";

/** @import { Child } from "../lib/dom.js" */
/** @import { Connection, Consumer, Lane } from "../lib/types.js" */
/** @import { IconName } from "../parts/icons.js" */
/** @import { Tone } from "../parts/widgets.js" */
/** @typedef {Map<string, string>} Types connections' types by name */

const TRIGGER = "_trigger";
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

/** @param {Consumer} consumer @returns {[Tone, string]} */
export function healthOf({ status, last_error: error }) {
  if (status.state === "halted") return ["bad", "Halted"];
  if (status.state === "stopped") return ["plain", "Stopped"];
  if (error?.is_current) return error.needs_action ? ["bad", "Stuck"] : ["warn", "Retrying"];
  if (status.source.state === "paused") return ["bad", "Stuck"];
  return status.source.state === "connecting" ? ["info", "Connecting"] : ["good", "Running"];
}

/** @param {Consumer} consumer */
export function needsAttention(consumer) {
  return ["bad", "warn"].includes(healthOf(consumer)[0]);
}

/** @param {Consumer} consumer @param {() => Promise<unknown>} refresh */
export function controls({ name, status }, refresh, kind = "") {
  const isRunning = status.state === "running";
  const verb = isRunning ? "Stop" : "Start";
  // The button is kept across updates, with this listener, so it reads its verb from itself.
  const act = async (/** @type {HTMLElement} */ trigger) => {
    toast((await api.post(path`consumers/${name}/${trigger.textContent.toLowerCase()}`)).message);
    await refresh();
  };
  return [
    linkButton("Edit", editorOf(name), { icon: "edit", kind, name: `Edit ${titleOf(name)}` }),
    button(verb, act, {
      icon: isRunning ? "stop" : "play",
      kind,
      name: `${verb} ${titleOf(name)}`,
    }),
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

/** @param {Consumer} consumer @param {Types} types */
export function flow({ from, status, oldest_undelivered_seconds: oldest }, types) {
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
    );
  const source = `${capital(status.source.state)} · ${count(status.received)} received`;
  const waiting = oldest === null ? "All delivered" : `Oldest ${duration(oldest * 1000)}`;
  return h(
    "div",
    "flow",
    stage(picture(from ?? ""), troubleOf(status.source), from ?? "Source", source),
    icon("arrow"),
    stage("lock", troubleOf(status), `Spool · ${size(status.spool.size_bytes)}`, waiting),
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

/** @param {Consumer} consumer @param {string} now the server's time */
export function lastError({ last_error: error }, now) {
  if (!error) return null;
  const age = duration(Math.max(1000, Date.parse(now) - Date.parse(error.at)));
  const place =
    { consumer: "The consumer", source: "The source" }[error.place] ?? `The target ${error.place}`;
  const text = prose(capital(error.message));
  if (!error.is_current) return h("p", "hint", `Last error, ${age} ago and over now: `, text);
  return error.needs_action
    ? notice("bad", `${place} has needed your attention for ${age}`, text)
    : notice("warn", `${place} has been failing for ${age}, and is being tried again`, text);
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
    lastError(consumer, now),
  );
}
