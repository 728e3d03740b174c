const COLOURS = ["#2f6fd0", "#e0702b", "#2a9d78", "#8a63c9", "#d14a72", "#b8930f", "#22a3c4", "#6b7480"];
const COUNTS = ["accelerators", "ranks", "hosts"];
const MODEL = "model.name";
const MOST_OPTIONS = 100;
const MOST_CURVES_LISTED = 200;

const collator = new Intl.Collator("en", { numeric: true });
const twoDecimals = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
const isFigure = (key) => data.figures.some((figure) => figure.key === key);
const spell = (value) => (value === null ? "-" : String(value));
const digits = (value) =>
  value === null ? "-" : value && Math.abs(value) < 0.1 ? value.toPrecision(3) : twoDecimals.format(value);
const order = (a, b) =>
  typeof a === "number" && typeof b === "number" ? a - b : collator.compare(spell(a), spell(b));
const valuesOf = (runs, key) => [...new Set(runs.map((run) => run[key]))].sort(order);
// Plotly reads a label as markup. Everywhere else, users' text enters the page as a text node.
const label = (value) => spell(value).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const textCell = (value) => element("td", { title: spell(value).length > 30 ? value : "" }, spell(value));
const numberCell = (text, more = "") => element("td", { className: `number ${more}` }, text);

function fill(section, headings, rows) {
  const heads = headings.map((text, at) => {
    const className = rows[0]?.[at].classList.contains("number") ? "number" : "";
    return element("th", { className }, text);
  });
  const body = element("tbody", {}, ...rows.map((cells) => element("tr", {}, ...cells)));
  byId(section).querySelector("table").replaceChildren(element("thead", {}, element("tr", {}, ...heads)), body);
  byId(section).hidden = !rows.length;
}

function grouped(runs, keys) {
  const groups = new Map();
  for (const run of runs) {
    const name = JSON.stringify(keys.map((key) => run[key]));
    groups.has(name) ? groups.get(name).push(run) : groups.set(name, [run]);
  }
  return [...groups.values()];
}

// One point for each set of repeats, the best first.
function ranked(runs, keys, figure) {
  const points = grouped(runs, keys).map((repeats) => {
    const values = repeats.map((run) => run[figure.key]);
    const mean = values.reduce((a, b) => a + b) / values.length;
    return { run: repeats[0], count: values.length, mean, least: Math.min(...values), most: Math.max(...values) };
  });
  return points.sort((a, b) => figure.sign * (b.mean - a.mean));
}

const curvesOf = (runs, axis, figure) => grouped(runs, axis.by).map((group) => ranked(group, [axis.key], figure));
const meanOf = (point) => digits(point.mean) + (point.count > 1 ? ` (${point.count})` : "");

function showChoices(runs, figure) {
  const worths = [];
  for (const axis of data.axes.filter((one) => one.key !== MODEL)) {
    const curves = curvesOf(runs, axis, figure).filter((points) => points.length > 1);
    const choices = valuesOf(runs, axis.key).map((value) => {
      const own = (point) => point.run[axis.key] === value;
      const met = curves.filter((points) => points.some(own));
      const gains = met.map((points) => (points.find(own).mean / points.findLast((one) => !own(one)).mean) ** figure.sign);
      const known = gains.filter(Number.isFinite).sort(order);
      const gain = (known[known.length >> 1] + known[(known.length - 1) >> 1]) / 2;
      const wins = met.filter((points) => points.find(own).mean === points[0].mean).length;
      return { axis, value, gain, wins, met: met.length };
    });
    const [best] = choices.filter((choice) => choice.gain).sort((a, b) => b.wins - a.wins || b.gain - a.gain);
    if (best) worths.push(best);
  }
  const rows = worths.sort((a, b) => b.gain - a.gain).map(({ axis, value, gain, wins, met }) => [
    textCell(data.titles[axis.key] + (axis.also && `, with ${axis.also}`)),
    numberCell(`${gain.toFixed(2)}×`, "best"),
    textCell(value),
    numberCell(`${wins} of ${met}`),
  ]);
  fill("choices", ["Setting", "Gain", "Best value", "Best in"], rows);
}

function showBest(runs, figure) {
  const models = grouped(runs, [MODEL]).map((group) => ranked(group, data.unlike, figure));
  const best = models.length === 1 ? models[0].slice(0, 5) : models.map((points) => points[0]);
  const keys = data.unlike.filter((key) => key !== MODEL);
  const first = data.unlike.filter((key) => key === MODEL);
  const cells = (point, some) => some.map((key) => textCell(point.run[key]));
  const rows = best.map((point) => [...cells(point, first), numberCell(meanOf(point), "best"), ...cells(point, keys)]);
  fill("best", [...first, figure.key, ...keys].map((key) => data.titles[key]), rows);
}

function trace(points, place, axis, x) {
  const along = points.toSorted((a, b) => order(a.run[axis.key], b.run[axis.key]));
  const name = axis.by.map((key) => `${label(data.titles[key])}: ${label(points[0].run[key])}<br>`).join("");
  return {
    x: along.map((point) => x(point.run[axis.key])),
    y: along.map((point) => point.mean),
    error_y: {
      visible: along.some((point) => point.count > 1),
      array: along.map((point) => point.most - point.mean),
      arrayminus: along.map((point) => point.mean - point.least),
      thickness: 1,
    },
    hovertext: along.map((point) => `${name}<b>${meanOf(point)}</b>`),
    hoverinfo: "text",
    mode: "lines+markers",
    marker: { color: COLOURS[place], size: 7 },
  };
}

