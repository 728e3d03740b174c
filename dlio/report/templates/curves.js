// "Scaling": the figure along one setting, as a chart and a table.

const COLOURS = ["blue", "orange", "green", "purple", "pink", "gold", "cyan", "grey"].map((name) => `var(--${name})`);
const COUNTS = ["accelerators", "ranks", "hosts"];
const MOST_NAMES_DRAWN = 20;
const MOST_BARS = 32;
const MOST_TICKS = 12;
const TICK_LETTERS = 20;

// On a phone, the table would put the runs many screens further down.
byId("curves").querySelector("details").open = matchMedia("(min-width: 601px)").matches;

const numbersOf = (key) => data.numbers[key] ?? {};
const swatch = (place) => element("i", { className: "swatch", style: `color: ${COLOURS[place] ?? "transparent"}` });

function chosenAxis(runs, state) {
  const varied = data.axes.filter(({ key }) => valuesOf(runs, key).length > 1);
  const withCurves = varied.filter(({ key, by }) => grouped(runs, [key, ...by]).length > grouped(runs, by).length);
  const axis =
    varied.find(({ key }) => key === state.get("axis")) ??
    withCurves.find(({ key }) => COUNTS.includes(key)) ??
    withCurves.find(({ key }) => key in data.numbers) ??
    withCurves[0] ??
    varied[0];
  fillMenu(byId("axis"), varied.map(({ key }) => [key, data.titles[key]]), axis?.key);
  return axis;
}

// Return what is the same in a trace whichever way it is drawn, for points in the order in which they are drawn.
function traceParts(points, keys, figure, colour) {
  const setting = (point, key) => label(`${data.titles[key]}: ${inWords(point.values[key])}`, 32);
  const value = (point) => {
    const repeats = point.measured.length > 1 ? `, the mean of ${point.measured.length}` : "";
    return `<b>${digits(point.mean)} ${label(figure.unit)}</b>${repeats}`;
  };
  const whiskers = {
    visible: points.some((point) => point.measured.length > 1),
    array: points.map((point) => Math.max(...point.measured) - point.mean),
    arrayminus: points.map((point) => point.mean - Math.min(...point.measured)),
    thickness: 1,
  };
  const hovertext = points.map((point) => [value(point), ...keys.map((key) => setting(point, key))].join("<br>"));
  return { means: points.map((point) => point.mean), whiskers, hovertext, hoverinfo: "text", marker: { color: colour, size: 7 } };
}

function overNumbers(curves, values, axis, keys, figure) {
  const numberOf = (value) => numbersOf(axis.key)[value];
  const traces = curves.map((points, place) => {
    const along = points.toSorted((a, b) => numberOf(a.values[axis.key]) - numberOf(b.values[axis.key]));
    const { means, whiskers, ...rest } = traceParts(along, keys, figure, COLOURS[place]);
    const x = along.map((point) => numberOf(point.values[axis.key]));
    return { ...rest, x, y: means, error_y: whiskers, mode: "lines+markers" };
  });
  const scales = COUNTS.includes(axis.key) && figure.key.endsWith("per_second");
  if (scales) {
    const [{ x, y }] = traces;
    const ideal = x.map((count) => (y[0] * count) / x[0]);
    const hovertext = ideal.map((rate) => `<b>${digits(rate)} ${label(figure.unit)}</b><br>if it scaled linearly`);
    const line = { color: "var(--grey)", dash: "dash", width: 1 };
    traces.push({ x, y: ideal, mode: "lines", line, hovertext, hoverinfo: "text" });
  }
  const numbers = values.map(numberOf);
  const logarithmic = !scales && numbers[0] > 0 && numbers.length > 2 && numbers.at(-1) >= 8 * numbers[0];
  const positions = logarithmic ? numbers.map(Math.log) : numbers;
  // A value gets a tick unless its label would run into the one before.
  const leastGap = (positions.at(-1) - positions[0]) / MOST_TICKS;
  const ticked = [0];
  for (const [place, at] of positions.entries()) if (at - positions[ticked.at(-1)] >= leastGap) ticked.push(place);
  const xaxis = {
    title: { text: label(data.titles[axis.key]) },
    type: logarithmic ? "log" : "linear",
    tickvals: ticked.map((place) => numbers[place]),
    ticktext: ticked.map((place) => label(values[place])),
  };
  const note = scales && "The dashed line is the best row, if it scaled linearly.";
  return { traces, note, layout: { height: 320, xaxis, yaxis: {} }, valueAxis: "yaxis" };
}

