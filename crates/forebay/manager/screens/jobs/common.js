// What the screens of jobs share.

import { api, path } from "../../lib/api.js";
import { h, patch } from "../../lib/dom.js";
import { capital, count, dateTime, duration } from "../../lib/format.js";
import { reloadNotice } from "../../parts/reload.js";
import { Pager, table } from "../../parts/tables.js";
import { badge, empty, notice, page, prose } from "../../parts/widgets.js";

/** @import { Child } from "../../lib/dom.js" */
/** @import { Jobs, JobsStatus, Run } from "../../lib/types.js" */
/** @import { Tone } from "../../parts/widgets.js" */
/** @typedef {{ group: string, project: string, version: string, job: string }} JobName */

const RUNS_A_PAGE = 25;
const TABS = { Projects: "#/jobs", History: "#/jobs/history", Trigger: "#/jobs/trigger" };
/** @type {Record<string, Tone>} */
export const TONES = { QUEUED: "plain", RUNNING: "info", SUCCESS: "good", FAILED: "bad" };

/** @param {keyof typeof TABS} current @param {...Child} content */
export function jobsPage(current, ...content) {
  const links = Object.entries(TABS).map(([title, href]) =>
    h("a", { href, "aria-current": title === current ? "page" : null }, title),
  );
  return page(
    {
      title: "Jobs",
      about: "Work that starts on a schedule, when rows land, on a message or by hand.",
    },
    h("nav", { class: "tabs", "aria-label": "Jobs" }, links),
    content,
  );
}

/** @param {JobName} name */
export function jobLink({ group, project, version, job }) {
  return path`#/jobs/${group}/${project}/${version}/${job}`;
}

/** @param {JobsStatus | null} status */
export function jobsTrouble(status) {
  return (
    status?.error &&
    notice(
      status.error.needs_action ? "bad" : "warn",
      "Jobs need attention",
      prose(capital(status.error.message)),
    )
  );
}

/** @param {Jobs} jobs */
export function filesNotice({ outdated, error }) {
  if (error)
    return notice(
      "bad",
      "The projects have an error, so the last good ones stay in force",
      prose(capital(error)),
    );
  return outdated && reloadNotice("The job files have changed");
}

/** @param {Run} run */
export function starterOf({ started_by: starter }) {
  return (
    { hand: "By hand", schedule: "By its schedule", commit: "By a commit" }[starter] ??
    "By a message"
  );
}

/** @param {Jobs} jobs @param {JobName} name */
export function findJob({ projects }, name) {
  const project = projects.find((each) => each.group === name.group && each.name === name.project);
  const job = project?.versions
    .find((each) => each.name === name.version)
    ?.jobs.find((each) => each.name === name.job);
  return project && job && { project, job };
}

/** @param {string} state of a run or a task */
export function stateBadge(state) {
  return badge(TONES[state] ?? "plain", capital(state.toLowerCase()), true);
}

/** @param {{ started_at: string | null, ended_at: string | null }} work */
export function took({ started_at: start, ended_at: end }) {
  return start && end ? duration(Date.parse(end) - Date.parse(start)) : "";
}

/** A page of runs that keeps itself up to date through `load`. @param {() => Record<string, string>} filter */
export function runList(filter) {
  const list = h("div");
  /** @param {Run} run */
  const title = ({ run_id: id, job, group, project }) => [
    h("a", { class: "name", href: path`#/jobs/history/${id}` }, job || "Unreadable request"),
    h("p", "hint", [group, project].filter(Boolean).join(" / ")),
  ];
  const load = async () => {
    /** @type {{ runs: Run[], next: string | null }} */
    const { runs, next } = await api.get("runs", {
      ...filter(),
      before: pager.start,
      limit: RUNS_A_PAGE,
    });
    const rows = table(
      "Runs",
      runs,
      [
        ["Run", title, "wrap"],
        ["State", ({ state }) => stateBadge(state)],
        ["Environment", ({ environment }) => environment],
        ["Started", starterOf],
        ["Requested", ({ enqueued_at: at }) => dateTime(at), "fit muted"],
        ["Took", took, "number"],
        ["Rows", ({ row_count: total }) => count(total), "number"],
      ],
      ({ run_id: id }) => id,
    );
    patch(
      list,
      runs.length
        ? rows
        : empty("clock", "No runs", "Each run appears here with its tasks, whatever started it."),
    );
    pager.loaded(next);
  };
  const pager = new Pager("runs", load);
  return { load, pager, content: [list, pager.element] };
}
