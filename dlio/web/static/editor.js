// A file's form, and beside it what the file would do, its text and its command.

import { about, get, go, post, remove } from "./api.js";
import { DliForm } from "./dli_form.js";
import { ask, badge, button, card, commandLine, fill, h, heading, hint, labelled, option, sentence, table, textInput, warningList, withCode } from "./dom.js";
import { Draft } from "./draft.js";
import { SweepForm, WorkloadForm } from "./key_form.js";
import { begin, KINDS } from "./start.js";
import { plural } from "./units.js";

const PREVIEW_TITLES = { workload: "Plan", sweep: "Experiments", tests: "Experiments", deploy: "Hosts", remote: "Hosts" };
const RUNS = ["workload", "sweep", "tests", "remote"];
const PLACE_KEY = /(folder|_root|\.trace)$/;
const ACTIONS = { run: "One run", capacity: "Capacity search", tune: "Capacity search, with tuning" };

async function formOf(draft, files, signal) {
  const { kind } = draft.view;
  if (kind === "workload") return new WorkloadForm(draft);
  if (kind === "sweep") return new SweepForm(draft, files.filter((file) => file.kind === "workload").map((file) => file.name));
  return new DliForm(draft, kind === "tests" ? await get("dli-lists", signal) : {});
}

function previewContent({ error, rows, experiments, columns, count, warnings }) {
  if (error) return h("p", { class: "note bad" }, sentence(error));
  const facts = rows && h("dl", {}, rows.map(([name, text]) => h("div", {}, h("dt", {}, name), h("dd", {}, text))));
  const listed = experiments && [
    h("p", {}, h("b", {}, plural(count, "run")), count > experiments.length && `, of which these are the first ${experiments.length}`),
    columns.length && table(["", ...columns], experiments.map((cells, place) => [String(place + 1), ...cells])),
  ];
  return [facts, listed, warningList(warnings)];
}

const placesOf = ({ kind, form }) => JSON.stringify(kind === "workload" ? Object.entries(form?.values ?? {}).filter(([key]) => PLACE_KEY.test(key)) : []);

// Asks again whenever the text or the options have changed, and gives up the question before.
function previewCard(draft, form, signal) {
  const content = h("div", { class: "preview", "aria-live": "polite" }, hint("Working it out."));
  let asked;
  let question;
  let places = placesOf(draft.view);

  // With `get`, the server may hold a plan back. `post` says that the user wants it all the same.
  async function show(request) {
    question?.abort();
    question = new AbortController();
    content.ariaBusy = "true";
    form.preview = {};
    form.preview = await request(`${draft.path}/preview`, AbortSignal.any([signal, question.signal]));
    const { held } = form.preview;
    const anyway = () => show((path, abort) => post(path, {}, abort));
    fill(content, held ? [hint(held), button("Plan now", anyway)] : previewContent(form.preview));
    content.ariaBusy = "false";
    if (draft.view.form) form.update();
  }

  // A plan lists its folders, and a half-typed one may be all of a file system.
  function update({ isTyping }) {
    const { text, options, form: fields } = draft.view;
    const state = JSON.stringify([text, options["launch.ranks"]]);
    if (state === asked || signal.aborted) return;
    if (isTyping && fields && placesOf(draft.view) !== places) {
      question?.abort();
      asked = null;
      content.ariaBusy = "false";
      fill(content, hint("The plan follows a new folder once you press Enter or leave the field."));
      return;
    }
    if (fields) places = placesOf(draft.view);
    asked = state;
    show(get);
  }

  const isTyping = () => document.activeElement.matches("textarea") || PLACE_KEY.test(document.activeElement.name ?? "");
  const finish = () => draft.flush().then(() => update({ isTyping: false }));
  draft.listeners.push(() => update({ isTyping: isTyping() }));
  for (const event of ["change", "focusout"]) addEventListener(event, finish, { signal });
  return card(PREVIEW_TITLES[draft.view.kind], content);
}

function textCard(draft) {
  const area = h("textarea", { spellcheck: "false", autocapitalize: "off", wrap: "off", "aria-label": "The file's text" });
  // The box sends its whole text, so it says which revision that began from. The server refuses one that is out of date.
  let base;
  let revision;
  area.addEventListener("input", () => draft.typed("text", { action: "text", text: area.value, base, revision }));
  area.addEventListener("focus", () => draft.refresh());
  const error = h("p", { class: "error", role: "alert" });
  const masked = hint("A secret is shown as `***` and six digits. It stays in the file unless you replace that.");
  draft.listeners.push(({ text, revision: latest, error: message }) => {
    const isBeingTyped = area === document.activeElement && [base, revision].includes(latest);
    if (base === undefined || !(draft.isBehind("text") || isBeingTyped)) {
      const { selectionStart, selectionEnd } = area;
      area.value = text;
      if (area === document.activeElement) area.setSelectionRange(selectionStart, selectionEnd);
      base = latest;
      revision = crypto.randomUUID();
    }
    area.rows = Math.min(Math.max(area.value.split("\n").length + 1, 4), 18);
    masked.hidden = !text.includes("***");
    fill(error, sentence(draft.refusals.get("text") ?? message ?? ""));
  });
  const { text } = draft.view;
  return card(text.trimStart().startsWith("<") ? "XML" : text.trimStart().startsWith("{") ? "JSON" : "YAML", area, error, masked);
}

