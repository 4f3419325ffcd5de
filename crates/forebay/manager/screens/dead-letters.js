import { api, path, withQuery } from "../lib/api.js";
import { fill, h, patch } from "../lib/dom.js";
import { count, dateTime, plural, size } from "../lib/format.js";
import { ask, openDialog } from "../parts/dialog.js";
import { checkbox, field, selectInput } from "../parts/fields.js";
import { Pager, table } from "../parts/tables.js";
import {
  button,
  card,
  empty,
  facts,
  linkButton,
  page,
  prose,
  textBlock,
  toast,
  toastError,
} from "../parts/widgets.js";
import { editorOf, titleOf } from "./consumer-card.js";
import { placeOf } from "./schemas.js";

/** @import { Screen } from "../lib/router.js" */
/** @import { DeadLetter, Overview, Schema } from "../lib/types.js" */
/** @typedef {{ consumer: string, target: string }} Place */

const PAGE = 25;
const LONGEST_REASON = 300;

/** @param {string} title @param {{ name: string, value: string }[]} pairs */
function namedValues(title, pairs) {
  /** @type {[string, string][]} */
  const shown = pairs.map(({ name, value }) => [name, value || "(empty)"]);
  return (
    pairs.length > 0 &&
    h("div", "stack tight", h("h3", {}, title), h("div", "mono", facts(...shown)))
  );
}

/** @param {any} letter @param {string} download */
function details(letter, download) {
  const body = letter.body ?? letter.body_base64;
  const notes = [
    letter.body_base64 && "not text, so shown in base64",
    letter.is_cut && "only its start is shown",
  ];
  return [
    h("div", "stack tight", h("h3", {}, "Reason"), textBlock("Reason", letter.reason)),
    facts(
      ["Column", letter.column],
      ["Byte offset", letter.byte_offset],
      ["Failed", dateTime(letter.failed_at)],
      ["Received", dateTime(letter.received_at)],
      ["Message id", letter.message_id],
      letter.key_base64 ? ["Key, in base64", letter.key_base64] : ["Key", letter.key],
    ),
    h(
      "div",
      "stack tight",
      h(
        "div",
        "row",
        h("h3", {}, "Payload"),
        h(
          "span",
          "muted small",
          [letter.size_bytes !== null && size(letter.size_bytes), ...notes]
            .filter(Boolean)
            .join(", "),
        ),
        typeof body === "string" &&
          h(
            "a",
            { class: "push small", href: download, download: `dead-letter-${letter.id}` },
            "Download",
          ),
      ),
      typeof body === "string"
        ? textBlock("Payload", body)
        : h("p", "muted", "The message has no body."),
    ),
    namedValues("Headers", letter.headers),
    namedValues("Properties", letter.properties),
  ];
}

/** The dead letters of one target. */
class Pile {
  /** @type {Set<number>} */
  #chosen = new Set();
  /** @type {DeadLetter[]} */
  #letters = [];
  #total = 0;
  #title = h("span");
  #actions = h("div", "row");
  #list = h("div");
  #pager = new Pager("dead letters", () => this.load());
  #place;
  #route;

  /** @param {Place} place */
  constructor(place) {
    this.#place = place;
    this.#route = path`consumers/${place.consumer}/dead-letters`;
    this.element = card(
      { title: this.#title, about: "Oldest first.", actions: this.#actions },
      this.#list,
      this.#pager.element,
    );
  }

  /** @returns {Promise<void>} */
  async load() {
    const from = this.#pager.start;
    const reply = await api.get(this.#route, { target: this.#place.target, from, limit: PAGE });
    if (from !== this.#pager.start) return;
    if (!reply.dead_letters.length && from !== undefined) {
      this.#pager.reset();
      return this.load();
    }
    this.#letters = reply.dead_letters;
    this.#total = reply.total;
    this.#chosen = new Set(this.#letters.map(({ id }) => id).filter((id) => this.#chosen.has(id)));
    this.#pager.loaded(reply.next);
    this.#draw();
  }

  #draw() {
    const scope = this.#chosen.size ? `${count(this.#chosen.size)} selected` : "all";
    const ids = () => (this.#chosen.size ? [...this.#chosen] : undefined);
    patch(this.#title, plural(this.#total, "dead letter"));
    patch(
      this.#actions,
      this.#total > 0 && [
        button(`Drop ${scope}`, () => this.#drop(ids()), { icon: "trash", kind: "danger" }),
        button(`Replay ${scope}`, () => this.#act("replay", ids()), {
          icon: "replay",
          kind: "primary",
        }),
      ],
    );
    /** @param {DeadLetter} letter */
    const box = ({ id }) =>
      checkbox(h("span", "unseen", `Select dead letter ${id}`), this.#chosen.has(id), (isOn) => {
        this.#chosen[isOn ? "add" : "delete"](id);
        this.#draw();
      });
    const rows = table(
      "Dead letters",
      this.#letters,
      [
        [h("span", "unseen", "Selected"), box, "fit"],
        ["Id", ({ id }) => id, "fit muted"],
        [
          "Reason",
          ({ reason }) =>
            prose(reason.length > LONGEST_REASON ? `${reason.slice(0, LONGEST_REASON)}…` : reason),
          "wrap",
        ],
        ["Failed", ({ failed_at: at }) => dateTime(at), "fit muted"],
        [
          "",
          ({ id }) =>
            button("View", () => this.#view(id), {
              icon: "eye",
              kind: "small",
              name: `View dead letter ${id}`,
            }),
          "fit",
        ],
      ],
      ({ id }) => String(id),
    );
    patch(
      this.#list,
      this.#total
        ? rows
        : empty(
            "check",
            "None left",
            "A replayed message that fails again comes back here, with a new id.",
          ),
    );
  }

  /** @param {"replay" | "drop"} verb @param {number[]} [ids] all of them by default */
  async #act(verb, ids) {
    const { target } = this.#place;
    toast(
      (await api.post(`${this.#route}/${verb}`, ids ? { target, ids } : { target, all: true }))
        .message,
    );
    await this.load();
  }

