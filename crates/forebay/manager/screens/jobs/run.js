// One run: its outcome, and its tasks on a timeline.

import { api, path } from "../../lib/api.js";
import { h, patch, svg } from "../../lib/dom.js";
import { count, dateTime, duration, plural } from "../../lib/format.js";
import { ask } from "../../parts/dialog.js";
import { more } from "../../parts/fields.js";
import { button, card, facts, linkButton, page, textBlock, toast } from "../../parts/widgets.js";
import { findJob, jobLink, stateBadge, took } from "./common.js";
import { graph } from "./graph.js";

/** @import { Screen } from "../../lib/router.js" */
/** @import { Job, Run, Task } from "../../lib/types.js" */

const POLL_MS = 700;

/** @param {Run} run */
function isOpen({ state }) {
  return state === "QUEUED" || state === "RUNNING";
}

/** @param {Task} task @param {Run} run @param {(time: string) => number} percent */
function taskRow(task, run, percent) {
  const [from, to] = [percent(task.started_at), percent(task.ended_at)];
  const width = Math.max(to - from, 0.8);
  const bar = svg("rect", {
    x: `${Math.min(from, 100 - width)}%`,
    width: `${width}%`,
    height: "100%",
    rx: 3,
  });
  const notes = [
    task.job !== run.job && `in ${task.job}`,
    task.row_count > 0 && plural(task.row_count, "row"),
  ];
  return h(
    "li",
    "task",
    h(
      "div",
      {},
      h("span", "name", task.component),
      h("p", "hint", notes.filter(Boolean).join(", ")),
    ),
    stateBadge(task.state),
    svg(
      "svg",
      { class: `tone-${task.state === "SUCCESS" ? "good" : "bad"}`, "aria-hidden": true },
      bar,
    ),
    h("span", "muted small", took(task)),
    task.message && textBlock(`Output of ${task.component}`, task.message),
  );
}

/** @param {Run} run */
function timeline(run) {
  const tasks = run.tasks ?? [];
  if (!tasks.length)
    return (
      isOpen(run) &&
      card({ title: "Timeline" }, h("p", "loading", "The tasks appear when the run ends."))
    );
  const start = Math.min(...tasks.map((task) => Date.parse(task.started_at)));
  const spanMs = Math.max(...tasks.map((task) => Date.parse(task.ended_at))) - start;
  const percent = (/** @type {string} */ time) =>
    ((Date.parse(time) - start) / Math.max(spanMs, 1)) * 100;
  const isRoutine = (/** @type {Task} */ task) =>
    task.type === "validate" && task.state === "SUCCESS";
  const list = (/** @type {Task[]} */ some) =>
    h(
      "ol",
      {},
      some.map((task) => taskRow(task, run, percent)),
    );
  const routine = tasks.filter(isRoutine);
  return card(
    { title: "Timeline", about: `${plural(tasks.length, "task")} in ${duration(spanMs)}.` },
    list(tasks.filter((task) => !isRoutine(task))),
    routine.length > 0 &&
      h(
        "div",
        "validations",
        more(`${plural(routine.length, "validation")} passed first`, false, list(routine)),
      ),
  );
}

/** @param {Run} run */
function summary(run) {
  const variables = Object.entries(run.variables).map(([name, value]) =>
    h("p", "mono", `${name} = ${value}`),
  );
  return h(
    "div",
    "card card-body stack",
    h(
      "div",
      "fields",
      facts(
        ["State", h("span", { role: "status" }, stateBadge(run.state))],
        ["Took", took(run)],
        ["Rows", count(run.row_count)],
        ["Environment", run.environment],
      ),
      facts(
        ["Requested", dateTime(run.enqueued_at)],
        ["Started", run.manual ? "By hand" : "By a message"],
        ["Message id", run.request_message_id],
        variables.length > 0 && ["Variables", variables],
      ),
    ),
    run.message && textBlock("The run's message", run.message),
  );
}

/** @param {Job} job @param {Run} run */
function route(job, run) {
  const executed = (run.tasks ?? []).filter(
    (task) => task.type === "execute" && task.job === run.job,
  );
  const states = new Map(executed.map(({ component, state }) => [component, state]));
  return card(
    { title: "Flow", about: "Drawn from the job file as it is now." },
    graph(job, isOpen(run) ? undefined : states),
  );
}

/** @type {Screen} */
export async function run(visit, id) {
  /** @type {Run} */
  const first = await api.get(path`runs/${id}`);
  const found = await findJob(first).catch(() => undefined);
  const [actions, body] = [h("div", "row"), h("div", "stack")];
  const cancel = async () => {
    if (
      !(await ask("Cancel this run?", "It is ended now, and recorded as failed.", "Cancel the run"))
    )
      return;
    toast((await api.post(path`runs/${id}/cancel`)).message);
  };
  const draw = (/** @type {Run} */ latest) => {
    patch(
      actions,
      found && linkButton("Open the job", jobLink(first), { icon: "flow" }),
      isOpen(latest) && button("Cancel the run", cancel, { icon: "stop", kind: "danger" }),
    );
    patch(body, summary(latest), found && route(found.job, latest), timeline(latest));
    return isOpen(latest);
  };
  if (draw(first)) visit.poll(async () => draw(await api.get(path`runs/${id}`)), POLL_MS);
  return page(
    {
      title: first.job || "Unreadable request",
      about: `Run ${id}`,
      back: ["History", "#/jobs/history"],
      actions,
    },
    body,
  );
}
