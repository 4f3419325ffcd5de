// One run: its outcome, and its tasks on a timeline.

import { api, path } from "../../lib/api.js";
import { h, patch, svg } from "../../lib/dom.js";
import { capital, count, dateTime, duration, plainOutput, plural } from "../../lib/format.js";
import { ask } from "../../parts/dialog.js";
import { more } from "../../parts/fields.js";
import {
  button,
  card,
  facts,
  linkButton,
  notice,
  page,
  prose,
  textBlock,
  toast,
} from "../../parts/widgets.js";
import { findJob, jobLink, starterOf, stateBadge, TONES, took } from "./common.js";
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
    task.value !== null && `for ${task.value}`,
    task.attempt !== null && `attempt ${task.attempt}`,
    task.counts_rows && plural(task.row_count, "row"),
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
    svg("svg", { class: `tone-${TONES[task.state]}`, "aria-hidden": true }, bar),
    h("span", "muted small", took(task)),
    task.message && textBlock(`Output of ${task.component}`, plainOutput(task.message)),
  );
}

/** @param {Run} run */
function timeline(run) {
  const tasks = run.tasks ?? [];
  if (!tasks.length) return null;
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
        ["Started", starterOf(run)],
        ["Message id", run.request_message_id],
        variables.length > 0 && ["Variables", variables],
      ),
    ),
    run.waits_because &&
      notice("info", "It has not started yet", prose(capital(run.waits_because))),
    run.message && textBlock("The run's message", plainOutput(run.message)),
  );
}

/** @param {Job} job @param {Run} run */
function route(job, run) {
  const executed = (run.tasks ?? []).filter(
    (task) => task.type === "execute" && task.job === run.job,
  );
  const states = new Map(executed.map(({ component, state }) => [component, state]));
  return card(
    { title: "Flow", about: "Drawn from the job as it would run now." },
    graph(job, run.state === "QUEUED" ? undefined : states),
  );
}

/** @type {Screen} */
export async function run(visit, id) {
  /** @type {Run} */
  const first = await api.get(path`runs/${id}`);
  const found = await api.get("jobs").then(
    (jobs) => findJob(jobs, first),
    () => undefined,
  );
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
      isOpen(latest) && button("Cancel the run", cancel, { icon: "stop", kind: "danger" }),
      found && linkButton("Open the job", jobLink(first), { icon: "flow" }),
    );
    const atEnd = [...body.querySelectorAll("pre")].filter(
      (each) => each.scrollHeight - each.scrollTop - each.clientHeight < 4,
    );
    patch(body, summary(latest), found && route(found.job, latest), timeline(latest));
    // Output is followed until the reader scrolls up.
    for (const each of atEnd) each.scrollTop = each.scrollHeight;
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