// Names are written along the left, where they have room on any screen.
function overNames(curves, values, axis, keys, figure) {
  const byMerit = curves.flat().sort((a, b) => figure.sign * (b.mean - a.mean));
  const drawn = new Set(byMerit.map((point) => point.values[axis.key]));
  const best = [...drawn].slice(0, MOST_NAMES_DRAWN);
  const names = values.filter((value) => best.includes(value));
  const asBars = names.length * curves.length <= MOST_BARS;
  const traces = curves.map((points, place) => {
    const along = points.filter((point) => names.includes(point.values[axis.key]));
    const { means, whiskers, ...rest } = traceParts(along, keys, figure, COLOURS[place]);
    const y = along.map((point) => names.indexOf(point.values[axis.key]));
    const kind = asBars ? { type: "bar", orientation: "h" } : { mode: "markers" };
    return { ...rest, ...kind, x: means, y, error_x: { ...whiskers, color: "var(--faint)" } };
  });
  const ticktext = names.map((name) => label(inWords(name), TICK_LETTERS));
  const lines = Math.max(...ticktext.map((text) => text.split("<br>").length));
  const rowPixels = Math.max(8 + 16 * lines, asBars ? 14 + 14 * curves.length : 0);
  const layout = {
    height: 70 + names.length * rowPixels,
    xaxis: { showgrid: true, rangemode: "tozero" },
    yaxis: { tickvals: [...names.keys()], ticktext, range: [names.length - 0.5, -0.5], showgrid: !asBars },
  };
  const note = drawn.size > names.length && `The chart has the best ${names.length} of ${drawn.size} values.`;
  return { traces, note, layout, valueAxis: "xaxis" };
}

function fillCurvesTable(curves, values, axis, by) {
  const rows = curves.map((points, place) => {
    const cells = values.map((value) => {
      const point = points.find((one) => one.values[axis.key] === value);
      return numberCell(point ? meanOf(point) : UNSET, point === points[0] && points.length > 1 ? "best" : "");
    });
    return [element("td", {}, swatch(place), ` ${place + 1}`), ...by.map((key) => textCell(points[0].values[key])), ...cells];
  });
  const heading = (value) => (value in numbersOf(axis.key) ? `${data.titles[axis.key]} ${value}` : inWords(value));
  fill(byId("curves").querySelector("table"), ["Row", ...by.map((key) => data.titles[key]), ...values.map(heading)], rows);
}

function fillLegend(curves, by) {
  const keys = by.filter((key) => data.workloadKeys.includes(key) || valuesOf(curves.flat(), key).length > 1);
  const name = ([point]) => keys.map((key) => inWords(point.values[key])).join(" \u00b7 ");
  const entries = curves.map((points, place) => element("span", {}, swatch(place), ` ${name(points)}`));
  byId("legend").replaceChildren(element("b", {}, keys.map((key) => data.titles[key]).join(" \u00b7 ")), ...entries);
  byId("legend").hidden = !keys.length;
}

function showCurves(runs, figure, state) {
  const axis = chosenAxis(runs, state);
  byId("curves").hidden = !axis;
  if (!axis) return;
  const curves = curvesOf(runs, axis, figure).sort((a, b) => figure.sign * (b[0].mean - a[0].mean));
  const values = valuesOf(runs, axis.key);
  const by = axis.by.filter((key) => data.workloadKeys.includes(key) || valuesOf(runs, key).length > 1);
  fillCurvesTable(curves, values, axis, by);

  const over = values.every((value) => Object.hasOwn(numbersOf(axis.key), value)) ? overNumbers : overNames;
  const drawn = curves.slice(0, COLOURS.length);
  const { traces, note, layout, valueAxis } = over(drawn, values, axis, [axis.key, ...by], figure);
  fillLegend(drawn, by);
  layout[valueAxis].title = { text: label(titleOf(figure.key, runs), 32) };
  for (const name of ["xaxis", "yaxis"]) layout[name].fixedrange = name !== valueAxis;
  const notes = [
    curves.length > drawn.length && `The best ${drawn.length} of ${curves.length} rows are drawn.`,
    runs.length > curves.flat().length && "Whiskers span the repeats, and (n) marks the mean of n.",
    note,
  ];
  byId("curves-notes").textContent = notes.filter(Boolean).join(" ");
  byId("also").textContent = axis.also && `Along a curve, this also changes: ${axis.also}.`;
  byId("axis-printed").textContent = data.titles[axis.key];
  return draw(byId("chart"), { data: traces, layout: { ...layout, barmode: "group", hovermode: "closest" } });
}
