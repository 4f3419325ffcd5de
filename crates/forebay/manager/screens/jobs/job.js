import { api, path } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { go } from "../../lib/router.js";
import { openDialog } from "../../parts/dialog.js";
import { field, named, select, textInput } from "../../parts/fields.js";
import { Form } from "../../parts/form.js";
import { button, card, page } from "../../parts/widgets.js";
import { findJob, runList } from "./common.js";
import { graph } from "./graph.js";

/** @import { Screen } from "../../lib/router.js" */
/** @import { Project, Variable } from "../../lib/types.js" */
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
        form.submitButton("Run", start, { icon: "play" }),
      ),
    ),
  );
}

/** @type {Screen} */
export async function job(visit, group, project, version, title) {
  const name = { group, project, version, job: title };
  const runs = runList(() => ({ group, project, job: title }));
  const [found] = await Promise.all([findJob(name), runs.load()]);
  if (!found) throw new Error(`${group} / ${project} has no job named ${title}.`);
  visit.poll(runs.load);
  return page(
    {
      title,
      about: `${group} / ${project}, version ${version}`,
      back: ["Jobs", "#/jobs"],
      actions: button("Run now", () => runNow(found.project, name), {
        icon: "play",
        kind: "primary",
      }),
    },
    card(
      { title: "Flow", about: "As its job file defines it. Job files are not edited here." },
      graph(found.job),
    ),
    card({ title: "Runs" }, runs.content),
  );
}