function showCurves(runs, figure) {
  const axis = data.axes[byId("axis").selectedIndex];
  const all = axis ? curvesOf(runs, axis, figure) : [];
  if (!all.length) return fill("curves", [], []);
  const curves = all.sort((a, b) => figure.sign * (b[0].mean - a[0].mean)).slice(0, MOST_CURVES_LISTED);
  const values = valuesOf(runs, axis.key);
  const by = axis.by.filter((key) => valuesOf(runs, key).length > 1);
  const heading = (value) => (typeof value === "number" ? `${data.titles[axis.key]} ${value}` : spell(value));
  const rows = curves.map((points, place) => [
    element("td", {}, element("i", { className: "swatch", style: `background: ${COLOURS[place] ?? "none"}` })),
    ...by.map((key) => textCell(points[0].run[key])),
    ...values.map((value) => {
      const point = points.find((one) => one.run[axis.key] === value);
      return numberCell(point ? meanOf(point) : "-", point === points[0] && points.length > 1 ? "best" : "");
    }),
  ]);
  fill("curves", ["", ...by.map((key) => data.titles[key]), ...values.map(heading)], rows);
  const notes = [
    axis.also && `Along a curve, this also changes: ${axis.also}.`,
    all.length > curves.length && `These are the best ${curves.length} of ${all.length} rows. Filter to see the others.`,
  ];
  byId("also").textContent = notes.filter(Boolean).join(" ");

  const numeric = values.every((value) => typeof value === "number");
  const x = (value) => (numeric ? value : values.indexOf(value));
  const traces = curves.slice(0, COLOURS.length).map((points, place) => ({
    ...trace(points, place, axis, x),
    type: numeric ? "scatter" : "bar",
  }));
  const scales = numeric && COUNTS.includes(axis.key) && figure.key.endsWith("per_second");
  if (scales) {
    const ideal = traces[0].x.map((count) => (traces[0].y[0] * count) / traces[0].x[0]);
    const line = { color: "#aab2bd", dash: "dash", width: 1 };
    traces.push({ name: "The best row, if it scaled linearly", x: traces[0].x, y: ideal, mode: "lines", line });
  }
  traces.forEach((one, place) => (one.showlegend = scales && place === traces.length - 1));
  const logarithmic = numeric && !scales && values[0] > 0 && values.length > 2 && values.at(-1) >= 8 * values[0];
  const ticks = numeric && values.length > 16 ? {} : { tickvals: values.map(x), ticktext: values.map(label) };
  return draw(byId("chart"), traces, {
    height: 340,
    barmode: "group",
    hovermode: "closest",
    showlegend: scales,
    xaxis: { title: { text: label(data.titles[axis.key]) }, type: logarithmic ? "log" : "linear", ...ticks },
    yaxis: { title: { text: label(data.titles[figure.key]) } },
  });
}

const markExtra = (cell, place) => cell.classList.toggle("extra", data.more.includes(data.columns[place]));

// The rows of the table of runs are made once. Filtering hides them, and sorting moves them.
const lines = data.runs.map((run) => {
  const cells = data.columns.map((key) => (isFigure(key) ? numberCell(digits(run[key])) : textCell(run[key])));
  cells.forEach(markExtra);
  const words = cells.map((cell) => cell.textContent.toLowerCase()).join("\n");
  return { run, words, row: element("tr", { className: run.status === "ok" ? "" : "unwell" }, ...cells) };
});
const body = element("tbody", {}, ...lines.map((line) => line.row));
const headings = data.columns.map((key) => {
  const button = element("button", { onclick: () => sortBy(key) }, data.titles[key]);
  return element("th", { className: isFigure(key) ? "number" : "" }, button);
});
headings.forEach(markExtra);
byId("runs").querySelector("table").append(element("thead", {}, element("tr", {}, ...headings)), body);

function sortBy(key) {
  const heading = headings[data.columns.indexOf(key)];
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  headings.forEach((one) => (one.ariaSort = null));
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  lines.sort(({ run: a }, { run: b }) => (a[key] === null) - (b[key] === null) || sign * order(a[key], b[key]));
  body.replaceChildren(...lines.map((line) => line.row));
}

const option = (text) => element("option", {}, text);
const filters = data.filters
  .map((key) => ({ key, values: valuesOf(data.runs, key) }))
  .filter(({ values }) => values.length > 1 && values.length <= MOST_OPTIONS);
for (const filter of filters) {
  filter.select = element("select", { name: filter.key }, ...["All", ...filter.values.map(spell)].map(option));
  byId("filters").append(element("label", {}, data.titles[filter.key], filter.select));
}
byId("figure").append(...data.figures.map(({ key }) => option(data.titles[key])));
byId("axis").append(...data.axes.map(({ key }) => option(data.titles[key])));
const firstNumeric = data.axes.findIndex(({ key }) => data.runs.some((run) => typeof run[key] === "number"));
byId("axis").selectedIndex = Math.max(0, firstNumeric);

async function update() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const chosen = filters.filter(({ select }) => select.selectedIndex > 0);
  for (const line of lines) {
    const passes = ({ key, values, select }) => line.run[key] === values[select.selectedIndex - 1];
    line.row.hidden = !chosen.every(passes) || !words.every((word) => line.words.includes(word));
  }
  const runs = lines.filter((line) => !line.row.hidden).map((line) => line.run);
  byId("count").textContent = `${runs.length.toLocaleString("en")} of ${lines.length.toLocaleString("en")}`;
  const figure = data.figures[byId("figure").selectedIndex] ?? { key: "" };
  const measured = runs.filter((run) => run.status === "ok" && typeof run[figure.key] === "number");
  showChoices(measured, figure);
  showBest(measured, figure);
  await showCurves(measured, figure);
  document.body.ariaBusy = false;
}

for (const id of ["filters", "axis"]) byId(id).addEventListener("input", update);
update();
