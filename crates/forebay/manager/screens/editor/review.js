// Says what a save would lose, strand or inherit, before it is made.

import { api } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { capital, plural } from "../../lib/format.js";
import { ask, openDialog } from "../../parts/dialog.js";
import { button, notice, prose } from "../../parts/widgets.js";

/** @import { Message, Settings } from "../../lib/types.js" */
/** @typedef {{ name?: string, new_name?: string, settings: Settings, messages?: Message[] }} Trial */

/** @param {string[]} consequences */
export function consequenceNotices(consequences) {
  return consequences.map((text) => notice("bad", null, prose(capital(text))));
}

/** @param {{ name: string, received: number }} predecessor @returns {Promise<{ afresh: boolean } | undefined>} */
async function askAboutPast({ name, received }) {
  let answer;
  const past = `It was deleted after ${plural(received, "message")}. This one can go on from its place in the source and with its columns, or forget both. Starting afresh reads files and streams again from their start; a broker's queue or group keeps its own place.`;
  await openDialog(`${name} has run before`, (close) => {
    const choose = (/** @type {boolean} */ afresh) => () => {
      answer = { afresh };
      close();
    };
    return [
      h("p", "muted", past),
      h(
        "footer",
        "row",
        button("Cancel", close),
        button("Go on from there", choose(false)),
        button("Start afresh", choose(true), { kind: "primary" }),
      ),
    ];
  });
  return answer;
}

/** @param {Trial} trial @returns {Promise<{ afresh: boolean } | undefined>} nothing if the user goes back */
export async function review(trial) {
  const { consequences, predecessor } = await api.post("consumer-check", {
    ...trial,
    review: true,
  });
  const isAgreed =
    !consequences.length ||
    (await ask("Save it like this?", consequenceNotices(consequences), "Save anyway"));
  if (!isAgreed) return undefined;
  return predecessor ? askAboutPast(predecessor) : { afresh: false };
}
