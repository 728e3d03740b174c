// The form of one of DLI's files: a list of entries, and the fields of the chosen one.

import { arrange, ask, button, capital, card, fill, h, hint, labelled, option, textInput } from "./dom.js";
import { Field } from "./field.js";
import { plural } from "./units.js";

const SUMMARY_TAGS = ["Name", "IP", "InferenceFramework", "Device", "Precision", "BatchSize", "Mode", "Login", "Path"];
const GROUP_TITLES = { FrameworkIndependent: "Test", FrameworkDependent: "For this framework", AccuracyChecker: "Accuracy checker, kept for DLI" };

const tagOf = (path) => path.split("/").at(-1);
const groupOf = (path) => path.split("/").slice(0, -1).join("/");

function summaryOf(values) {
  const own = Object.entries(values).filter(([path, text]) => text && !/^(Dataset|AccuracyChecker)\//.test(path));
  const texts = SUMMARY_TAGS.flatMap((tag) => own.filter(([path]) => tagOf(path) === tag).map(([, text]) => (tag === "BatchSize" ? `batch ${text}` : text)));
  return texts.length ? texts : ["Empty"];
}

export class DliForm {
  title = h("h2");
  entryTitle = h("h2");
  list = h("div", { class: "choices" });
  groups = h("div");
  #rows = [];
  #groups = new Map();
  #fields = new Map();

  // `lists` has the models and the datasets of the folder's lists.
  constructor(draft, lists) {
    this.draft = draft;
    this.lists = lists;
    this.chosen = Number(sessionStorage.getItem(`${draft.path}/entry`));
    this.split = button("Make a test of each combination", () => this.act("split", this.chosen), "primary");
    const add = button("Add", () => this.act("add", this.entries.length));
    const copy = button("Copy", () => this.act("copy", this.chosen + 1));
    const drop = button("Remove", () => ask(`Remove ${this.noun} ${this.chosen + 1}?`, hint("The file changes only when you save it."), "Remove", () => this.act("remove", this.chosen)));
    const top = (...children) => h("div", { class: "heading" }, children[0], h("div", { class: "actions" }, children.slice(1)));
    this.entryCard = card("", top(this.entryTitle, copy, drop), this.groups, h("div", { class: "actions" }, this.split, button("Add a tag", () => this.addTag(), "quiet")));
    this.element = h("div", {}, card("", top(this.title, add), this.list), this.entryCard);
  }

  get entries() {
    return this.draft.view.form.entries;
  }

  get noun() {
    return this.draft.view.form.noun;
  }

  async act(action, next) {
    await this.draft.change({ action, entry: this.chosen });
    this.choose(next);
  }

  choose(number) {
    this.chosen = number;
    sessionStorage.setItem(`${this.draft.path}/entry`, number);
    this.#fields.clear();
    this.update();
  }

  addTag() {
    const path = textInput({ required: true, value: this.noun === "test" ? "FrameworkDependent/" : "" });
    return ask("Add a tag", labelled("Its path in the entry", path), "Add", () => this.draft.change({ action: "add_tag", entry: this.chosen, values: { [path.value]: "" } }));
  }

  // A menu that copies an entry of a list into the test's Model or Dataset.
  picker(group) {
    const listed = this.noun === "test" && { Model: this.lists.models, Dataset: this.lists.datasets }[group];
    if (!listed?.length) return null;
    const options = listed.map(({ file, values }, place) => option(place, `${summaryOf(values).join(" · ")} (${file})`));
    const menu = h("select", { "aria-label": `Take a ${group.toLowerCase()} from a list` }, option("", "Choose from a list"), options);
    const take = button("Take", () => {
      if (!menu.value) throw new Error(`Choose a ${group.toLowerCase()} first.`);
      const { file, number } = listed[menu.value];
      return this.draft.change({ action: "take", entry: this.chosen, listed: { group, file, number } });
    });
    take.ariaLabel = `Take the ${group.toLowerCase()}`;
    return h("div", { class: "control" }, menu, take);
  }

  group(name, paths, values) {
    if (!this.#groups.has(name)) {
      const legend = name && h("legend", {}, GROUP_TITLES[name] ?? name);
      this.#groups.set(name, h("fieldset", {}, legend, this.picker(name), h("div", { class: "fields" })));
    }
    const element = this.#groups.get(name);
    arrange(element.lastChild, paths.map((path) => this.field(path, values[path])));
    return element;
  }

  field(path, value) {
    const entry = this.chosen;
    const name = `${entry}/${path}`;
    if (!this.#fields.has(name)) {
      const spec = { ...this.draft.view.form.fields[path], key: tagOf(path), title: tagOf(path) };
      this.#fields.set(name, new Field(spec, (text) => this.draft.typed(name, { action: "set", entry, values: { [path]: text } }, spec)));
    }
    const field = this.#fields.get(name);
    field.show({ value, error: this.draft.refusals.get(name), keepsText: this.draft.isBehind(name) });
    return field.element;
  }

  row(values, number) {
    this.#rows[number] ??= button("", () => this.choose(number), "choice");
    const [first, ...rest] = summaryOf(values);
    this.#rows[number].ariaPressed = String(number === this.chosen);
    return fill(this.#rows[number], h("b", {}, `${number + 1}. ${first}`), h("span", {}, rest.join(" · ")));
  }

  update() {
    this.chosen = Math.max(0, Math.min(this.chosen, this.entries.length - 1));
    const values = this.entries[this.chosen] ?? {};
    this.title.textContent = plural(this.entries.length, this.noun);
    this.entryTitle.textContent = `${capital(this.noun)} ${this.chosen + 1}`;
    this.entryCard.hidden = !this.entries.length;
    arrange(this.list, this.entries.map((entry, number) => this.row(entry, number)));
    arrange(this.groups, [...Map.groupBy(Object.keys(values), groupOf)].map(([name, paths]) => this.group(name, paths, values)));
    this.split.hidden = !Object.entries(values).some(([path, text]) => path.startsWith("Framework") && text.includes(";"));
  }
}
