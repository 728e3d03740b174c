// A small chart of the live figures. It is redrawn each second, maybe on the host that is being measured, so it is a
// few lines of SVG and not the report's Plotly.

import { fill, h } from "./dom.js";
import { duration } from "./units.js";

const COLOURS = ["blue", "orange", "green", "purple", "pink", "gold", "cyan", "grey"];
const MOST_POINTS = 600;
const LEAST_SECONDS = 10;

function svg(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

// Returns a round number that is no less than `value`, in the units of `base`.
function roundUp(value, base) {
  const unit = base ** Math.floor(Math.log(value) / Math.log(base));
  const power = 10 ** Math.floor(Math.log10(value / unit));
  return Math.min([1, 2, 3, 4, 5, 6, 8, 10].find((step) => step * power * unit >= value) * power, base) * unit;
}

// Returns at most about MOST_POINTS. Each stretch keeps its least and its greatest, so that no stall or spike is lost.
function thinned(points) {
  const length = Math.ceil((2 * points.length) / MOST_POINTS);
  const stretches = Map.groupBy(points, (_, place) => Math.floor(place / length));
  return [...stretches.values()].flatMap((stretch) => {
    const byValue = stretch.toSorted((a, b) => a.y - b.y);
    return stretch.filter((point) => point === byValue[0] || point === byValue.at(-1));
  });
}

export class LiveChart {
  #lines = new Map(); // the points of each, by its name
  #hasEnded = false;
  #end = LEAST_SECONDS;

  // `columns` has a name for each column of the live file that is drawn, and `write` gives a value its unit.
  constructor(title, columns, write, { top, base = 10 } = {}) {
    Object.assign(this, { columns, write, top, base });
    this.values = h("div", { class: "values" });
    this.when = h("span", { class: "faint" });
    this.scale = h("span");
    this.length = h("span");
    this.plot = svg("svg", { viewBox: "0 0 1000 100", preserveAspectRatio: "none", role: "img", "aria-label": `${title} over time` });
    const caption = h("figcaption", {}, h("h2", {}, title), this.when);
    const parts = [caption, this.values, h("div", { class: "axis" }, this.scale), this.plot, h("div", { class: "axis" }, "0 s", this.length)];
    this.element = h("figure", { class: "card", hidden: true }, parts);
    this.plot.addEventListener("pointermove", (event) => this.#tell((event.offsetX / this.plot.clientWidth) * this.#end));
    this.plot.addEventListener("pointerleave", () => this.#tell());
  }

  add(pieces) {
    for (const { file, series, rows } of pieces) {
      for (const [column, title] of Object.entries(this.columns)) {
        const isAlone = Object.keys(this.columns).length === 1;
        const name = [series, !(isAlone && series) && title].filter(Boolean).join(", ");
        const points = rows.filter((row) => column in row).map((row) => ({ file, x: row.seconds, y: row[column], isExtreme: row.is_extreme }));
        this.#lines.set(name, [...(this.#lines.get(name) ?? []), ...points].sort((a, b) => a.x - b.x));
      }
    }
    this.#draw();
  }

  finish() {
    this.#hasEnded = true;
    this.element.classList.add("ended");
    this.#draw();
  }

  get #shown() {
    // A line of zeros is of something that the run does not do. On a fixed scale, as AU has, it is a stall.
    const lines = [...this.#lines].filter(([, points]) => points.some(({ y }) => y || this.top));
    return lines.map(([name, points], place) => ({ name, points, colour: COLOURS[place % COLOURS.length] }));
  }

  #draw() {
    const lines = this.#shown;
    this.element.hidden = !lines.length;
    if (!lines.length) return;
    const last = Math.max(...lines.map(({ points }) => points.at(-1).x));
    const top = this.top ?? roundUp(lines.flatMap(({ points }) => points).reduce((most, { y }) => Math.max(most, y), 0), this.base);
    this.#end = this.#hasEnded ? Math.ceil(last) : Math.max(last, LEAST_SECONDS);
    fill(this.plot, lines.map(({ points, colour }) => {
      // Each run or trial has a stroke of its own. A stroke begins with a step of no length, so that one point shows.
      const steps = thinned(points).map(({ file, x, y }, place, kept) => {
        const at = `${((1000 * x) / this.#end).toFixed(1)} ${(100 - (100 * y) / top).toFixed(1)}`;
        return kept[place - 1]?.file === file ? `L${at}` : `M${at}h0`;
      });
      return svg("path", { d: steps.join(""), stroke: `var(--${colour})` });
    }));
    this.scale.textContent = this.write(top);
    this.length.textContent = duration(this.#end);
    this.#tell();
  }

  // Shows the values that are nearest to a moment, or else the latest, or the medians once the job has ended.
  #tell(seconds) {
    const lines = this.#shown;
    const valueOf = (points) => {
      if (seconds !== undefined) return points.reduce((a, b) => (Math.abs(b.x - seconds) < Math.abs(a.x - seconds) ? b : a)).y;
      if (!this.#hasEnded) return points.at(-1).y;
      const regular = points.filter(({ isExtreme }) => !isExtreme);
      const values = (regular.length ? regular : points).map(({ y }) => y);
      return values.sort((a, b) => a - b)[values.length >> 1];
    };
    const needsNames = lines.length > 1 || lines[0].name !== String(Object.values(this.columns));
    fill(this.values, lines.map(({ name, points, colour }) => h("span", {}, h("b", {}, this.write(valueOf(points))), needsNames && h("i", { class: colour }, name))));
    this.when.textContent = seconds === undefined ? (this.#hasEnded ? "median" : "now") : `at ${duration(seconds)}`;
  }
}
