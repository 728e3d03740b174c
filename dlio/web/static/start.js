// The first screen: every way to begin.

import { about, address, get, go, mayHoldSecret, post, remove } from "./api.js";
import { arrange, ask, badge, button, card, fill, h, heading, hint, labelled, sentence, textInput, warningList, whileBusy } from "./dom.js";

export const KINDS = {
  workload: "Workload",
  sweep: "Sweep",
  tests: "DLI tests",
  models: "DLI models",
  datasets: "DLI datasets",
  deploy: "DLI deployment",
  remote: "DLI remote runs",
};
const FIRST_PRESETS = ["demo", "unet3d_h100", "resnet50_h100", "llama3_8b", "kv_demo", "load_llama3_8b"];

export async function begin(source, name, signal) {
  const open = async (anyway) => go("draft", await post("drafts", { source, name, anyway }, signal));
  try {
    await open(false);
  } catch (error) {
    if (!error.isConflict) throw error;
    await ask("Read it now?", h("p", {}, error.message), "Read it now", () => open(true));
  }
}

// A path, and a button for each thing that can be made of it. Enter takes the first.
function pathForm(label, placeholder, sources, signal) {
  const stored = `dlio-path-${Object.keys(sources)[0]}`;
  const path = textInput({ placeholder, required: true, value: sessionStorage.getItem(stored) });
  path.addEventListener("input", () => sessionStorage.setItem(stored, mayHoldSecret(path.value) ? "" : path.value));
  const error = h("p", { class: "error", role: "alert" });
  const buttons = Object.entries(sources).map(([value, text]) => h("button", { value }, text));
  const onsubmit = (event) => {
    event.preventDefault();
    fill(error);
    whileBusy(event.submitter, () => begin(event.submitter.value, path.value, signal).catch((failure) => fill(error, sentence(failure.message))));
  };
  return h("form", { onsubmit }, h("div", { class: "row" }, labelled(label, path), buttons), error);
}

const choice = (name, detail, work) => button([h("b", {}, name), detail], work, "choice");

// A list with a field that narrows it. `items` are pairs of the text to search and the element.
function searchable(label, items) {
  const list = h("div", { class: "choices" });
  const search = textInput({ type: "search", placeholder: label, "aria-label": label });
  const narrow = () => {
    const words = search.value.toLowerCase().split(/\s+/);
    const found = items.filter(([text]) => words.every((word) => text.toLowerCase().includes(word)));
    arrange(list, found.length ? found.map(([, element]) => element) : [hint("Nothing has these words.")]);
  };
  search.addEventListener("input", narrow);
  narrow();
  return [items.length > 6 && search, list];
}

function presets() {
  const rank = ({ name }) => (FIRST_PRESETS.includes(name) ? FIRST_PRESETS.indexOf(name) : FIRST_PRESETS.length);
  const items = about.presets
    .toSorted((a, b) => rank(a) - rank(b))
    .map(({ name, summary }) => [`${name} ${summary}`, choice(name, h("span", {}, summary), () => begin("preset", name))]);
  return card("A preset", searchable(`Search ${items.length} presets`, items));
}

function fileList(files) {
  const items = files.map(({ name, kind }) => [`${name} ${KINDS[kind]}`, choice(name, badge(KINDS[kind], "plain"), () => begin("file", name))]);
  const none = hint("The workloads, sweeps and DLI files that you save, or copy into the folder, appear here.");
  return card("A file in this folder", items.length ? searchable("Search the files", items) : none);
}

function draftList(drafts) {
  const item = ({ id, name, kind }) => {
    const discard = () => ask(`Discard the edits to ${name}?`, hint("No saved file is changed."), "Discard", async () => {
      await remove(`drafts/${id}`);
      row.remove();
    });
    const row = h("li", {}, h("a", { href: address("draft", { id }) }, name), badge(KINDS[kind], "plain"), button("Discard", discard, "quiet"));
    return row;
  };
  return drafts.length && card("Edits that are not saved", h("ul", { class: "lines" }, drafts.map(item)));
}

export async function startScreen(main, _query, signal) {
  const { files, drafts, warnings } = await get("files", signal);
  const own = card(
    "Your own data",
    hint("Find out whether its storage keeps your accelerators busy. dlio only reads the files. Or imitate them with generated ones, to test another storage."),
    pathForm("Folder, file, glob or s3:// URL on the server", "/data/train", { dataset: "Read this data", imitation: "Imitate it" }, signal),
  );
  own.querySelector("button").classList.add("primary");
  const trace = card(
    "A trace of a real job",
    hint("From `dlio record`, DFTracer, Darshan or strace. dlio writes a workload that does the same I/O."),
    pathForm("Trace on the server", "/traces/job", { trace: "Imitate the job" }, signal),
  );
  const newFile = (kind, text) => button(text, () => begin("nothing", kind));
  const several = card(
    "Several runs",
    hint("A sweep runs every combination of some values. A mix shows how much workloads slow each other."),
    h("div", { class: "actions" }, newFile("sweep", "New sweep"), h("a", { class: "button", href: address("mix") }, "New mix")),
  );
  const names = { tests: "Tests", models: "Models", datasets: "Datasets", deploy: "Computers for deployment", remote: "Computers for remote runs" };
  const dli = card("A new file for DLI", h("div", { class: "actions" }, Object.entries(names).map((entry) => newFile(...entry))));
  fill(
    main,
    heading("Set up", "Choose what to start from. You see the plan before anything runs."),
    warningList(warnings),
    h("div", { class: "columns" }, h("div", {}, own, presets(), trace), h("div", {}, draftList(drafts), fileList(files), several, dli)),
  );
}
