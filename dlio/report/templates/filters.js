// The controls of the page of many runs, and the one function that shows what its address says.

const MOST_OPTIONS = 200;

const filters = data.filters
  .filter((key) => data.order[key].length > 1 && data.order[key].length <= MOST_OPTIONS)
  .map((key) => {
    const menu = element("select", { name: key, onchange: () => choose(`where.${key}`, menu.value) });
    byId("clear").before(element("label", {}, data.titles[key], menu));
    return { key, menu };
  });

function showFilters(state) {
  for (const { key, menu } of filters) {
    const chosen = state.get(`where.${key}`) ?? "";
    // An address from an earlier page may name a value that no run has now. The menu shows it all the same.
    const values = new Set([...data.order[key], chosen].filter(Boolean));
    fillMenu(menu, [["", "All"], ...[...values].map((value) => [value, inWords(value)])], chosen);
    menu.classList.toggle("active", chosen !== "");
  }
  const search = state.get("search") ?? "";
  if (byId("search").value !== search) byId("search").value = search;
}

function conditionsOf(state) {
  const pairs = [...state].filter(([name, value]) => name.startsWith("where.") && value);
  return pairs.map(([name, value]) => [name.slice("where.".length), value]);
}

function passing(state) {
  const words = (state.get("search") ?? "").toLowerCase().split(/\s+/);
  const conditions = conditionsOf(state);
  const passes = (line) =>
    conditions.every(([key, value]) => line.run.values[key] === value) && words.every((word) => line.words.includes(word));
  return lines.filter(passes).map((line) => line.run);
}

function showCount(runs, state) {
  const conditions = conditionsOf(state).map(([key, value]) => `${data.titles[key] ?? key} is ${inWords(value)}`);
  if (state.get("search")) conditions.push(`the row has \u201c${state.get("search")}\u201d`);
  byId("count").textContent = `${runs.length.toLocaleString("en")} of ${lines.length.toLocaleString("en")}`;
  const shown = `Showing ${runs.length.toLocaleString("en")} of ${plural(lines.length, "run")}`;
  byId("showing").textContent = conditions.length ? `${shown}, where ${conditions.join(" and ")}.` : "";
}

function chosenFigure(good, state) {
  const measured = data.figures.filter(({ key }) => good.some((run) => run.values[key] !== null));
  const figure = measured.find(({ key }) => key === state.get("judge")) ?? measured[0];
  fillMenu(byId("figure"), measured.map(({ key }) => [key, titleOf(key, good)]), figure?.key);
  byId("figure").disabled = !figure;
  return figure ?? { key: "" };
}

function update() {
  const state = address();
  const runs = passing(state);
  const good = runs.filter((run) => run.values.status === "ok");
  const figure = chosenFigure(good, state);
  const measured = good.filter((run) => typeof run.values[figure.key] === "number");
  showFilters(state);
  showCount(runs, state);
  showRuns(runs, state);
  showNeighbours();
  showWarnings();
  showCheckpoints();
  showCommon(runs);
  showChoices(measured, figure, state);
  showBest(measured, figure);
  return showCurves(measured, figure, state);
}

byId("search").oninput = ({ target }) => choose("search", target.value, { typing: address().has("search") });
byId("figure").onchange = ({ target }) => choose("judge", target.value);
byId("axis").onchange = ({ target }) => choose("axis", target.value);
byId("more").onchange = ({ target }) => choose("more", target.checked ? "1" : "");
byId("clear").onclick = () => location.hash && go(new URLSearchParams());
addEventListener("hashchange", update);
update();
