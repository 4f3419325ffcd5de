import { api, path } from "../../lib/api.js";
import { h, patch } from "../../lib/dom.js";
import { count, plural } from "../../lib/format.js";
import { checkbox } from "../../parts/fields.js";
import { table } from "../../parts/tables.js";
import {
  badge,
  button,
  card,
  empty,
  notice,
  prose,
  readOnlyNotice,
  tile,
  toastChange,
  toastError,
} from "../../parts/widgets.js";
import { jobLink, jobsPage } from "./common.js";
import { runNow } from "./job.js";

/** @import { Screen } from "../../lib/router.js" */
/** @import { Config, JobsStatus, Project } from "../../lib/types.js" */

/** @param {Project} project @param {boolean} disabled */
function schedulesSwitch({ group, name, schedules_enabled: isOn }, disabled) {
  /** @param {boolean} enabled @param {HTMLInputElement} input */
  const write = async (enabled, input) => {
    try {
      const change = await api.put(path`projects/${group}/${name}/schedules`, { enabled });
      toastChange(enabled ? `${name} takes requests.` : `Requests for ${name} will wait on disk.`, {
        ...change,
        restarted: [],
      });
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
  return table(`Jobs of ${project.name}`, entries, [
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
  ]);
}

/** @type {Screen} */
export async function projects(visit) {
  /** @type {[Config, { status: JobsStatus | null, projects: Project[] }]} */
  const [config, { status, projects: all }] = await Promise.all([
    api.get("config"),
    api.get("jobs"),
  ]);
  if (!all.length) {
    const how = `Add \`[[projects]]\` to ${config.path}, with a folder of job files. Jobs run programs, so they are set up in files and not here.`;
    return jobsPage("Projects", card(null, empty("flow", "No projects yet", prose(how))));
  }
  const trouble = h("div");
  const cards = all.map((project) => {
    const waiting = h("span");
    const head = {
      title: `${project.group} / ${project.name}`,
      about: `Environments: ${project.environments.join(", ")}`,
      actions: [waiting, schedulesSwitch(project, config.read_only)],
    };
    return {
      key: `${project.group}/${project.name}`,
      waiting,
      element: card(head, jobsTable(project)),
    };
  });
  const draw = (/** @type {JobsStatus | null | undefined} */ now) => {
    patch(trouble, now?.error && notice("bad", "Jobs cannot run", prose(now.error.message)));
    for (const { key, waiting } of cards) {
      const total = now?.waiting[key] ?? 0;
      patch(waiting, total > 0 && badge("warn", `${plural(total, "request")} waiting`));
    }
  };
  draw(status);
  visit.poll(async () => draw((await api.get("status")).jobs));
  return jobsPage(
    "Projects",
    readOnlyNotice(config),
    trouble,
    cards.map(({ element }) => element),
  );
}
