import { selectInput } from "../../parts/fields.js";
import { card, toastError } from "../../parts/widgets.js";
import { jobsPage, runList } from "./common.js";

/** @import { Screen } from "../../lib/router.js" */

const STATES = {
  "": "All states",
  FAILED: "Failed",
  SUCCESS: "Success",
  RUNNING: "Running",
  QUEUED: "Queued",
};

/** @type {Screen} */
export async function history(visit) {
  let state = visit.query.get("state") ?? "";
  const runs = runList(() => ({ state }));
  const filter = (/** @type {string} */ chosen) => {
    state = chosen;
    visit.remember({ state });
    runs.pager.reset();
    runs.load().catch(toastError);
  };
  await runs.load();
  visit.poll(runs.load);
  const actions = selectInput(STATES, state, filter, { "aria-label": "State" });
  return jobsPage(
    "History",
    card({ title: "Task history", about: "Newest first.", actions }, runs.content),
  );
}
