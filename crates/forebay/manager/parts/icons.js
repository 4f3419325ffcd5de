import { svg } from "../lib/dom.js";

const RING = "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18";
const PATHS = {
  alert: "M12 4 2.5 20h19zM12 10v4m0 3v.01",
  arrow: "M4 12h16m-6-6 6 6-6 6",
  back: "m14 6-6 6 6 6",
  bolt: "M13 3 5 14h6l-1 7 9-11h-6z",
  check: `${RING}M8 12.5l3 3 5-6`,
  clock: `${RING}M12 7v5l3 2`,
  cloud: "M7 19a4.5 4.5 0 0 1-.5-9 6 6 0 0 1 11.5 1 4 4 0 0 1-.5 8z",
  columns: "M4 5h16v14H4zM4 10h16M10 5v14",
  cross: "m6 6 12 12M18 6 6 18",
  database: "M5 6c0-4 14-4 14 0s-14 4-14 0v12c0 4 14 4 14 0V6M5 12c0 4 14 4 14 0",
  edit: "m4 20 1-5L16 4l4 4L9 19zM13 7l4 4",
  exit: "M10 4H5v16h5m0-8h10m-4-4 4 4-4 4",
  eye: "M2 12c5-9 15-9 20 0-5 9-15 9-20 0m10-2.5a2.5 2.5 0 1 0 0 5 2.5 2.5 0 0 0 0-5",
  file: "M6 3h8l5 5v13H6zM13 3v6h6",
  flow: "M3 9h6v6H3zM15 3h6v6h-6zM15 15h6v6h-6zM9 12h3m3-6h-3v12h3",
  globe: `${RING}M3 12h18M12 3c-5 5-5 13 0 18 5-5 5-13 0-18`,
  inbox: "M3 13 6 5h12l3 8v6H3zM3 13h5l1 3h6l1-3h5",
  info: `${RING}M12 11v5m0-8v.01`,
  layers: "m12 3 9 5-9 5-9-5zM3 12.5l9 5 9-5M3 16.5l9 5 9-5",
  letter: "M21 11V5H3v14h9M3 6l9 7 9-7m-5 9 5 5m0-5-5 5",
  lock: "M5 11h14v10H5zM8 11V7a4 4 0 0 1 8 0v4",
  play: "M7 4v16l13-8z",
  plug: "M9 3v5m6-5v5M6 8h12v4a6 6 0 0 1-12 0zM12 18v3",
  plus: "M12 5v14M5 12h14",
  pulse: "M2 12h4l3-8 6 16 3-8h4",
  queue: "M4 7v10M9 7v10M14 7v10m3.5-8 3 3-3 3",
  replay: "M4 4v5h5M4.5 9A8 8 0 1 1 4 13",
  stop: "M6 6h12v12H6z",
  theme: `${RING}M12 3v18m0-13h7m-7 4h9m-9 4h7`,
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
};

/** @typedef {keyof typeof PATHS} IconName */

/** A decoration, which screen readers skip. @param {IconName} name */
export function icon(name) {
  return svg(
    "svg",
    { class: "icon", viewBox: "0 0 24 24", "aria-hidden": true },
    svg("path", { d: PATHS[name] }),
  );
}
