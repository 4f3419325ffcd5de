import { api, loadCatalog, path } from "../lib/api.js";
import { fill, h, patch } from "../lib/dom.js";
import { capital, count, dateTime, plural, size } from "../lib/format.js";
import { go } from "../lib/router.js";
import { address } from "../parts/address.js";
import { openDialog } from "../parts/dialog.js";
import { moment, text } from "../parts/fields.js";
import { Form } from "../parts/form.js";
import { Pager, rowsTable, table } from "../parts/tables.js";
import {
  badge,
  button,
  card,
  empty,
  errorText,
  facts,
  linkButton,
  page,
  prose,
  tile,
  toast,
} from "../parts/widgets.js";
import { consumerLinks } from "./consumer-card.js";

/** @import { Screen } from "../lib/router.js" */
/** @import { ChangeLog } from "../lib/types.js" */
/** @typedef {{ file: string, time: string, bytes: number }} LogFile */

const FILES_A_PAGE = 10;
const ROWS_A_PAGE = 50;

/** @type {Screen} */
export async function changeLogs() {
  /** @type {{ changelogs: ChangeLog[] }} */
  const { changelogs } = await api.get("changelogs");
  /** @param {ChangeLog} log */
  const title = ({ consumer, target, address: where }) =>
    h(
      "div",
      "row",
      tile("layers"),
      h("a", { class: "name", href: path`#/change-logs/${consumer}/${target}` }, where),
    );
  const list = table("Change logs", changelogs, [
    ["Change log", title, "fit"],
    ["Consumer", ({ consumer }) => consumerLinks([consumer])],
    ["Mode", ({ mode }) => capital(mode)],
    ["Encryption", (log) => (log.is_encrypted ? badge("info", "PGP") : h("span", "muted", "None"))],
    ["Rows", ({ rows }) => count(rows), "number"],
  ]);
  const invitation =
    "Give a consumer a change log as its target, and its rows are kept as Parquet files that you can inspect and replay here.";
  return page(
    { title: "Change logs", about: "Folders of Parquet files that hold what consumers captured." },
    card(
      null,
      changelogs.length
        ? list
        : empty(
            "layers",
            "No change logs yet",
            invitation,
            linkButton("New consumer", "#/new/consumer", { icon: "plus", kind: "primary" }),
          ),
    ),
  );
}

/** @param {ChangeLog} log @param {string} [since] */
async function replay(log, since) {
  const catalog = await loadCatalog();
  const form = new Form({ target: log.target, since, consumer: `${log.consumer}-replay` });
  const start = async () => {
    form.requireFilled();
    toast((await api.post(path`consumers/${log.consumer}/changelog/replay`, form.draft)).message);
    await go(path`#/consumers/${form.draft.consumer}`);
  };
  const content = (/** @type {() => void} */ close) =>
    form.render(
      h(
        "p",
        "muted",
        "This adds a consumer that reads the log from the point that you choose, and then follows it until you stop it.",
      ),
      since
        ? facts(["Start at", h("code", {}, since)])
        : moment(form, "since", "Start at", {
            hint: "Leave it empty for the beginning. Rows with no `_received_at` have only their file's time, so a file that was written later is replayed whole.",
          }),
      address(form, "to", "Target", { catalog, side: "target" }),
      text(form, "consumer", "Consumer name", { required: true }),
      form.outcome,
      h(
        "footer",
        "row",
        button("Cancel", close),
        form.button("Start the replay", start, { kind: "primary" }),
      ),
    );
  openDialog(`Replay ${log.address}`, content, "wide");
}

/** The rows of one file at a time. @param {ChangeLog} log */
function rowsViewer({ consumer, target, is_encrypted: isEncrypted }) {
  const [about, body] = [h("span", "mono"), h("div")];
  let file = "";
  const load = async () => {
    if (isEncrypted) {
      const how =
        "Forebay holds only the public key. Read the files with `forebay changelog cat FILE --private-key KEY`.";
      fill(body, empty("lock", "The rows are encrypted", prose(how)));
      return;
    }
    try {
      const rows = await api.get(path`consumers/${consumer}/changelog/rows`, {
        target,
        file,
        offset: pager.start,
        limit: ROWS_A_PAGE,
      });
      fill(body, rowsTable("Rows", rows));
      pager.loaded(rows.next);
    } catch (error) {
      fill(body, empty("alert", "This file cannot be read", errorText(error)));
      pager.loaded(null);
    }
  };
  const pager = new Pager("rows", load);
  const open = (/** @type {string} */ chosen) => {
    file = chosen;
    fill(about, file);
    pager.reset();
    return load();
  };
  return { open, element: card({ title: "Rows", about }, body, pager.element) };
}

/** @param {ChangeLog} log @param {ReturnType<typeof rowsViewer>} viewer */
function fileList(log, viewer) {
  const { consumer, target } = log;
  const list = h("div");
  /** @param {LogFile} each */
  const actions = ({ file }) => {
    const show = async () => {
      await viewer.open(file);
      viewer.element.scrollIntoView({ block: "nearest" });
    };
    return h(
      "div",
      "row",
      !log.is_encrypted &&
        button("Rows", show, { icon: "eye", kind: "small", name: `Rows of ${file}` }),
      button("Replay from here", () => replay(log, file.split("/").at(-1)), {
        kind: "small",
        name: `Replay from here: ${file}`,
      }),
    );
  };
  const load = async () => {
    /** @type {{ files: LogFile[], total: number, total_bytes: number, next: number | null }} */
    const reply = await api.get(path`consumers/${consumer}/changelog/files`, {
      target,
      offset: pager.start,
      limit: FILES_A_PAGE,
    });
    /** @type {Parameters<typeof table<LogFile>>[2]} */
    const columns = [
      ["File", ({ file }) => file, "mono wrap"],
      ["Written", ({ time }) => dateTime(time), "fit muted"],
      ["Size", ({ bytes }) => size(bytes), "number"],
      ["", actions, "fit"],
    ];
    patch(
      list,
      table("Files", reply.files, columns, ({ file }) => file),
    );
    pager.loaded(reply.next);
    return reply;
  };
  const pager = new Pager("files", load);
  return { load, content: [list, pager.element] };
}

/** @type {Screen} */
export async function changeLog(_visit, consumer, target) {
  /** @type {{ changelogs: ChangeLog[] }} */
  const { changelogs } = await api.get("changelogs");
  const log = changelogs.find((each) => each.consumer === consumer && each.target === target);
  if (!log) throw new Error(`${consumer} has no change log named ${target}.`);
  const viewer = rowsViewer(log);
  const { load, content } = fileList(log, viewer);
  const { files, total, total_bytes: totalBytes } = await load();
  if (files[0]) await viewer.open(files[0].file);
  const about = [`${plural(log.rows, "row")} from `, consumerLinks([consumer])];
  return page(
    {
      title: log.address,
      about,
      back: ["Change logs", "#/change-logs"],
      actions:
        total > 0 && button("Replay", () => replay(log), { icon: "replay", kind: "primary" }),
    },
    total
      ? [
          viewer.element,
          card(
            {
              title: "Files",
              about: `${plural(total, "file")}, ${size(totalBytes)}. Newest first.`,
            },
            content,
          ),
        ]
      : card(
          null,
          empty(
            "layers",
            "No files yet",
            "The first one is written when a batch is full, or as old as its TTL.",
            button("Look again", () => go()),
          ),
        ),
  );
}
