import { api, path } from "../../lib/api.js";
import { h, patch } from "../../lib/dom.js";
import { go } from "../../lib/router.js";
import { openDialog } from "../../parts/dialog.js";
import { field, named, select, textInput } from "../../parts/fields.js";
import { Form } from "../../parts/form.js";
import { button, card, page } from "../../parts/widgets.js";
import { filesNotice, findJob, jobLink, runList } from "./common.js";
import { graph } from "./graph.js";
import { startsTable } from "./starts.js";

/** @import { Screen } from "../../lib/router.js" */
/** @import { JobCall, Jobs, Project, Variable } from "../../lib/types.js" */
/** @import { JobName } from "./common.js" */

/** @param {Project} project @param {JobName} name */
export function runNow({ environments, variables }, name) {
  const form = new Form({ environment: environments[0] });
  /** Apart from the draft, since a variable's name may hold a dot. @type {Map<string, unknown>} */
  const values = new Map();
  /** @param {Variable} variable */
  const input = ({ name: key, type, defaults }) => {
    const options = {
      placeholder: defaults[form.draft.environment] ?? "Its default",
      hint: `Type: ${type}. Leave it empty for the default.`,
    };
    return field(
      `variables.${key}`,
      key,
      textInput(values.get(key), (typed) => values.set(key, typed), options),
      options,
    );
  };
  const start = async () => {
    const { run_id: id } = await api.post("runs", {
      ...name,
      ...form.draft,
      variables: Object.fromEntries(values),
    });
    await go(path`#/jobs/history/${id}`);
  };
  openDialog(`Run ${name.job}`, (close) =>
    form.render(
      select(form, "environment", "Environment", named(environments)),
      form.following(
        () => form.draft.environment,
        () => variables.map(input),
      ),
      form.outcome,
      h(
        "footer",
        "row",
        button("Cancel", close),
        form.button("Run", start, { icon: "play", kind: "primary" }),
      ),
    ),
  );
}

/** @type {Screen} */
export async function job(visit, group, project, version, title) {
  const name = { group, project, version, job: title };
  const runs = runList(() => name);
  const body = h("div", "stack");
  const isOwn = (/** @type {JobCall} */ call) => jobLink(call) === jobLink(name);
  const load = async () => {
    /** @type {[Jobs, unknown]} */
    const [jobs] = await Promise.all([api.get("jobs"), runs.load()]);
    const found = findJob(jobs, name);
    if (!found) throw new Error(`${group} / ${project} has no job named ${title}.`);
    const starts = startsTable(jobs, isOwn);
    const about = "As it would run now. Job files are not edited here.";
    patch(
      body,
      filesNotice(jobs),
      card({ title: "Flow", about }, graph(found.job)),
      starts && card(null, starts),
    );
    return found.project;
  };
  await load();
  visit.poll(load);
  return page(
    {
      title,
      about: `${group} / ${project}, version ${version}`,
      back: ["Jobs", "#/jobs"],
      actions: button("Run now", async () => runNow(await load(), name), {
        icon: "play",
        kind: "primary",
      }),
    },
    body,
    card({ title: "Runs" }, runs.content),
  );
}
