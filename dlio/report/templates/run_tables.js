// What the parts of the page of many runs share. A run holds its settings as text, and its figures as numbers.

const data = JSON.parse(byId("runs-data").textContent);
const UNSET = "-";
const LONGEST_UNBROKEN = 24; // letters of a cell that never wraps

const twoDecimals = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
const digits = (value) =>
  value === null ? UNSET : value && Math.abs(value) < 0.1 ? value.toPrecision(3) : twoDecimals.format(value);
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const inWords = (value) => (value === UNSET ? "not set" : value);
const figureOf = (key) => data.figures.find((figure) => figure.key === key);

function valuesOf(runs, key) {
  const found = new Set(runs.map((run) => run.values[key]));
  return data.order[key].filter((value) => found.has(value));
}

// A figure's title says so if it rests on checkpoints that did not wait for the storage.
function titleOf(key, runs) {
  if (!figureOf(key)?.needsDurability) return data.titles[key];
  const marks = runs.filter((run) => run.values[key] !== null).map((run) => run.durable);
  if (!marks.includes(false)) return data.titles[key];
  return `${data.titles[key]}, ${marks.includes(true) ? "partly " : ""}not durable`;
}

const textCell = (text) => element("td", { className: text.length > LONGEST_UNBROKEN ? "long" : "" }, text);
const numberCell = (text, more = "") => element("td", { className: `number ${more}` }, text);

function fill(table, headings, rows) {
  const heads = headings.map((text, column) => {
    const className = rows[0]?.[column].classList.contains("number") ? "number" : "";
    return element("th", { className, scope: "col" }, text);
  });
  for (const cells of rows) cells.forEach((cell, column) => (cell.dataset.heading = headings[column]));
  const body = element("tbody", {}, ...rows.map((cells) => element("tr", {}, ...cells)));
  table.replaceChildren(element("thead", {}, element("tr", {}, ...heads)), body);
}

const scrolling = (table) => element("div", { className: "scroll", tabIndex: 0 }, table);

// `choices` are pairs of a value and its text.
function fillMenu(menu, choices, chosen) {
  menu.replaceChildren(...choices.map(([value, text]) => element("option", { value }, text)));
  menu.value = chosen;
}

function grouped(runs, keys) {
  const groups = new Map();
  for (const run of runs) {
    const name = JSON.stringify(keys.map((key) => run.values[key]));
    if (!groups.has(name)) groups.set(name, []);
    groups.get(name).push(run);
  }
  return [...groups.values()];
}

// Return a point for each set of repeats, the best first.
function ranked(runs, keys, figure) {
  const points = grouped(runs, keys).map((repeats) => {
    const measured = repeats.map((run) => run.values[figure.key]);
    return { values: repeats[0].values, measured, mean: mean(measured) };
  });
  return points.sort((a, b) => figure.sign * (b.mean - a.mean));
}

// A curve holds the points of runs that differ only along the axis.
const curvesOf = (runs, axis, figure) => grouped(runs, axis.by).map((group) => ranked(group, [axis.key], figure));
const meanOf = (point) => digits(point.mean) + (point.measured.length > 1 ? ` (${point.measured.length})` : "");
