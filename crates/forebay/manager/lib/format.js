// Numbers and times as people read them.

import { asText } from "./json.js";

const whole = new Intl.NumberFormat("en");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const moment = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

/** @param {number} value */
export function count(value) {
  return whole.format(typeof value === "number" ? value : BigInt(asText(value)));
}

/** @param {number} value */
export function roughly(value) {
  return compact.format(value);
}

/** @param {number} value @param {string} noun */
export function plural(value, noun) {
  return `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/** @param {number} exactBytes beyond 2^53 it is still the JSON's text */
export function size(exactBytes) {
  const sizeBytes = Number(asText(exactBytes));
  const power = Math.min(4, Math.floor(Math.log2(Math.max(sizeBytes, 1)) / 10));
  const value = sizeBytes / 1024 ** power;
  return `${value.toFixed(power && value < 10 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} spanMs */
export function duration(spanMs) {
  if (spanMs < 1000) return `${Math.max(0, Math.round(spanMs))} ms`;
  if (spanMs < 10_000) return `${(spanMs / 1000).toFixed(1)} s`;
  const seconds = Math.floor(spanMs / 1000);
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (seconds < 60) return `${seconds} s`;
  if (minutes < 60) return `${minutes} min ${seconds % 60} s`;
  return hours < 48 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} days`;
}

/** @param {string | number} time RFC 3339, or milliseconds since 1970 */
export function age(time) {
  const spanMs = Date.now() - new Date(time).getTime();
  return spanMs < 10_000 ? `${Math.max(0, Math.floor(spanMs / 1000))} s` : duration(spanMs);
}

/** In the browser's time zone. @param {string | number} time */
export function dateTime(time) {
  const date = new Date(time);
  return Number.isNaN(date.getTime()) ? String(time) : moment.format(date);
}

// biome-ignore lint/suspicious/noControlCharactersInRegex: they are what it removes
const TERMINAL_CODES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)|[()][0-B])/g;

/** A program's output without its colours and cursor moves. @param {string} output */
export function plainOutput(output) {
  return output.replace(TERMINAL_CODES, "");
}

/** A path or a name that starts the text stays as it is. @param {string} text */
export function capital(text) {
  return text.replace(/^[a-z](?=[a-z'-]*([,:;]? |$))/, (letter) => letter.toUpperCase());
}
