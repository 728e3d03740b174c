// The form of a workload or a sweep. Its fields come from the schema: the main ones first, and the rest by search.

import { about } from "./api.js";
import { arrange, button, card, fill, h, hint, textInput, withCode } from "./dom.js";
import { Field } from "./field.js";
import { plural } from "./units.js";

const MOST_FOUND = 40;
const SWEEP_TITLES = { workload: "Workload", repeats: "Repeats", time_limit: "Time limit of a run", output: "Folder" };
const USUAL_VARIABLES = ["reader.read_threads", "reader.batch_size", "launch.ranks", "dataset.format", "storage.engine", "reader.transfer_size"];
const DEFAULTS = { key: "defaults", help: "The presets, or the files beside this one, to start from." };

const bare = (key) => key.replace(/^(parameters|variables)\./, "");
const mentions = (text, key) => key.includes(".") && text?.match(/[\w.]*\w/g).includes(key);

// The fields of one part of the form. A field is made once, so that it keeps the focus while others come and go.
class Fields {
  element = h("div", { class: "fields" });
  #made = new Map();

  constructor(form) {
    this.form = form;
  }

  get keys() {
    return [...this.element.children].map((child) => child.dataset.key);
  }

  show(keys) {
    const fields = [...new Set(keys)].map((key) => {
      if (!this.#made.has(key)) this.#made.set(key, this.form.field(key, this));
      const field = this.#made.get(key);
      field.element.dataset.key = key;
      field.show(this.form.stateOf(key, field.spec));
      return field.element;
    });
    arrange(this.element, fields);
  }

  focus(key) {
    this.#made.get(key).control.focus();
  }
}

class KeyForm {
  preview = {};
  search = textInput({ type: "search", "aria-label": "Search all keys", oninput: () => this.update() });
  count = h("p", { class: "hint", role: "status" });

  constructor(draft, specs) {
    this.draft = draft;
    this.specs = new Map(specs.map((spec) => [spec.key, spec]));
    this.search.placeholder = `Search ${specs.length} keys by name or meaning`;
    const names = new Set(specs.filter(({ key }) => key.includes(".")).map(({ key }) => key.split(".")[0]));
    const browse = (name) => {
      this.search.value = this.search.value === `${name}.` ? "" : `${name}.`;
      this.update();
    };
    this.finder = [this.search, h("div", { class: "chips" }, [...names].map((name) => button(name, () => browse(name), "chip"))), this.count];
  }

  get form() {
    return this.draft.view.form;
  }

  field(key, _fields, spec = this.specs.get(key) ?? { key }, ...extras) {
    const send = (text) => this.draft.typed(key, { action: "set", values: { [key]: text } }, spec);
    return new Field(spec, send, extras);
  }

  stateOf(key, spec) {
    const { error, warnings = [] } = this.preview;
    const hasOwnErrors = Object.keys(this.form.errors).length;
    return {
      value: this.form.values[key],
      usual: this.form.inherited[bare(key)] ?? spec.default,
      error: this.draft.refusals.get(key) ?? this.form.errors[key] ?? (!hasOwnErrors && mentions(error, bare(key)) && error),
      warning: warnings.find((text) => text.startsWith(`${bare(key)} `)),
      keepsText: this.draft.isBehind(key),
    };
  }

  // Returns the keys that the search finds, the best first. A name below a mapping, such as a label, is one too.
  found() {
    const text = this.search.value.trim();
    const words = text.toLowerCase().split(/\s+/);
    const all = [...this.specs.values()];
    const has = (haystack) => words.every((word) => haystack.toLowerCase().includes(word));
    const isSection = /^\w+\.$/.test(text);
    const byName = all.filter(({ key, title }) => (isSection ? key.startsWith(text) : has(`${key} ${title ?? ""}`)));
    const byMeaning = isSection ? [] : all.filter(({ key, help }) => has(`${key} ${help}`));
    const specs = text ? [...new Set([...byName, ...byMeaning])] : [];
    const mappings = specs.filter(({ type }) => type === "mapping").map(({ key }) => ` To set one of \`${key}\`, search for \`${key}.NAME\`.`);
    const isNamed = all.some(({ key, type }) => type === "mapping" && text.startsWith(`${key}.`) && /^\S+[^.\s]$/.test(text));
    const isOwnName = this.takesAnyName && !specs.length && /^\w+(\.\w+)*$/.test(text);
    const keys = isNamed || isOwnName ? [text] : specs.filter(({ type }) => type !== "mapping").map(({ key }) => key);
    const more = keys.length > MOST_FOUND ? `, of which these are the first ${MOST_FOUND}` : "";
    fill(this.count, text && withCode(`${plural(keys.length, "key")}${more}.${mappings.join("")}`));
    return keys.slice(0, MOST_FOUND);
  }
}

export class WorkloadForm extends KeyForm {
  first = new Fields(this);
  matches = new Fields(this);
  others = new Fields(this);
  inherited = new Fields(this);

