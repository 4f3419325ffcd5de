// An `auth` table: the way to sign in, and the keys of that way.

import { h } from "../lib/dom.js";
import { beside, field, pairs, selectInput, text } from "./fields.js";
import { notice, prose } from "./widgets.js";

/** @import { Child } from "../lib/dom.js" */
/** @import { Options } from "./fields.js" */
/** @import { Form } from "./form.js" */

const TYPES = {
  "": "None",
  oauth: "OAuth 2",
  token: "A bearer token",
  azure: "Entra ID",
  aws: "AWS IAM",
  google: "Google",
};

/** @param {Form} form @param {string} at @param {string} type @returns {Child} */
function keysOf(form, at, type) {
  /** @param {string} key @param {string} label @param {Options} [options] */
  const key = (key, label, options) => text(form, `${at}.${key}`, label, options);
  /** @param {boolean} required */
  const client = (required) =>
    beside(
      key("client_id", "Client ID", { required }),
      key("client_secret", "Client secret", { required, masked: true }),
    );
  const extensions = () =>
    pairs(form, `${at}.extensions`, "Extensions", {
      noun: "extension",
      names: () => ["logicalCluster", "identityPoolId"],
      hint: "For Confluent Cloud.",
    });
  switch (type) {
    case "oauth":
      return [
        key("token_url", "Token URL", { required: true, hint: "The issuer's token endpoint." }),
        client(true),
        beside(key("scope", "Scope"), key("audience", "Audience")),
        extensions(),
      ];
    case "token":
      return [key("token", "Bearer token", { required: true, masked: true }), extensions()];
    case "azure":
      return [
        beside(key("tenant_id", "Tenant ID"), key("scope", "Scope")),
        client(false),
        h(
          "p",
          "hint",
          "Without a secret it signs in as this machine, which only the config file can set.",
        ),
      ];
    default:
      return notice(
        "plain",
        "This signs in as the machine that Forebay runs on",
        prose(`For safety, only the config file can set it: \`auth = { type = "${type}" }\`.`),
      );
  }
}

/** @param {Form} form @param {string} at the path of the table @param {Options} [options] */
export function authFields(form, at, options = {}) {
  const saved = form.get(at);
  const type = () => form.get(`${at}.type`) ?? "";
  // One way's keys are errors in another.
  const write = (/** @type {string} */ chosen) =>
    form.set(at, chosen === saved?.type ? saved : chosen ? { type: chosen } : undefined);
  return h(
    "div",
    "stack",
    field(at, "Sign in with", selectInput(TYPES, type(), write), options),
    form.following(type, (chosen) => chosen && keysOf(form, at, chosen)),
  );
}
