// The table of runs, and the sections that list what the shown runs hold.

const MOST_RUNS_NAMED = 4;

// The rows are made once. Filtering hides them, and sorting moves them.
const lines = data.runs.map((run, place) => {
  const cellOf = (key) => (figureOf(key) ? numberCell(digits(run.values[key])) : textCell(run.values[key]));
  const cells = data.columns.map(cellOf);
  const texts = cells.map((cell) => cell.textContent.toLowerCase());
  // A search for 10MiB finds 10 MiB.
  const words = [...texts, ...texts.map((text) => text.replaceAll(" ", ""))].join("\n");
  const className = run.values.status === "ok" ? "" : "unwell";
  const number = numberCell(place + 1, "faint");
  number.dataset.heading = "Run";
  for (const cell of cells) cell.classList.toggle("unset", cell.textContent === UNSET);
  return { run, place, words, cells, row: element("tr", { className }, number, ...cells) };
});
const runsBody = element("tbody", {}, ...lines.map((line) => line.row));
const runsHeadings = data.columns.map((key) => {
  const onclick = () => choose("sort", address().get("sort") === key ? `-${key}` : key);
  return element("th", { className: figureOf(key) ? "number" : "", scope: "col" }, element("button", { onclick }));
});
const numberHeading = element("th", { className: "number", scope: "col" }, "Run");
byId("runs").querySelector("table").append(element("thead", {}, element("tr", {}, numberHeading, ...runsHeadings)), runsBody);

let sortedBy = "";

// `sort` is a key, with a - before it for a descending order. Runs that lack the key come last.
function sortRows(sort) {
  if (sort === sortedBy) return;
  sortedBy = sort;
  const key = sort.replace(/^-/, "");
  const sign = key === sort ? 1 : -1;
  const column = data.columns.indexOf(key);
  runsHeadings.forEach((heading) => (heading.ariaSort = null));
  const sorted = [...lines];
  if (column >= 0) {
    runsHeadings[column].ariaSort = sign > 0 ? "ascending" : "descending";
    const places = new Map(data.order[key]?.map((value, place) => [value, value === UNSET ? null : place]));
    const rank = ({ run }) => (figureOf(key) ? run.values[key] : places.get(run.values[key]));
    sorted.sort((a, b) => (rank(a) === null) - (rank(b) === null) || sign * (rank(a) - rank(b)));
  }
  runsBody.replaceChildren(...sorted.map((line) => line.row));
}

function showRuns(runs, state) {
  const shown = new Set(runs);
  for (const line of lines) line.row.hidden = !shown.has(line.run);
  for (const [column, key] of data.columns.entries()) {
    const heading = runsHeadings[column];
    const isEmpty = runs.every((run) => run.values[key] === null || run.values[key] === UNSET);
    const hidden = isEmpty || (data.more.includes(key) && !state.has("more"));
    const title = titleOf(key, runs);
    if (heading.textContent !== title) {
      heading.firstChild.textContent = title;
      for (const line of lines) line.cells[column].dataset.heading = title;
    }
    if (heading.hidden !== hidden) for (const cell of [heading, ...lines.map((line) => line.cells[column])]) cell.hidden = hidden;
  }
  sortRows(state.get("sort") ?? "");
  byId("more").checked = state.has("more");
  byId("runs").querySelector(".scroll").hidden = !runs.length;
  byId("no-runs").hidden = runs.length > 0;
}

const shownLines = () => lines.filter((line) => !line.row.hidden);

function showNeighbours() {
  const rows = shownLines().flatMap(({ run, place }) =>
    run.slowdowns.map(([title, ...figures]) => [
      textCell(`${run.tenant}, run ${place + 1}`),
      textCell(title),
      ...figures.map((text) => numberCell(text)),
    ]),
  );
  fill(byId("neighbours").querySelector("table"), ["Tenant", "Figure", "Alone", "Together", "Slowdown"], rows);
  byId("neighbours").hidden = !rows.length;
}

function showWarnings() {
  const numbers = new Map(); // of the runs that have each warning
  for (const { run, place } of shownLines()) {
    for (const at of run.warnings) numbers.set(at, [...(numbers.get(at) ?? []), place + 1]);
  }
  const whose = (some) => (some.length > MOST_RUNS_NAMED ? plural(some.length, "run") : `run${some.length > 1 ? "s" : ""} ${some.join(", ")}`);
  const commonFirst = [...numbers].sort((a, b) => b[1].length - a[1].length);
  const items = commonFirst.map(([at, some]) => element("li", {}, `${data.warnings[at]} (${whose(some)})`));
  byId("warnings").querySelector("ul").replaceChildren(...items);
  byId("warnings").hidden = !items.length;
}

// A run's tables are made when they are first unfolded.
function checkpointsOf({ run, place }) {
  const summary = element("summary", {}, `Run ${place + 1}: ${run.values.path}`);
  const details = element("details", {}, summary);
  const unfold = () => {
    for (const { heading, rows, notes } of run.checkpoints) {
      const table = element("table", { className: "figures cards" });
      fill(table, heading, rows.map((row) => row.map(textCell)));
      details.append(scrolling(table), ...notes.map((text) => element("p", { className: "hint" }, text)));
    }
  };
  details.addEventListener("toggle", unfold, { once: true });
  return details;
}

const withCheckpoints = lines.filter((line) => line.run.checkpoints.length).map((line) => [line, checkpointsOf(line)]);
byId("each-checkpoint").append(...withCheckpoints.map(([, details]) => details));

function showCheckpoints() {
  for (const [line, details] of withCheckpoints) details.hidden = line.row.hidden;
  byId("each-checkpoint").hidden = withCheckpoints.every(([line]) => line.row.hidden);
}

// A run that failed may lack settings, so only the others count, unless all failed.
function showCommon(runs) {
  const judged = runs.filter((run) => run.values.status === "ok" || !data.anyEndedWell);
  const single = data.settings.map((key) => [key, ...valuesOf(judged, key)]).filter((pair) => pair.length === 2);
  const pairs = [...new Map([...data.common, ...single.filter(([, value]) => value !== UNSET)])].sort();
  const rows = pairs.map(([key, value]) => element("div", {}, element("dt", {}, key), element("dd", {}, value)));
  byId("common").querySelector("dl").replaceChildren(...rows);
  byId("common").hidden = !judged.length;
}
