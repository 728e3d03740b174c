// Draws charts in the theme's colours, and lets a mouse, a finger or the keyboard read them.

const PAPER_PIXELS = 690; // the width of `main` in print.css
const charts = new Map(); // Plotly's `data` and `layout`, by the element that shows them
const resolvedColours = new Map();
let onPaper = false;

// Plotly knows no CSS variables.
function resolved(colour) {
  if (!resolvedColours.has(colour)) {
    byId("spoken").style.color = colour;
    resolvedColours.set(colour, getComputedStyle(byId("spoken")).color);
  }
  return resolvedColours.get(colour);
}

function inThemeColours(chart) {
  const colours = (value) => (Array.isArray(value) ? value.map(resolved) : resolved(value));
  return JSON.parse(JSON.stringify(chart), (key, value) => (key.endsWith("color") ? colours(value) : value));
}

const numbersAlong = (traces) =>
  [...new Set(traces.flatMap((trace) => trace.x))].filter(Number.isFinite).sort((a, b) => a - b);

// A chart takes half of the paper, unless it is alone in its group. The browser lays out paper only after this has run.
function widthOf(place) {
  if (!onPaper) return place.clientWidth;
  return place.parentElement.matches(".charts > figure:not(:only-child)") ? (PAPER_PIXELS - 20) / 2 : PAPER_PIXELS;
}

function wholeLayout({ data, layout }, width) {
  const line = "var(--border)";
  const font = { family: getComputedStyle(document.body).fontFamily, size: onPaper ? 10 : 12 };
  const axis = (own) => ({
    gridcolor: "var(--rule)",
    linecolor: line,
    tickcolor: line,
    zeroline: false,
    automargin: true,
    exponentformat: "none",
    separatethousands: true,
    ...own,
    title: { font: { size: font.size }, standoff: 8, ...own?.title },
  });
  const along = numbersAlong(data);
  const ticks = ticksOf(layout.xaxis, layout.xaxis.range ?? [along[0], along.at(-1)], width);
  const spike = { spikecolor: line, spikethickness: -1, spikedash: "solid" };
  return {
    width,
    height: onPaper ? 170 : 200,
    font: { ...font, color: "var(--faint)" },
    paper_bgcolor: "var(--card)",
    plot_bgcolor: "var(--card)",
    modebar: { bgcolor: "var(--card)", color: "var(--faint)", activecolor: "var(--accent)" },
    hoverlabel: { bgcolor: "var(--card)", bordercolor: line, align: "left", font: { ...font, color: "var(--text)" } },
    showlegend: false,
    barmode: "stack",
    hovermode: "x unified",
    hoverdistance: -1,
    ...layout,
    margin: { l: 52, r: 24, t: 10, b: 30, ...layout.margin },
    xaxis: axis({ showgrid: false, showline: true, ticks: "outside", ...spike, ...ticks, ...layout.xaxis }),
    yaxis: axis({ rangemode: "tozero", ticklabelstandoff: 6, fixedrange: true, ...layout.yaxis }),
  };
}

function render(place) {
  const chart = charts.get(place);
  const isNew = !place.layout;
  const { data, layout } = inThemeColours({ data: chart.data, layout: wholeLayout(chart, widthOf(place)) });
  const hasMouse = matchMedia("(hover: hover)").matches;
  const done = Plotly.react(place, data, layout, {
    displaylogo: false,
    typesetMath: false,
    showTips: false,
    showAxisRangeEntryBoxes: false,
    doubleClick: false,
    displayModeBar: hasMouse && "hover",
    modeBarButtons: [["toImage", { name: "Zoom out", icon: Plotly.Icons.home, click: render }]],
  });
  if (isNew) listen(place);
  return done;
}

function draw(place, chart) {
  charts.set(place, chart);
  return render(place);
}

function redrawAll() {
  resolvedColours.clear();
  for (const place of charts.keys()) if (place.clientWidth) render(place);
}

// Such a chart gives one point's value at a time, and zooms along its values. Any other zooms along its horizontal axis.
const hasLoosePoints = (place) => place.layout.hovermode === "closest";

