// One field of a form: its name, its control, its help and its error.

import { fill, h, newId, option, sentence, textInput, withCode } from "./dom.js";

export class Field {
  // `spec` may have a title, a key, help, choices, suggestions, and whether the value is secret.
  constructor(spec, onInput, ...extras) {
    const id = newId();
    this.spec = spec;
    this.message = h("p", { id: `${id}-message`, "aria-live": "polite" });
    const shared = { id, name: spec.key, "aria-describedby": `${id}-message ${id}-help`, oninput: () => onInput(this.control.value) };
    const suggestions = spec.suggestions?.length && h("datalist", { id: `${id}-list` }, spec.suggestions.map((text) => option(text)));
    this.control = spec.choices
      ? h("select", shared, option(""), spec.choices.map((text) => option(text)))
      : textInput({ ...shared, list: suggestions?.id, class: spec.secret && "secret" });
    const names = spec.title ? [spec.title, spec.key !== spec.title && h("code", {}, spec.key)] : h("code", { class: "own" }, spec.key);
    const control = h("div", { class: "control" }, this.control, suggestions, extras);
    const help = h("p", { id: `${id}-help`, class: "hint" }, withCode(spec.help ?? ""));
    this.element = h("div", { class: "field" }, h("label", { for: id }, names), control, h("div", {}, this.message, help));
  }

  // `usual` is what holds while the field is empty. With `keepsText`, the user's own text stays.
  show({ value = "", usual = "", error, warning, keepsText }) {
    const { control } = this;
    if (this.spec.choices) {
      control.options[0].textContent = usual ? `${usual} (unchanged)` : "unset";
      if (![...control.options].some((one) => one.value === value)) control.append(option(value));
    } else {
      control.placeholder = usual;
    }
    const isBeingTyped = control === document.activeElement && !this.spec.choices;
    if (!keepsText && !isBeingTyped) control.value = value;
    control.ariaInvalid = String(Boolean(error));
    const text = error || warning || "";
    if (this.shown !== text) fill(this.message, sentence(text));
    this.shown = text;
    this.message.className = error ? "error" : "caution";
  }
}
