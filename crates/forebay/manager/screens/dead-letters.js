import { api, path, withQuery } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { count, dateTime, plural, size } from "../lib/format.js";
import { go } from "../lib/router.js";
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
} from "../parts/widgets.js";
import { editorOf, titleOf } from "./consumer-card.js";
import { placeOf } from "./schemas.js";

/** @import { Screen } from "../lib/router.js" */
/** @import { DeadLetter, Overview, Schema } from "../lib/types.js" */
/** @typedef {{ consumer: string, target: string }} Place */
/** @typedef {{ ids?: number[], all?: boolean, through?: number }} Choice */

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
  /** Of the newest that is counted in the total. */
  #lastId = 0;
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
    this.#lastId = reply.last_id ?? 0;
    // A tick goes with its letter. Only this page's range is known.
    const isGone = (/** @type {number} */ id) =>
      id >= Number(from ?? 0) &&
      id < (reply.next ?? Infinity) &&
      !this.#letters.some((each) => each.id === id);
    this.#chosen = new Set([...this.#chosen].filter((id) => !isGone(id)));
    this.#pager.loaded(reply.next);
    this.#draw();
  }

  #draw() {
    const ticked = this.#chosen.size;
    const selected = () => ({ ids: [...this.#chosen] });
    const all = () => ({ all: true, through: this.#lastId });
    patch(
      this.#title,
      plural(this.#total, "dead letter"),
      ticked > 0 && `, ${count(ticked)} selected`,
    );
    patch(
      this.#actions,
      button("Drop selected", () => this.#drop(selected()), { kind: "danger", idle: !ticked }),
      button("Replay selected", () => this.#act("replay", selected()), { idle: !ticked }),
      button("Drop all", () => this.#drop(all()), {
        icon: "trash",
        kind: "danger",
        idle: !this.#total,
      }),
      button("Replay all", () => this.#act("replay", all()), {
        icon: "replay",
        kind: "primary",
        idle: !this.#total,
      }),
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

  /** @param {"replay" | "drop"} verb @param {Choice} choice */
  async #act(verb, choice) {
    const { target } = this.#place;
    toast((await api.post(`${this.#route}/${verb}`, { target, ...choice })).message);
    for (const id of choice.ids ?? [...this.#chosen]) this.#chosen.delete(id);
    await this.load();
  }

  /** @param {Choice} choice */
  async #drop(choice) {
    const what = plural(choice.ids?.length ?? this.#total, "dead letter");
    const effect = `They will never reach ${this.#place.target}. This cannot be undone.`;
    if (await ask(`Drop ${what}?`, effect, "Drop")) await this.#act("drop", choice);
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
            then(() => this.#drop({ ids: [id] })),
            { icon: "trash", kind: "danger" },
          ),
          button(
            "Replay",
            then(() => this.#act("replay", { ids: [id] })),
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

/** The targets that have dead letters. @returns {Promise<Place[]>} */
async function loadPlaces() {
  /** @type {Overview} */
  const { consumers } = await api.get("overview");
  return consumers.flatMap(({ name, status }) =>
    status.targets
      .filter((lane) => lane.dead_letters > 0)
      .map((lane) => ({ consumer: name, target: lane.name })),
  );
}

/** @param {Place[]} places @param {Place} [shown] */
function picker(places, shown) {
  const link = (/** @type {Place} */ place) => withQuery("#/dead-letters", place);
  const labels = places.map((place) => [
    link(place),
    `${titleOf(place.consumer)} → ${place.target}`,
  ]);
  const choices = Object.fromEntries(shown ? labels : [["", "Choose…"], ...labels]);
  return field(
    "place",
    "Consumer and target",
    selectInput(choices, shown ? link(shown) : "", go),
    {},
  );
}

/** @type {Screen} */
export async function deadLetters(visit) {
  /** @type {[Place[], { schemas: Schema[] }]} */
  const [places, { schemas }] = await Promise.all([
    loadPlaces(),
    api.get("schemas").catch(() => ({ schemas: [] })),
  ]);
  const head = {
    title: "Dead letters",
    about:
      "Messages that a target could not take, kept whole with the reason. Mend the cause, then replay them.",
  };
  const isWanted = (/** @type {Place} */ place) =>
    Object.entries(place).every(([key, value]) => (visit.query.get(key) ?? value) === value);
  const shown = places.find(isWanted);
  if (!shown) {
    visit.poll(async () => ((await loadPlaces()).some(isWanted) && !visit.isOver ? go() : null));
    const wanted = visit.query.get("target") ?? visit.query.get("consumer");
    const title = wanted ? `No dead letters for ${titleOf(wanted)}` : "No dead letters";
    const text = "A message that cannot be delivered will wait here, and nothing is lost.";
    return page(
      head,
      places.length > 0 && h("div", "toolbar", picker(places)),
      card(null, empty("check", title, text)),
    );
  }
  const pile = new Pile(shown);
  await pile.load();
  visit.remember(shown);
  visit.poll(() => pile.load());
  return page(
    head,
    h("div", "toolbar", picker(places, shown), remedy(shown, schemas)),
    pile.element,
  );
}
