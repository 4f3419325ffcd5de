// Calls to /api/v1.

import { parse } from "./json.js";

/** @import { Catalog, Connector } from "./types.js" */
/** @typedef {Record<string, string | number | null | undefined>} Query */

export class ApiError extends Error {
  /** @param {string} message @param {string | null} [field] the dotted path of what is at fault */
  constructor(message, field) {
    super(message);
    this.field = field;
  }
}

/**
 * A template tag that keeps each value within its own segment of a path.
 * @param {TemplateStringsArray} parts
 * @param {...(string | number)} values
 */
export function path(parts, ...values) {
  return String.raw({ raw: parts }, ...values.map(encodeURIComponent));
}

/** @param {string} base @param {Query} query members that are null or empty are left out */
export function withQuery(base, query) {
  const given = Object.entries(query).filter(([, value]) => (value ?? "") !== "");
  const search = new URLSearchParams(given.map(([name, value]) => [name, String(value)]));
  return given.length ? `${base}?${search}` : base;
}

/** @type {() => Promise<boolean>} */
let signInAgain = async () => false;

/** @param {typeof signInAgain} ask says whether there is a session again */
export function onSessionEnd(ask) {
  signInAgain = ask;
}

/** @param {string} token */
export async function signIn(token) {
  const headers = { Authorization: `Bearer ${token}` };
  // A header cannot hold other characters, and no token has them.
  const reply =
    /^[ -~]+$/.test(token) && (await fetch("api/v1/session", { method: "POST", headers }));
  if (!reply || reply.status === 401)
    throw new ApiError("That is not the token of this Forebay.", "token");
  if (!reply.ok) throw new ApiError((await reply.json()).error);
}

/** @param {string} method @param {string} route @param {unknown} [body] @returns {Promise<any>} */
async function call(method, route, body) {
  const headers = body === undefined ? undefined : { "Content-Type": "application/json" };
  let reply;
  let text;
  try {
    reply = await fetch(`api/v1/${route}`, { method, headers, body: JSON.stringify(body) });
    text = await reply.text();
  } catch {
    throw new ApiError("Forebay does not answer. Is it still running?");
  }
  if (reply.ok) return parse(text);
  if (reply.status === 401 && (await signInAgain())) return call(method, route, body);
  if (!reply.headers.get("Content-Type")?.includes("json")) {
    throw new ApiError(`The server answered ${reply.status} ${reply.statusText}.`);
  }
  const { error, field } = parse(text);
  throw new ApiError(error, field);
}

export const api = {
  /** @param {string} route @param {Query} [query] */
  get: (route, query = {}) => call("GET", withQuery(route, query)),
  /** @param {string} route @param {unknown} [body] */
  post: (route, body) => call("POST", route, body),
  /** @param {string} route @param {unknown} body */
  put: (route, body) => call("PUT", route, body),
  /** @param {string} route @param {Query} [query] */
  delete: (route, query = {}) => call("DELETE", withQuery(route, query)),
};

/** The revision for a change that overwrites nothing, such as adding. @returns {Promise<string>} */
export async function latestRevision() {
  return (await api.get("config")).revision;
}

/**
 * The revision with which to replace what was loaded from `route`. A revision covers the whole
 * file, so an edit elsewhere in it is let through; after one to this very item the old revision is
 * sent, and the server refuses it.
 * @param {string} route
 * @param {Record<string, any>} loaded
 * @param {...string} members those that make up the item
 * @returns {Promise<string>}
 */
export async function revisionToReplace(route, loaded, ...members) {
  const now = await api.get(route);
  const isSame = members.every(
    (name) => JSON.stringify(now[name]) === JSON.stringify(loaded[name]),
  );
  return isSame ? now.revision : loaded.revision;
}

/** What a form needs in order to offer connections and addresses. @returns {Promise<Catalog>} */
export async function loadCatalog() {
  const [config, { types, built_in: builtIn }, { connections }] = await Promise.all(
    ["config", "connection-types", "connections"].map((route) => api.get(route)),
  );
  types.sort((/** @type {Connector} */ a, /** @type {Connector} */ b) =>
    a.title.localeCompare(b.title),
  );
  return { config, types, builtIn, connections };
}
