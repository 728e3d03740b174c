// What `dlio compare` says of two results.

import { address, post } from "./api.js";
import { badge, capital, card, fill, h, heading, hint, table, warningList, working } from "./dom.js";
import { shortPath } from "./results.js";

const MOODS = { faster: "good", better: "good", slower: "bad", worse: "bad", mixed: "poor" };

export async function compareScreen(main, query, signal) {
  const a = query.get("a");
  const b = query.get("b");
  const link = (path) => h("a", { href: address("report", { path }) }, shortPath(path));
  const top = heading("Comparison", ["From A, ", link(a), ", to B, ", link(b)], h("a", { class: "button", href: address("compare", { a: b, b: a }) }, "Swap A and B"));
  fill(main, top, working("Comparing"));
  const { verdict, headline, detail, figures, differences, warnings } = await post("comparisons", { paths: [a, b] }, signal);
  const rows = figures.map(({ cells: [figure, inA, inB, change, interval, basis, words], verdict: own }) => [
    figure, badge(words, MOODS[own] ?? "plain"), change, inA, inB, interval, basis,
  ]);
  const differing = h("div", { class: "differences" }, table(["Key", "A", "B"], differences));
  fill(
    main,
    top,
    h("section", { class: `card verdict ${MOODS[verdict] ?? "plain"}` }, h("div", {}, h("h2", {}, headline), h("p", {}, capital(detail)), warningList(warnings))),
    card("Figures", table(["Figure", "B is", "Change", "A", "B", "Interval", "Noise from"], rows, [2, 3, 4, 5])),
    card("What differs", differences.length ? differing : hint("Nothing differs in the workloads or in the systems.")),
  );
}
