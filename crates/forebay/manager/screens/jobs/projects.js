import { api, path } from "../../lib/api.js";
import { h, patch } from "../../lib/dom.js";
import { capital, count, plural } from "../../lib/format.js";
import { checkbox } from "../../parts/fields.js";
import { table } from "../../parts/tables.js";
import {
  badge,
  button,
  card,
  empty,
  linkButton,
  notice,
  prose,
  readOnlyNotice,
  tile,
  toastChange,
  toastError,
} from "../../parts/widgets.js";
import { healthOf, TRIGGER } from "../consumer-card.js";
import { filesNotice, jobLink, jobsPage, jobsTrouble } from "./common.js";
import { runNow } from "./job.js";
import { startsTable } from "./starts.js";

/** @import { Screen } from "../../lib/router.js" */
/** @import { Config, JobCall, Jobs, Overview, Project } from "../../lib/types.js" */

/** @param {Project} project @param {boolean} disabled */
function schedulesSwitch({ group, name, schedules_enabled: isOn }, disabled) {
  /** @param {boolean} enabled @param {HTMLInputElement} input */
  const write = async (enabled, input) => {
    try {
      const change = await api.put(path`projects/${group}/${name}/schedules`, { enabled });
      toastChange(
        enabled
          ? `${name} runs its schedules and requests.`
          : `The schedules of ${name} are off. Its requests and commits will wait.`,
        {
          ...change,
          restarted: [],
        },
      );
    } catch (error) {
      input.checked = !enabled;
      toastError(error);
    }
  };
  return checkbox("Schedules", isOn, write, {
    role: "switch",
    disabled,
    "aria-label": `Schedules of ${group} / ${name}`,
  });
}

/** @param {Project} project */
function jobsTable(project) {
  const entries = project.versions.flatMap((version) =>
    version.jobs.map((job) => ({
      job,
      name: { group: project.group, project: project.name, version: version.name, job: job.name },
    })),
  );
  if (!entries.length) return h("p", "card-body muted", "Its folders hold no job files.");
  return table(
    `Jobs of ${project.name}`,
    entries,
    [
      [
        "Job",
        ({ name }) =>
          h("div", "row", tile("flow"), h("a", { class: "name", href: jobLink(name) }, name.job)),
        "wrap",
      ],
      ["Version", ({ name }) => name.version],
      ["Components", ({ job }) => count(job.components.length), "number"],
      [
        "",
        ({ name }) =>
          button("Run now", () => runNow(project, name), {
            icon: "play",
            kind: "small",
            name: `Run now: ${name.job}`,
          }),
        "fit",
      ],
    ],
    ({ name }) => JSON.stringify(name),
  );
}

/** @param {Overview} overview with the trigger alone, if there is one */
function triggerNotice({ consumers: [trigger] }) {
  if (!trigger) return null;
  const [tone, state] = healthOf(trigger);
  const link = linkButton("Show the trigger", "#/jobs/trigger", { kind: "small" });
  const title = `The trigger is ${state.toLowerCase()}`;
  return (
    ["plain", "warn", "bad"].includes(tone) &&
    notice(tone === "bad" ? tone : "warn", title, "Requests wait at their source.", link)
  );
}

/** @param {Project} project @param {Jobs} jobs */
function projectBody(project, jobs) {
  const problems = project.problems.map(({ version, error }) =>
    notice("bad", `A job file of version ${version} has an error`, prose(capital(error))),
  );
  const isOwn = (/** @type {JobCall} */ call) =>
    call.group === project.group && call.project === project.name;
  return [
    problems.length > 0 &&
      h("div", { class: "card-body stack tight", "data-key": "problems" }, problems),
    h(
      "div",
      { "data-key": JSON.stringify([project.environments, project.variables]) },
      jobsTable(project),
    ),
    h("div", { "data-key": "starts" }, startsTable(jobs, isOwn)),
  ];
}

/** @type {Screen} */
export async function projects(visit) {
  /** @type {() => Promise<[Jobs, Overview]>} */
  const load = () => Promise.all([api.get("jobs"), api.get("overview", { consumer: TRIGGER })]);
  /** @type {[Config, [Jobs, Overview]]} */
  const [config, first] = await Promise.all([api.get("config"), load()]);
  if (!first[0].projects.length) {
    const how = `Add \`[[projects]]\` to ${config.path}, with a folder of job files. Jobs run programs, so they are set up in files and not here.`;
    return jobsPage(
      "Projects",
      filesNotice(first[0]),
      card(null, empty("flow", "No projects yet", prose(how))),
    );
  }
  const notices = h("div", "stack");
  const keyOf = (/** @type {Project} */ { group, name }) => `${group}/${name}`;
  const cards = first[0].projects.map((project) => {
    const [waiting, body] = [h("span"), h("div")];
    const head = {
      title: `${project.group} / ${project.name}`,
      about: `Environments: ${project.environments.join(", ")}`,
      actions: [waiting, schedulesSwitch(project, config.read_only)],
    };
    return { key: keyOf(project), waiting, body, element: card(head, body) };
  });
  const draw = (/** @type {[Jobs, Overview]} */ [jobs, overview]) => {
    patch(notices, filesNotice(jobs), jobsTrouble(jobs.status), triggerNotice(overview));
    for (const { key, waiting, body } of cards) {
      const total = jobs.status?.waiting[key] ?? 0;
      const project = jobs.projects.find((each) => keyOf(each) === key);
      patch(waiting, total > 0 && badge("warn", `${plural(total, "run")} waiting`));
      patch(body, project && projectBody(project, jobs));
    }
  };
  draw(first);
  visit.poll(async () => draw(await load()));
  return jobsPage(
    "Projects",
    readOnlyNotice(config),
    notices,
    cards.map(({ element }) => element),
  );
}
