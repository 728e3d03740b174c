// "What each choice is worth" and "The best settings".

const MOST_BEST = 5;

const choiceCards = data.axes
  .filter((axis) => !data.workloadKeys.includes(axis.key))
  .map((axis) => {
    const name = `baseline.${axis.key}`;
    const menu = element("select", { name, onchange: () => choose(name, menu.value) });
    const printed = element("span", { className: "on-paper" });
    const heading = element("label", {}, element("b", {}, data.titles[axis.key]), " against ", menu, printed);
    const also = element("p", { className: "hint" }, axis.also && `This changes with it: ${axis.also}.`);
    const table = element("table", {});
    const card = element("div", { className: "choice" }, heading, also, scrolling(table));
    byId("choices").lastElementChild.append(card);
    return { axis, name, card, menu, printed, table };
  });

function signed(ratio) {
  if (ratio >= 11) return `${Number(ratio.toPrecision(3)).toLocaleString("en")}\u00d7`;
  return `${ratio < 1 ? "\u2212" : "+"}${Math.abs(100 * (ratio - 1)).toFixed(1)}%`;
}

function changesFrom(baseline, values, curves, key, figure) {
  const sides = curves.map((points) => new Map(points.map((point) => [point.values[key], point.measured])));
  return values.flatMap((value) => {
    const both = sides.filter((side) => value !== baseline && side.has(baseline) && side.has(value));
    const pairs = both.map((side) => [side.get(baseline), side.get(value)]);
    return pairs.length ? [{ value, pairs, ...estimate(pairs, figure) }] : [];
  });
}

function changeRow(found, figure, tested) {
  const { verdict, interval } = judge(found, figure, tested);
  const { value, pairs, change, gained, error } = found;
  const isClear = verdict === "better" || verdict === "worse";
  let range = error ? "too noisy" : UNSET;
  if (interval) range = interval.map(signed).join(" to ");
  let basis = plural(pairs.flat(2).length, "run");
  if (pairs.length > 1) basis += ` in ${pairs.length} pairs`;
  if (verdict === "noise unknown") basis = `one run each, ${signed(Math.exp(change))} apart`;
  const opposed = verdict === "better" ? pairs.length - gained : gained;
  if (isClear && opposed) basis += `, ${pairs.length - opposed} of them ${verdict}`;
  return [
    textCell(inWords(value)),
    element("td", { className: isClear ? verdict : "faint" }, isClear ? `${signed(Math.exp(change))}, ${verdict}` : verdict),
    element("td", {}, range),
    element("td", { className: "faint" }, basis),
  ];
}

function showChoices(runs, figure, state) {
  const shown = choiceCards.map(({ axis, name, card, menu, printed, table }) => {
    const curves = curvesOf(runs, axis, figure).filter((points) => points.length > 1);
    const values = valuesOf(curves.flat(), axis.key);
    const baseline = values.includes(state.get(name)) ? state.get(name) : values[0];
    fillMenu(menu, values.map((value) => [value, inWords(value)]), baseline);
    printed.textContent = inWords(baseline);
    card.hidden = !curves.length;
    return { table, changes: changesFrom(baseline, values, curves, axis.key, figure) };
  });
  const changes = shown.flatMap((one) => one.changes);
  const tested = changes.filter((found) => found.error).length;
  for (const one of shown) {
    const rows = one.changes.map((found) => changeRow(found, figure, tested));
    fill(one.table, ["Value", "Gain", "Interval", "From"], rows);
  }
  byId("choices").hidden = !changes.length;
  byId("choices-figure").textContent = titleOf(figure.key, runs);
}

function showBest(runs, figure) {
  const workloads = grouped(runs, data.workloadKeys).map((group) => ranked(group, data.unlike, figure));
  const best = workloads.length === 1 ? workloads[0].slice(0, MOST_BEST) : workloads.map((points) => points[0]);
  const first = data.unlike.filter((key) => data.workloadKeys.includes(key));
  const others = data.unlike.filter((key) => !first.includes(key));
  const cells = (point, keys) => keys.map((key) => textCell(point.values[key]));
  const rows = best.map((point) => [...cells(point, first), numberCell(meanOf(point), "best"), ...cells(point, others)]);
  const headings = [...first, figure.key, ...others].map((key) => titleOf(key, runs));
  fill(byId("best").querySelector("table"), headings, rows);
  byId("best").hidden = !rows.length || data.unlike.every((key) => key.startsWith("mix."));
}