  /** @param {number[]} [ids] */
  async #drop(ids) {
    const what = plural(ids?.length ?? this.#total, "dead letter");
    const effect = `They will never reach ${this.#place.target}. This cannot be undone.`;
    if (await ask(`Drop ${what}?`, effect, "Drop")) await this.#act("drop", ids);
  }

  /** @param {number} id */
  async #view(id) {
    const query = { target: this.#place.target };
    const letter = await api.get(`${this.#route}/${id}`, query);
    /** @param {() => void} close */
    const content = (close) => {
      const then = (/** @type {() => unknown} */ action) => () => {
        close();
        return action();
      };
      return [
        details(letter, withQuery(`api/v1/${this.#route}/${id}/body`, query)),
        h(
          "footer",
          "row",
          button("Close", close),
          button(
            "Drop",
            then(() => this.#drop([id])),
            { icon: "trash", kind: "danger" },
          ),
          button(
            "Replay",
            then(() => this.#act("replay", [id])),
            { icon: "replay", kind: "primary" },
          ),
        ),
      ];
    };
    openDialog(`Dead letter ${id}`, content, "wide");
  }
}

/** @param {Place} place @param {Schema[]} schemas */
function remedy(place, schemas) {
  const schema = schemas.find(
    ({ kind, used_by: users }) => kind !== "inferred" && users.includes(place.consumer),
  );
  if (!schema) return linkButton("Edit the consumer", editorOf(place.consumer), { icon: "edit" });
  const back = schema.kind === "repository" ? withQuery("#/dead-letters", place) : null;
  return linkButton("Fix the schema", withQuery(placeOf(schema), { back }), { icon: "columns" });
}

/** @type {Screen} */
export async function deadLetters(visit) {
  /** @type {[Overview, { schemas: Schema[] }]} */
  const [{ consumers }, { schemas }] = await Promise.all([
    api.get("overview"),
    api.get("schemas").catch(() => ({ schemas: [] })),
  ]);
  const head = {
    title: "Dead letters",
    about:
      "Messages that a target could not take, kept whole with the reason. Mend the cause, then replay them.",
  };
  const places = consumers.flatMap(({ name, status }) =>
    status.targets
      .filter((lane) => lane.dead_letters > 0)
      .map((lane) => ({ consumer: name, target: lane.name })),
  );
  const isWanted = (/** @type {Place} */ place) =>
    Object.entries(place).every(([key, value]) => (visit.query.get(key) ?? value) === value);
  const first = places.find(isWanted) ?? places[0];
  if (!first) {
    return page(
      head,
      card(
        null,
        empty(
          "check",
          "No dead letters",
          "Every message so far could be delivered. One that cannot will wait here, and nothing is lost.",
        ),
      ),
    );
  }
  const [fix, holder] = [h("div"), h("div")];
  /** @type {Pile} */
  let pile;
  const show = (/** @type {Place} */ place) => {
    pile = new Pile(place);
    fill(fix, remedy(place, schemas));
    fill(holder, pile.element);
    return pile.load();
  };
  const labels = Object.fromEntries(
    places.map(({ consumer, target }, index) => [index, `${titleOf(consumer)} → ${target}`]),
  );
  const picker = selectInput(labels, String(places.indexOf(first)), (index) =>
    show(places[Number(index)] ?? first).catch(toastError),
  );
  await show(first);
  visit.poll(() => pile.load());
  return page(
    head,
    h("div", "toolbar", field("place", "Consumer and target", picker, {}), fix),
    holder,
  );
}
