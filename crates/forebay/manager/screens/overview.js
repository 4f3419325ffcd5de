import { api } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { count, duration, plural, roughly } from "../lib/format.js";
import { checkbox } from "../parts/fields.js";
import { reloadNotice } from "../parts/reload.js";
import { card, empty, linkButton, notice, page, readOnlyNotice } from "../parts/widgets.js";
import {
  consumerCard,
  consumerLinks,
  loadTypes,
  needsAttention,
  noticeOf,
  rateOf,
} from "./consumer-card.js";
import { jobsTrouble } from "./jobs/common.js";

/** @import { Child } from "../lib/dom.js" */
/** @import { Screen } from "../lib/router.js" */
/** @import { Config, Consumer, Overview } from "../lib/types.js" */

const FILTER_FROM = 6;
/** Comparing the files with what runs costs more than a status. */
const CONFIG_POLL_MS = 10_000;

/** @param {string} label @param {string} figure @param {Child} detail */
function stat(label, figure, detail, kind = "") {
  return h(
    "div",
    kind,
    h("dt", {}, label),
    h("dd", {}, h("strong", {}, figure), h("span", {}, detail)),
  );
}

/** @param {Consumer[]} consumers */
function totals(consumers) {
  const sum = (/** @type {"backlog" | "dead_letters"} */ key) =>
    consumers.reduce((total, each) => total + each[key], 0);
  const running = consumers.filter(
    (each) => each.status.state === "running" && !needsAttention(each),
  ).length;
  const waited = (/** @type {Consumer} */ each) => each.oldest_undelivered_seconds ?? -1;
  const [slowest] = consumers
    .filter((each) => waited(each) >= 0)
    .sort((a, b) => waited(b) - waited(a));
  const deadLetters = sum("dead_letters");
  return h(
    "dl",
    "card stats",
    stat("Running", count(running), `of ${plural(consumers.length, "consumer")}`),
    stat(
      "Rate",
      roughly(consumers.reduce((total, each) => total + rateOf(each), 0)),
      "messages a second",
    ),
    stat("Backlog", count(sum("backlog")), "not yet delivered"),
    slowest
      ? stat("Oldest undelivered", duration(waited(slowest) * 1000), [
          "in ",
          consumerLinks([slowest.name]),
        ])
      : stat(
          "Oldest undelivered",
          "None",
          sum("backlog") ? "with a known age" : "nothing is waiting",
        ),
    deadLetters
      ? stat(
          "Dead letters",
          count(deadLetters),
          h("a", { href: "#/dead-letters" }, "Review them"),
          "tone-warn",
        )
      : stat("Dead letters", "0", "nothing was turned away"),
  );
}

/** @param {Overview} overview */
function alerts({ consumers, jobs, notices }) {
  const names = consumers.filter(needsAttention).map(({ name }) => name);
  const title = `${plural(names.length, "consumer")} ${names.length === 1 ? "needs" : "need"} attention`;
  return [
    names.length > 0 && notice("bad", [`${title}: `, consumerLinks(names)]),
    jobsTrouble(jobs),
    notices.map((each) => noticeOf(each)),
  ];
}

/** @param {boolean} hasConnection */
function firstSteps(hasConnection) {
  /** @param {string} title @param {string} text */
  const step = (title, text, isDone = false) =>
    h(
      "li",
      isDone ? "done" : "",
      h("h3", {}, title, isDone && h("span", "unseen", " (done)")),
      h("p", "muted", text),
    );
  const action = hasConnection
    ? linkButton("Create a consumer", "#/new/consumer", { icon: "plus", kind: "primary" })
    : linkButton("Add a connection", "#/new/connection", { icon: "plug", kind: "primary" });
  const text =
    "A consumer listens to a queue, keeps each message safe on disk, and delivers it as it came or as rows.";
  return card(
    null,
    empty("pulse", "From a connection string to rows in a table", text, action),
    h(
      "ol",
      "steps",
      step("Connect", "Paste your broker's connection string, and test it.", hasConnection),
      step("Preview", "Peek at a message, and see the rows that it gives."),
      step("Deliver", "Choose a table, a change log or another broker, and start."),
    ),
  );
}

/** @param {Config} config */
function configNotice(config) {
  const title = `${config.path} has an error, so the last good settings stay in force`;
  if (config.error) return notice("bad", title, h("pre", "text-block", config.error));
  const changed = ["The files have changed for ", consumerLinks(config.outdated)];
  return [config.outdated.length > 0 && reloadNotice(changed), readOnlyNotice(config)];
}

/** @type {Screen} */
export async function overview(visit) {
  const [files, summary, list] = [h("div", "stack"), h("div", "stack"), h("div", "stack")];
  const search = h("input", {
    class: "input filter",
    type: "search",
    placeholder: "Filter by name or address",
    "aria-label": "Filter consumers",
  });
  let onlyTroubled = false;
  const troubled = checkbox("Only those that need attention", false, (isOn) => {
    onlyTroubled = isOn;
    draw();
  });
  const filters = h("div", "row", search, troubled);
  /** @type {[Overview, Config, Map<string, string>]} */
  let [latest, config, types] = await Promise.all([
    api.get("overview"),
    api.get("config"),
    loadTypes(),
  ]);
  // Those in trouble on arrival come first. The order then stays, so that nothing moves under the pointer.
  const first = new Set(latest.consumers.filter(needsAttention).map(({ name }) => name));
  const matches = (/** @type {Consumer} */ each) =>
    (!onlyTroubled || needsAttention(each)) &&
    [each.name, each.from, ...each.status.targets.map(({ address }) => address)].some((text) =>
      text?.toLowerCase().includes(search.value.trim().toLowerCase()),
    );
  const draw = () => {
    const { consumers, now } = latest;
    const shown = consumers
      .filter(matches)
      .sort((a, b) => Number(first.has(b.name)) - Number(first.has(a.name)));
    filters.hidden = consumers.length < FILTER_FROM;
    patch(
      summary,
      consumers.length ? [totals(consumers), alerts(latest)] : firstSteps(types.size > 0),
    );
    patch(
      list,
      shown.map((each) => consumerCard(each, { types, now, refresh })),
      consumers.length > 0 && !shown.length && h("p", "muted", "No consumer matches."),
    );
  };
  const refresh = async () => {
    latest = await api.get("overview");
    draw();
  };
  search.addEventListener("input", draw);
  draw();
  patch(files, configNotice(config));
  visit.poll(refresh);
  visit.poll(async () => patch(files, configNotice(await api.get("config"))), CONFIG_POLL_MS);
  const actions = !config.read_only && [
    linkButton("Mirror a database", "#/new/mirror", { icon: "database" }),
    linkButton("New passthrough", "#/new/passthrough", { icon: "arrow" }),
    linkButton("New consumer", "#/new/consumer", {
      icon: "plus",
      kind: latest.consumers.length ? "primary" : "",
    }),
  ];
  return page(
    { title: "Overview", about: "Every consumer, from its source to its targets.", actions },
    files,
    summary,
    filters,
    list,
  );
}
