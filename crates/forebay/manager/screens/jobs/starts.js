// What starts a job without anyone asking: its schedules, and commits to a target.

import { h } from "../../lib/dom.js";
import { dateTime } from "../../lib/format.js";
import { table } from "../../parts/tables.js";
import { consumerLinks } from "../consumer-card.js";
import { jobLink } from "./common.js";

/** @import { JobCall, Jobs } from "../../lib/types.js" */

/** @param {Jobs} jobs @param {(call: JobCall) => boolean} isWanted */
export function startsTable({ status, after_commits: commits, projects }, isWanted) {
  const isOn = (/** @type {JobCall} */ call) =>
    projects.some(
      (each) => each.group === call.group && each.name === call.project && each.schedules_enabled,
    );
  const starts = [
    ...(status?.schedules ?? []).map((call) => ({
      call,
      when: [h("code", {}, call.cron), ` in ${call.time_zone}`],
      next: call.next_run_at ? dateTime(call.next_run_at) : "Switched off",
    })),
    ...commits.map((call) => ({
      call,
      when: ["When ", consumerLinks([call.consumer]), ` commits to ${call.target}`],
      next: isOn(call) ? "After the next commit" : "Switched off",
    })),
  ].filter(({ call }) => isWanted(call));
  return (
    starts.length > 0 &&
    table("Schedules", starts, [
      ["Starts", ({ call }) => h("a", { class: "name", href: jobLink(call) }, call.job)],
      ["When", ({ when }) => when, "wrap"],
      ["Environment", ({ call }) => call.environment],
      ["Next run, in your time", ({ next }) => next, "fit"],
    ])
  );
}
