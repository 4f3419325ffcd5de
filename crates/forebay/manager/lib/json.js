// JSON in which an integer keeps its digits: one that a double would change stays as its source text.

/** @type {{ rawJSON?: (text: string) => unknown, isRawJSON: (value: unknown) => boolean }} */
const raw = /** @type {any} */ (JSON);

export const keepsDigits = raw.rawJSON !== undefined;

/** @param {string} text @returns {any} */
export function parse(text) {
  /** @type {(key: string, value: unknown, context?: { source?: string }) => unknown} */
  const revive = (_key, value, context) =>
    typeof value === "number" &&
    !Number.isSafeInteger(value) &&
    /^-?\d+$/.test(context?.source ?? "")
      ? raw.rawJSON?.(context?.source ?? "")
      : value;
  return /\d{16}/.test(text) ? JSON.parse(text, revive) : JSON.parse(text);
}

/** @template T @param {T} value @returns {T} */
export function clone(value) {
  return parse(JSON.stringify(value));
}

/** @param {unknown} value @returns {value is Record<string, any>} */
export function isTable(value) {
  return (
    typeof value === "object" && value !== null && !Array.isArray(value) && !raw.isRawJSON(value)
  );
}

/** A string as itself, and anything else as JSON. @param {unknown} value */
export function asText(value) {
  return typeof value === "string" ? value : (JSON.stringify(value) ?? "");
}
