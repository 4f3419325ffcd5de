// The frame around the screens, and which address shows which.

import { api, onSessionEnd } from "./lib/api.js";
import { fill, h, patch } from "./lib/dom.js";
import { keepsDigits } from "./lib/json.js";
import { go, startRouter } from "./lib/router.js";
import { icon } from "./parts/icons.js";
import { signInAgain } from "./parts/sign-in.js";
import {
  button,
  card,
  dropErrorToasts,
  empty,
  errorText,
  notice,
  page,
  toasts,
} from "./parts/widgets.js";
import { changeLog, changeLogs } from "./screens/change-logs.js";
import { editConnection, newConnection } from "./screens/connection-form.js";
import { connections } from "./screens/connections.js";
import { consumer } from "./screens/consumer.js";
import { deadLetters } from "./screens/dead-letters.js";
import { editConsumer, newConsumer } from "./screens/editor/editor.js";
import { newMirror } from "./screens/editor/mirror.js";
import { newPassthrough } from "./screens/editor/passthrough.js";
import { history } from "./screens/jobs/history.js";
import { job } from "./screens/jobs/job.js";
import { projects } from "./screens/jobs/projects.js";
import { run } from "./screens/jobs/run.js";
import { trigger } from "./screens/jobs/trigger.js";
import { overview } from "./screens/overview.js";
import { editSchema, newSchema, schemas } from "./screens/schemas.js";

/** @import { Screen } from "./lib/router.js" */
/** @import { IconName } from "./parts/icons.js" */

/** A `*` stands for one segment, which the screen is given. @type {Record<string, Screen>} */
const ROUTES = {
  "/": overview,
  "/consumers/*": consumer,
  "/consumers/*/edit": editConsumer,
  "/new/consumer": newConsumer,
  "/new/passthrough": newPassthrough,
  "/new/mirror": newMirror,
  "/connections": connections,
  "/connections/*": editConnection,
  "/new/connection": newConnection,
  "/schemas": schemas,
  "/schemas/*": editSchema,
  "/new/schema": newSchema,
  "/dead-letters": deadLetters,
  "/change-logs": changeLogs,
  "/change-logs/*/*": changeLog,
  "/jobs": projects,
  "/jobs/trigger": trigger,
  "/jobs/history": history,
  "/jobs/history/*": run,
  "/jobs/*/*/*/*": job,
};

/** @type {[string, IconName, string, RegExp][]} */
const SECTIONS = [
  ["Overview", "pulse", "#/", /^\/($|consumers|new\/(consumer|passthrough|mirror))/],
  ["Connections", "plug", "#/connections", /^\/(new\/)?connection/],
  ["Schemas", "columns", "#/schemas", /^\/(new\/)?schema/],
  ["Dead letters", "letter", "#/dead-letters", /^\/dead-letters/],
  ["Change logs", "layers", "#/change-logs", /^\/change-logs/],
  ["Jobs", "flow", "#/jobs", /^\/jobs/],
];

const root = document.documentElement;
const nav = h("nav", { "aria-label": "Sections" });
const banner = h("div", { class: "banner", role: "status" });
const screen = h("div");

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  if (root.dataset.theme === system) localStorage.removeItem("forebay-theme");
  else localStorage.setItem("forebay-theme", root.dataset.theme);
}

async function signOut() {
  await api.delete("session");
  location.reload();
}

function sidebar() {
  const logo = h("img", { src: "icon.svg", alt: "", width: 28, height: 28 });
  return h(
    "header",
    "sidebar",
    h(
      "div",
      "sidebar-inner",
      h("a", { class: "brand", href: "#/" }, logo, "Forebay"),
      nav,
      h(
        "div",
        "sidebar-foot",
        button("Theme", switchTheme, { icon: "theme", kind: "quiet small" }),
        button("Sign out", signOut, { icon: "exit", kind: "quiet small" }),
      ),
    ),
  );
}

/** @param {string} path */
function markSection(path) {
  patch(banner);
  dropErrorToasts();
  patch(
    nav,
    SECTIONS.map(([label, picture, href, pattern]) =>
      h("a", { href, "aria-current": pattern.test(path) ? "page" : null }, icon(picture), label),
    ),
  );
}

/** @param {unknown} error */
function failure(error) {
  const retry = button("Try again", () => go(), { icon: "replay" });
  return page(
    { title: "This page cannot be shown", back: ["Overview", "#/"] },
    card(null, empty("alert", "Something is in the way", errorText(error), retry)),
  );
}

function start() {
  const skip = () => screen.querySelector("h1")?.focus();
  root.dataset.theme = localStorage.getItem("forebay-theme") ?? "";
  fill(
    document.body,
    button("Skip to the content", skip, { kind: "skip" }),
    h("div", "shell", sidebar(), h("main", {}, banner, screen, toasts)),
  );
  onSessionEnd(signInAgain);
  startRouter({
    main: screen,
    routes: Object.entries(ROUTES).map(([pattern, shown]) => [
      new RegExp(`^${pattern.replaceAll("*", "([^/]+)")}$`),
      shown,
    ]),
    onArrive: markSection,
    onPoll: (error) =>
      patch(banner, !!error && notice("warn", "These figures are not live", errorText(error))),
    failure,
    loading: () => h("p", "loading", "Loading…"),
  });
}

if (keepsDigits) start();
else fill(document.body, "This browser would round large numbers. Please use a newer one.");
