// The form of a mix: workloads that run alone and then at once.

import { about, get, go, mayHoldSecret, post } from "./api.js";
import { button, card, commandLine, fill, h, heading, hint, labelled, option, sentence, textInput } from "./dom.js";

const STORED = "dlio-mix";
const quoted = (word) => (/^[\w.,/=:@%+-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

export async function mixScreen(main, _query, signal) {
  const { files } = await get("files", signal);
  const own = files.filter(({ kind }) => kind === "workload").map(({ name }) => name);
  const mix = JSON.parse(sessionStorage.getItem(STORED)) ?? { sources: ["demo", "kv_demo"], ranks: ["1", "1"], duration: "30s", keys: "" };
  const rows = h("div");
  const command = h("div");
  const error = h("p", { class: "error", role: "alert" });

  function changed() {
    sessionStorage.setItem(STORED, JSON.stringify(mayHoldSecret(mix.keys) ? { ...mix, keys: "" } : mix));
    const words = ["dlio", "mix", ...mix.sources, `--duration=${mix.duration}`, `--ranks=${mix.ranks}`];
    fill(command, commandLine(`${words.map(quoted).join(" ")} ${mix.keys}`.trim()));
  }

  function bound(holder, name, control) {
    control.value = holder[name];
    control.addEventListener("input", () => {
      holder[name] = control.value;
      changed();
    });
    return control;
  }

  function row(place) {
    const groups = { Files: own, Presets: about.presets.map(({ name }) => name) };
    const menu = h("select", {}, Object.entries(groups).map(([label, names]) => names.length && h("optgroup", { label }, names.map((name) => option(name)))));
    const drop = () => {
      mix.sources.splice(place, 1);
      mix.ranks.splice(place, 1);
      showRows();
    };
    const ranks = bound(mix.ranks, place, h("input", { type: "number", min: 1, class: "short" }));
    return h("div", { class: "row" }, labelled(`Workload ${place + 1}`, bound(mix.sources, place, menu)), labelled("Ranks", ranks), mix.sources.length > 2 && button("Remove", drop, "quiet"));
  }

  function showRows() {
    fill(rows, mix.sources.map((_, place) => row(place)));
    changed();
  }

  const add = () => {
    mix.sources.push(own[0] ?? "demo");
    mix.ranks.push("1");
    showRows();
  };
  const run = () => post("mixes", mix).then((job) => go("job", job), (failure) => fill(error, sentence(failure.message)));
  const settings = card(
    "For all of them",
    h("div", { class: "row" }, labelled("Duration", bound(mix, "duration", textInput({ class: "short" }))), labelled("Other keys", bound(mix, "keys", textInput({})))),
    hint("The duration is that of each run. Write `KEY=VALUE` for all workloads, or `2:KEY=VALUE` for the second."),
  );
  showRows();
  fill(
    main,
    heading("Mix", "Each workload runs alone, and then all run at once. You get each one's slowdown.", button("Run", run, "primary")),
    error,
    h("div", { class: "columns" }, h("div", {}, card("Workloads", rows, button("Add a workload", add)), settings), h("div", {}, card("Command", command))),
  );
}
