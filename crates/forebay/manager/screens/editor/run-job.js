// A target's `run_job`.

import { h } from "../../lib/dom.js";
import { beside, field, named, pairs, select, selectInput } from "../../parts/fields.js";

/** @import { Project } from "../../lib/types.js" */
/** @import { Form } from "../../parts/form.js" */

/** @param {Form} form @param {Project[]} projects @param {string} at the path of the table */
export function runJobFields(form, projects, at) {
  const jobs = projects.flatMap((owner) =>
    owner.versions.flatMap((version) =>
      version.jobs.map((job) => ({
        owner,
        label: [
          projects.length > 1 && `${owner.group} / ${owner.name}`,
          job.name,
          owner.versions.length > 1 && version.name,
        ]
          .filter(Boolean)
          .join(" · "),
        // In full, so that a project or version that is added later leaves it valid.
        keys: { job: job.name, group: owner.group, project: owner.name, version: version.name },
      })),
    ),
  );
  if (!jobs.length && !form.get(at)) return null;
  const chosen = () =>
    form.get(at) &&
    jobs.find(({ keys }) =>
      Object.entries(keys).every(([key, name]) => (form.get(`${at}.${key}`) ?? name) === name),
    );
  const write = (/** @type {string} */ label) => {
    const job = jobs.find((each) => each.label === label);
    form.set(at, job && { ...job.keys, environment: job.owner.environments[0] });
  };
  const choices = { "": "No", ...named(jobs.map(({ label }) => label)) };
  const input = selectInput(choices, chosen()?.label ?? form.get(`${at}.job`) ?? "", write);
  const details = (/** @type {(typeof jobs)[number] | undefined} */ job) =>
    job && [
      beside(select(form, `${at}.environment`, "Environment", named(job.owner.environments))),
      job.owner.variables.length > 0 &&
        pairs(form, `${at}.variables`, "Variables", {
          noun: "variable",
          names: () => job.owner.variables.map(({ name }) => name),
        }),
    ];
  return h(
    "div",
    "stack",
    field(at, "Run a job after each commit", input, {}),
    form.following(chosen, details),
  );
}