  constructor(draft) {
    super(draft, about.fields.workload);
    this.othersCard = card("Also set in this file", this.others.element);
    this.inheritedCard = h("details", { class: "card" }, h("summary", {}, "Also set by what it starts from"), this.inherited.element);
    const main = card("Main keys", hint("An empty field keeps the value that is shown in grey."), this.first.element);
    this.element = h("div", {}, main, card("All other keys", this.finder, this.matches.element), this.othersCard, this.inheritedCard);
  }

  field(key, fields) {
    return super.field(key, fields, key === "defaults" ? DEFAULTS : undefined);
  }

  update() {
    const { first, values, inherited } = this.form;
    const found = this.found();
    this.first.show(first);
    this.matches.show(found);
    this.inherited.show(Object.keys(inherited).filter((key) => !first.includes(key)));
    // A field that has been emptied stays, so that it does not vanish from under the cursor.
    const own = [...this.others.keys, ...Object.keys(values).filter((key) => !found.includes(key))];
    this.others.show(own.filter((key) => !first.includes(key)));
    this.othersCard.hidden = !this.others.keys.length;
    this.inheritedCard.hidden = !this.inherited.keys.length;
  }
}

export class SweepForm extends KeyForm {
  takesAnyName = true; // such as runtime.env.NAME, a parameter of DLBS's, or a label
  options = new Fields(this);
  sections = { variables: new Fields(this), parameters: new Fields(this) };
  matches = h("ul", { class: "lines" });
  usual = h("div", { class: "chips" });
  textOnly = h("p", { class: "note" });

  constructor(draft, workloads) {
    super(draft, [...about.fields.workload, ...about.fields.launch]);
    this.workloads = [...workloads, ...about.presets.map(({ name }) => name)];
    const { variables, parameters } = this.sections;
    this.fixedCard = card("The same in every run", parameters.element);
    this.element = h(
      "div",
      {},
      card("Sweep", this.options.element, this.textOnly),
      card("Variables", hint("Give each a few values, with commas between them. Every combination is an experiment."), variables.element, this.usual),
      card("Vary or set any key", this.finder, this.matches),
      this.fixedCard,
    );
  }

  field(key, fields) {
    if (fields === this.options) {
      const spec = { key, ...about.fields.sweep.find((one) => one.key === key), title: SWEEP_TITLES[key] };
      const own = { workload: { suggestions: this.workloads }, output: { default: "sweeps/, and the file's name" } };
      return super.field(key, fields, { ...spec, ...own[key] });
    }
    const spec = { ...this.specs.get(bare(key)), key: bare(key) };
    if (fields === this.sections.variables) {
      if (spec.choices) spec.help += ` Any of: ${spec.choices.join(", ")}.`;
      spec.choices = null;
      spec.suggestions = null;
    }
    const drop = button("Remove", async () => {
      await this.draft.change({ action: "set", values: { [key]: "" } });
      fields.show(fields.keys.filter((other) => other !== key));
      this.update();
      this.search.focus();
    }, "quiet");
    drop.ariaLabel = `Remove ${spec.key}`;
    return super.field(key, fields, spec, drop);
  }

  // A key is either varied or set, so it leaves the other section, and takes its value along.
  async add(section, name) {
    const key = `${section}.${name}`;
    const otherSection = section === "variables" ? "parameters" : "variables";
    const other = `${otherSection}.${name}`;
    const value = this.form.values[other];
    if (value) await this.draft.change({ action: "set", values: { [other]: "", [key]: section === "variables" ? value : value.split(",")[0] } });
    this.sections[otherSection].show(this.sections[otherSection].keys.filter((one) => one !== other));
    this.sections[section].show([...this.sections[section].keys, key]);
    this.search.value = "";
    this.update();
    this.sections[section].focus(key);
  }

  match(key) {
    const adder = (text, section) => Object.assign(button(text, () => this.add(section, key)), { ariaLabel: `${text} ${key}` });
    const described = h("div", {}, h("code", { class: "own" }, key), hint(this.specs.get(key)?.help ?? "No key of dlio's has this name. It may be a label, `runtime.env.NAME`, or a parameter of DLBS's."));
    return h("li", {}, described, adder("Vary", "variables"), adder("Set", "parameters"));
  }

  update() {
    const keys = Object.keys(this.form.values);
    const listed = keys.filter((key) => ["experiments", "extensions"].includes(key));
    this.options.show([...Object.keys(SWEEP_TITLES), ...keys.filter((key) => key === bare(key) && !listed.includes(key))]);
    for (const [name, fields] of Object.entries(this.sections)) fields.show([...fields.keys, ...keys.filter((key) => key.startsWith(`${name}.`))]);
    this.fixedCard.hidden = !this.sections.parameters.keys.length;
    fill(this.textOnly, listed.length && `This file also has ${listed.join(" and ")}. They are kept, and you can change them in its text.`);
    const unused = USUAL_VARIABLES.filter((key) => !this.sections.variables.keys.includes(`variables.${key}`));
    const found = this.found();
    if (this.listed === String([unused, found])) return; // Buttons that are made anew would lose the focus.
    this.listed = String([unused, found]);
    fill(this.usual, unused.map((key) => button(`+ ${key}`, () => this.add("variables", key), "chip")));
    fill(this.matches, found.map((key) => this.match(key)));
  }
}