// Show a stretch of the horizontal axis, with its own ticks and height. It keeps two points, so that it has values.
function zoom(place, low, high) {
  const { xaxis, width } = place.layout;
  const along = numbersAlong(place.data);
  if (low <= along[0] && high >= along.at(-1)) return render(place);
  const middle = (low + high) / 2;
  const nearest = along.toSorted((a, b) => Math.abs(a - middle) - Math.abs(b - middle)).slice(0, 2);
  const room = Math.abs(nearest[0] - nearest.at(-1)) / 2;
  const range = [Math.min(low, Math.min(...nearest) - room), Math.max(high, Math.max(...nearest) + room)];
  const heights = new Map();
  for (const trace of place.data) {
    const join = trace.type === "bar" || trace.stackgroup ? (a, b) => a + b : Math.max;
    for (const [at, x] of trace.x.entries()) {
      if (x >= range[0] && x <= range[1]) heights.set(x, join(heights.get(x) ?? 0, trace.y[at] ?? 0));
    }
  }
  const settings = Object.entries({ range, ...ticksOf(xaxis, range, width) });
  const changes = Object.fromEntries(settings.map(([name, value]) => [`xaxis.${name}`, value]));
  return Plotly.relayout(place, { ...changes, "yaxis.range": [0, 1.08 * Math.max(...heights.values()) || 1] });
}

// What the arrow keys step through, in the form that Plotly.Fx.hover takes.
function stops(place) {
  const { xaxis } = place.layout;
  if (hasLoosePoints(place)) {
    return place.data.flatMap((trace, curveNumber) => trace.x.map((_, pointNumber) => [{ curveNumber, pointNumber }]));
  }
  const along = xaxis.type === "category" ? [...place.data[0].x.keys()] : numbersAlong(place.data);
  return along.filter((x) => x >= xaxis.range[0] && x <= xaxis.range[1]).map((xval) => ({ xval }));
}

function zoomAround(place, stop, factor) {
  const letter = ["x", "y"].find((name) => !place.layout[`${name}axis`].fixedrange);
  if (!letter || factor === Infinity) return render(place);
  const [low, high] = place.layout[`${letter}axis`].range;
  const pointed = stop && (stop.xval ?? place.data[stop[0].curveNumber][letter][stop[0].pointNumber]);
  const range = [-1, 1].map((side) => (pointed ?? (low + high) / 2) + (side * factor * (high - low)) / 2);
  return hasLoosePoints(place) ? Plotly.relayout(place, `${letter}axis.range`, range) : zoom(place, ...range);
}

function listenToKeys(place) {
  let at = -1;
  place.tabIndex = 0;
  place.addEventListener("blur", () => Plotly.Fx.unhover(place));
  place.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || !place.layout.hovermode) return;
    const each = stops(place);
    const next = { ArrowRight: at + 1, ArrowLeft: at - 1, Home: 0, End: each.length - 1 }[event.key];
    const factor = { "+": 0.5, "=": 0.5, "-": 2, Escape: Infinity }[event.key];
    if (next !== undefined) {
      event.preventDefault();
      at = Math.max(0, Math.min(next, each.length - 1));
      Plotly.Fx.unhover(place);
      Plotly.Fx.hover(place, each[at]);
      byId("spoken").textContent = all(".hoverlayer text", place).map((text) => text.textContent).join(", ");
    } else if (factor) {
      zoomAround(place, each[at], factor);
      if (!hasLoosePoints(place)) at = -1;
    }
  });
}

const resizes = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    if (!onPaper && target.clientWidth && target.clientWidth !== target.layout.width) render(target);
  }
});

// Plotly would take a swipe for a zoom, so it never learns of a touch. The page scrolls, and a tap shows the values.
function listenToTouches(place) {
  let tapped = false;
  place.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  place.addEventListener("pointerup", ({ pointerType, clientX, clientY }) => {
    tapped = pointerType === "touch"; // A swipe ends in pointercancel.
    if (!tapped) return;
    const { left, top } = place.querySelector(".nsewdrag").getBoundingClientRect();
    for (const other of charts.keys()) if (other.layout) Plotly.Fx.unhover(other);
    Plotly.Fx.hover(place, { xpx: clientX - left, ypx: clientY - top });
  });
  place.addEventListener("touchend", (event) => {
    if (tapped && event.cancelable) event.preventDefault(); // The click that would follow takes the values away.
    tapped = false;
  });
}

function listen(place) {
  listenToTouches(place);
  place.on("plotly_doubleclick", () => render(place));
  place.on("plotly_relayout", (changes) => {
    const dragged = "xaxis.range[0]" in changes || "xaxis.range[1]" in changes;
    if (dragged && !hasLoosePoints(place)) zoom(place, ...place.layout.xaxis.range);
  });
  listenToKeys(place);
  resizes.observe(place);
}

// Each of these figures holds its chart as JSON.
async function drawFigures() {
  const places = all("figure > script + .plot");
  for (const place of places) charts.set(place, JSON.parse(place.previousElementSibling.textContent));
  for (const place of places) {
    await render(place);
    await new Promise((done) => setTimeout(done)); // The top of the page shows while the rest is drawn.
  }
  document.body.ariaBusy = false;
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redrawAll);