function runOptions(draft, files) {
  const { kind, options } = draft.view;
  const bound = (key, label, control) => {
    control.value = options[key] ?? control.value;
    control.addEventListener("input", () => draft.typed(`option ${key}`, { action: "options", values: { [key]: control.value } }));
    return labelled(label, control);
  };
  if (kind === "workload") {
    const launchers = about.fields.launch.find(({ key }) => key === "launch.launcher").choices;
    const launcher = bound("launch.launcher", "Launcher", h("select", {}, option("", "As the ranks need"), launchers.map((name) => option(name))));
    const words = bound("launch.launcher_args", "Its arguments", textInput({ placeholder: "-hosts node1,node2" }));
    const action = bound("action", "What to start", h("select", {}, Object.entries(ACTIONS).map((entry) => option(...entry))));
    const ranks = bound("launch.ranks", "Ranks", h("input", { type: "number", min: 1, value: 1, class: "short" }));
    const isOpen = Boolean(options["launch.launcher"] || options["launch.launcher_args"]);
    return [h("div", { class: "row" }, action, ranks), h("details", { open: isOpen }, h("summary", {}, "Other hosts"), h("div", { class: "row" }, launcher, words))];
  }
  const computers = files.filter((file) => ["deploy", "remote"].includes(file.kind)).map(({ name }) => option(name, `The computers of ${name}`));
  const python = bound("host-python", "Python there", textInput({ placeholder: "python3" }));
  const extras = bound("extras", "Extras to install there", textInput({ placeholder: "such as torch, mpich" }));
  const there = h("div", { class: "row" }, python, extras);
  if (!["sweep", "tests"].includes(kind)) return kind === "remote" && there;
  const where = h("select", { oninput: () => (there.hidden = !where.value) }, option("", "This host"), computers);
  there.hidden = !options.hosts;
  return (computers.length || options.hosts) && [h("div", { class: "row" }, bound("hosts", "Where", where)), there];
}

function commandCard(draft, files) {
  const line = h("div");
  const needsSaving = hint("At the terminal, in the served folder, once the file is saved.");
  let shown;
  draft.listeners.push(({ command, command_error: error, is_saved: isSaved }) => {
    if ((command ?? error) !== shown) fill(line, command && commandLine(command), error && h("p", { class: "error" }, sentence(error)));
    shown = command ?? error;
    needsSaving.hidden = isSaved || !command;
  });
  return card("Command", runOptions(draft, files), line, needsSaving);
}

// Sends what has been typed, and refuses to go on while the draft lacks something that the form shows.
async function settle(draft) {
  await draft.flush();
  for (const refusal of draft.refusals.values()) throw new Error(refusal);
}

async function saveTo(draft, name) {
  const write = async (replace) => draft.show(await post(`${draft.path}/save`, { name, replace }));
  await settle(draft);
  try {
    await write(false);
  } catch (error) {
    if (!error.isConflict) throw error;
    await ask(`Replace ${name}?`, h("p", {}, `${error.message} What it holds now would be lost.`), "Replace", () => write(true));
  }
}

function actions(draft) {
  const { kind, id } = draft.view;
  const saveAs = () => {
    const name = textInput({ required: true, value: draft.view.name });
    return ask("Save as", [labelled("File name", name), hint("In the served folder, or in a subfolder of it.")], "Save", () => saveTo(draft, name.value));
  };
  const discard = () => ask("Discard your edits?", hint("No saved file is changed."), "Discard", async () => {
    await draft.flush();
    await remove(draft.path);
    if (draft.view.has_file) await begin("file", draft.view.name);
    else go("");
  });
  const run = async () => {
    await settle(draft);
    go("job", await post(`${draft.path}/run`));
  };
  const buttons = {
    discard: button("Discard", discard, "quiet"),
    sweep: kind === "workload" && button("Make a sweep", () => settle(draft).then(() => begin("workload", id))),
    copy: button("Save as", saveAs),
    save: button("Save", () => (draft.view.has_file ? saveTo(draft, draft.view.name) : saveAs()), RUNS.includes(kind) ? "" : "primary"),
    run: RUNS.includes(kind) && button("Run", run, "primary"),
  };
  draft.listeners.push((view) => {
    buttons.discard.hidden = !view.is_edited;
    buttons.copy.hidden = !view.has_file;
  });
  return Object.values(buttons);
}

export async function draftScreen(main, query, signal) {
  const draft = new Draft(encodeURIComponent(query.get("id")));
  const [{ files }] = await Promise.all([get("files", signal), draft.load(signal)]);
  const form = await formOf(draft, files, signal);
  const { kind, name, notes } = draft.view;
  const state = h("span", { role: "status" });
  const top = heading(name, state, actions(draft));
  const broken = h("p", { class: "note" }, "The form is back once the file's text can be read.");
  draft.listeners.push((view) => {
    if (signal.aborted) return;
    top.querySelector("h1").textContent = view.name;
    fill(state, badge(KINDS[kind], "plain"), " ", view.is_saved ? badge("Saved", "good") : badge("Not saved", "poor"));
    form.element.hidden = !view.form;
    broken.hidden = Boolean(view.form);
    if (view.form) form.update();
  });
  const isList = !PREVIEW_TITLES[kind];
  const use = isList && card("Use", hint(`Once this list is saved, a file of tests can take its ${kind} from it.`));
  const side = h("div", { class: "side" }, use || [previewCard(draft, form, signal), commandCard(draft, files)], textCard(draft));
  const told = notes.length && h("div", { class: "note info" }, notes.map((text) => h("p", {}, withCode(text))));
  fill(main, top, told, h("div", { class: "columns" }, h("div", {}, broken, form.element), side));
  draft.show(draft.view);
  addEventListener("focus", () => draft.refresh(), { signal });
}
