// The list of results: search, sort, choose and label. The search and the order are kept in the address.

import { about, address, download, get, go, post } from "./api.js";
import { ask, badge, button, card, fill, h, heading, hint, labelled, option, textInput, warningList } from "./dom.js";
import { figureText, outcomeOf } from "./outcome.js";
import { date, plural } from "./units.js";

const PAGE_ROWS = 100;
const KINDS = { run: "Runs", sweep: "Sweeps", capacity: "Capacity searches", mix: "Mixes", other: "Other tools' runs" };
const KIND_NAMES = { sweep: "Sweep", capacity: "Capacity", mix: "Mix" };
// A column shows the first of its figures that a result has.
const FIGURE_COLUMNS = {
  Throughput: ["train.samples_per_second", "kv_cache.requests_per_second"],
  AU: ["train.au_percent"],
  Bandwidth: ["io.bytes_per_second", "kv_cache.read_bytes_per_second", "model_load.bytes_per_second", "replay.read_bytes_per_second", "checkpoint.write_bytes_per_second", "checkpoint.read_bytes_per_second"],
};
const NAMES = new Intl.Collator("en", { numeric: true });

const labelTexts = (row) => Object.entries(row.labels ?? {}).map(([name, text]) => `${name}=${text}`);
const figureKey = (row, column) => FIGURE_COLUMNS[column].find((key) => key in (row.figures ?? {}));
export const shortPath = (path) => path.replace(/\/(result|capacity|mix)\.json$/, "");

function valueOf(row, column) {
  if (column in FIGURE_COLUMNS) return row.figures?.[figureKey(row, column)];
  return { Result: row.path, Verdict: outcomeOf(row)[0], Started: row.started }[column];
}

// A word with "=" must match to its end, so that read_threads=1 does not find 16.
function matches(row, words) {
  row.searched ??= ` ${[row.path, row.kind, row.status, row.about, outcomeOf(row)[0], row.keys, ...labelTexts(row)].join(" ")} `.toLowerCase();
  return words.every((word) => row.searched.includes(/=./.test(word) ? `${word} ` : word));
}

function askForLabels(rows) {
  const shared = Object.entries(rows[0].labels ?? {}).filter(([name, text]) => rows.every((row) => row.labels?.[name] === text));
  const kept = shared.map(([name, text]) => [name, textInput({ value: text }), text]);
  const name = textInput({ placeholder: "firmware", required: !kept.length });
  const value = textInput({ placeholder: "4.10" });
  const content = [
    hint("A label marks what dlio cannot see. It is stored in the result, so reports at the terminal know it too."),
    kept.map(([text, input]) => labelled(`${text} (empty it to remove it)`, input)),
    h("div", { class: "row" }, labelled("Name", name), labelled("Value", value)),
  ];
  return ask(`Label ${plural(rows.length, "result")}`, content, "Save", () => {
    if (value.value && !name.value) throw new Error("Give the label a name.");
    const labels = Object.fromEntries(kept.filter(([, input, before]) => input.value !== before).map(([text, input]) => [text, input.value.trim()]));
    if (name.value) labels[name.value.trim()] = value.value.trim();
    return post("labels", { paths: rows.map((row) => row.path), labels });
  });
}

