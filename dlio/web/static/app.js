// Shows the screen that the address names. A screen is a function of the main element, the query and a signal for its end.

import { about, get } from "./api.js";
import { compareScreen } from "./compare.js";
import { card, fill, heading, sentence, showTrouble, working } from "./dom.js";
import { draftScreen } from "./editor.js";
import { jobScreen } from "./job.js";
import { jobsScreen } from "./jobs.js";
import { mixScreen } from "./mix.js";
import { reportScreen } from "./report.js";
import { resultsScreen } from "./results.js";
import { startScreen } from "./start.js";

const SCREENS = new Map(Object.entries({
  start: startScreen,
  draft: draftScreen,
  mix: mixScreen,
  jobs: jobsScreen,
  job: jobScreen,
  results: resultsScreen,
  report: reportScreen,
  compare: compareScreen,
}));
const THEMES = ["auto", "light", "dark"];

const main = document.querySelector("main");
let current;

async function show() {
  const isFirst = !current;
  current?.abort();
  current = new AbortController();
  const { signal } = current;
  const [asked, query] = location.hash.replace(/^#\/?/, "").split("?");
  const name = SCREENS.has(asked) ? asked : "start";
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.dataset.screens.split(" ").includes(name) ? "page" : null;
  }
  document.querySelectorAll("dialog").forEach((dialog) => dialog.close());
  showTrouble("");
  fill(main, working("Loading"));
  main.ariaBusy = "true";
  main.className = name;
  if (!isFirst) main.focus({ preventScroll: true });
  scrollTo(0, 0);
  try {
    await SCREENS.get(name)(main, new URLSearchParams(query), signal);
  } catch (error) {
    if (!signal.aborted) fill(main, heading("This cannot be shown"), card("", sentence(error.message)));
  }
  if (!signal.aborted) main.ariaBusy = "false";
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  document.getElementById("theme-name").textContent = theme;
  localStorage.setItem("dlio-theme", theme);
}

document.getElementById("theme").addEventListener("click", () => {
  setTheme(THEMES[(THEMES.indexOf(document.documentElement.dataset.theme) + 1) % THEMES.length]);
  if (main.className === "report") show(); // Its frame is out of this page's reach.
});
setTheme(localStorage.getItem("dlio-theme") ?? THEMES[0]);

// A failure that nothing has caught is shown until the next click.
addEventListener("unhandledrejection", (event) => {
  if (event.reason.constructor === Error || event.reason.name === "AbortError") event.preventDefault();
  if (event.reason.name !== "AbortError") showTrouble(event.reason.message);
});
addEventListener("click", () => showTrouble(""), { capture: true });

Object.assign(about, await get("about"));
document.getElementById("folder").textContent = about.folder.split("/").at(-1);
document.getElementById("folder").title = about.folder;
addEventListener("hashchange", show);
show();
