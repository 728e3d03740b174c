// A result in a few words and figures, for the list and for a job's screen.

import { about } from "./api.js";
import { capital, h } from "./dom.js";
import { amount, percent, rate, time } from "./units.js";

const BOUNDS = {
  compute: ["Kept busy", "good"],
  storage: ["Bound by the storage", "poor"],
  checkpoint: ["Bound by checkpoints", "poor"],
  client: ["Bound by the client", "poor"],
  sync: ["Bound by other ranks", "poor"],
};

// Returns a headline and its mood.
export function outcomeOf({ status, outcome, mood, bound }) {
  if (status === "interrupted") return ["Stopped early", "poor"];
  if (status !== "ok") return [capital(String(status)), status === "skipped" ? "plain" : "bad"];
  return outcome ? [outcome, mood ?? "info"] : Object.hasOwn(BOUNDS, bound) ? BOUNDS[bound] : ["Done", "plain"];
}

export function figureText(key, value) {
  const { unit, scale } = about.figures[key];
  if (key.endsWith("bytes_per_second")) return rate(value);
  if (key.includes("seconds")) return time(value);
  if (key.endsWith("requests_per_second")) return `${amount(value)} requests/s`;
  return unit === "%" ? percent(value) : `${amount(value * scale)} ${unit}`;
}

export function figureTiles({ figures = {} }) {
  const tile = ([key, value]) => h("div", { class: "card" }, h("b", {}, figureText(key, value)), about.figures[key].title);
  return h("div", { class: "tiles" }, Object.entries(figures).map(tile));
}