export async function resultsScreen(main, query, signal) {
  let { results, warnings } = await get("results", signal);
  const state = { search: "", kind: "", sort: "Started", order: "descending", ...Object.fromEntries(query) };
  const chosen = new Set(); // It outlives a search, so that two results can be found one after the other.
  let shown = [];
  let most = PAGE_ROWS;

  const search = textInput({ type: "search", value: state.search, "aria-label": "Search the results", placeholder: "Search names, labels and keys, such as read_threads=4" });
  const kind = h("select", { "aria-label": "Kind" }, option("", "All kinds"), Object.entries(KINDS).map((entry) => option(...entry)));
  kind.value = state.kind;
  const all = h("input", { type: "checkbox", "aria-label": "Choose all that match" });
  const body = h("tbody");
  const count = h("span", { class: "faint", role: "status" });
  const more = button("Show more", () => {
    most += 5 * PAGE_ROWS;
    update();
  });
  const paths = () => [...chosen];
  const label = async () => {
    if (!(await askForLabels(results.filter((row) => chosen.has(row.path))))) return;
    ({ results } = await get("results", signal));
    update();
  };
  const compare = () => {
    const [a, b] = results.filter((row) => chosen.has(row.path)).reverse(); // The older one is the baseline.
    go("compare", { a: a.path, b: b.path });
  };
  const clear = () => {
    chosen.clear();
    update();
  };
  const actions = {
    clear: button("Choose none", clear, "quiet"),
    open: button("Open", () => go("report", paths().map((path) => ["path", path]))),
    compare: button("Compare", compare),
    label: button("Label", label),
    html: button("Download HTML", () => download(paths(), "html")),
    csv: button("Download CSV", () => download(paths(), "csv")),
  };

  function showChoice() {
    for (const [name, element] of Object.entries(actions)) element.disabled = name === "compare" ? chosen.size !== 2 : !chosen.size;
    all.checked = shown.length > 0 && shown.every((row) => chosen.has(row.path));
    const found = shown.length < results.length ? `${shown.length.toLocaleString("en")} of ${plural(results.length, "result")}` : plural(results.length, "result");
    count.textContent = chosen.size ? `${found}, ${chosen.size} chosen` : `${found}. Choose two to compare them.`;
  }

  function line(row) {
    const box = h("input", { type: "checkbox", "aria-label": `Choose ${row.path}`, checked: chosen.has(row.path) });
    box.addEventListener("change", () => {
      chosen[box.checked ? "add" : "delete"](row.path);
      showChoice();
    });
    const link = h("a", { href: address("report", { path: row.path }) }, shortPath(row.path));
    const details = h("p", { class: "hint" }, [KIND_NAMES[row.kind], row.about].filter(Boolean).join(" · "), labelTexts(row).map((text) => [" ", badge(text, "label")]));
    const figures = Object.keys(FIGURE_COLUMNS).map((column) => {
      const key = figureKey(row, column);
      return h("td", { class: "number", "data-title": column, title: key && about.figures[key].title }, key && figureText(key, row.figures[key]));
    });
    const verdict = h("td", { title: row.text }, badge(...outcomeOf(row)), [row.bound_text, row.caution].filter(Boolean).map(hint));
    return h("tr", {}, h("td", {}, box), h("td", {}, link, details), verdict, figures, h("td", { class: "faint" }, date(row.started)));
  }

  const headings = ["Result", "Verdict", ...Object.keys(FIGURE_COLUMNS), "Started"].map((column) => {
    const sort = () => {
      state.order = state.sort === column && state.order === "descending" ? "ascending" : "descending";
      state.sort = column;
      update();
    };
    return h("th", { scope: "col", class: column in FIGURE_COLUMNS && "number" }, button(column, sort));
  });

  function inOrder(a, b) {
    const [first, second] = [a, b].map((row) => valueOf(row, state.sort));
    if (first === undefined || second === undefined) return (first === undefined) - (second === undefined);
    const difference = typeof first === "number" ? first - second : NAMES.compare(first, second);
    return state.order === "ascending" ? difference : -difference;
  }

  function update() {
    Object.assign(state, { search: search.value, kind: kind.value });
    const words = state.search.toLowerCase().split(/\s+/);
    shown = results.filter((row) => (!state.kind || row.kind === state.kind) && matches(row, words)).sort(inOrder);
    fill(body, shown.slice(0, most).map(line));
    for (const cell of headings) cell.ariaSort = cell.textContent === state.sort ? state.order : null;
    more.hidden = shown.length <= most;
    history.replaceState(null, "", address("results", Object.entries(state).filter(([, value]) => value)));
    showChoice();
  }

  search.addEventListener("input", update);
  kind.addEventListener("input", update);
  all.addEventListener("change", () => {
    for (const row of shown) chosen[all.checked ? "add" : "delete"](row.path);
    update();
  });
  const top = heading("Results", "All that are in this folder, also those that were made at the terminal.");
  if (!results.length) {
    fill(main, top, warningList(warnings), card("", "There are none yet. ", h("a", { href: address("") }, "Set up a run.")));
    return;
  }
  const list = h("table", { class: "listing" }, h("thead", {}, h("tr", {}, h("th", {}, all), headings)), body);
  fill(main, top, warningList(warnings), card("", h("div", { class: "row" }, search, kind), h("div", { class: "toolbar" }, count, h("div", { class: "actions" }, Object.values(actions))), list, more));
  update();
}
