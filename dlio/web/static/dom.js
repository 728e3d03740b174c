// Builds elements. Text always becomes a text node, so nothing from a file is ever read as markup.

export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "value") element.value = value ?? "";
    else if (value || value === 0) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...children);
}

// Replaces an element's children. Lists are flattened, and what is false or empty is left out.
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

// Makes `nodes` the children, without moving one that stays: moving it would take the focus away.
export function arrange(element, nodes) {
  for (const child of [...element.children]) if (!nodes.includes(child)) child.remove();
  nodes.forEach((node, place) => {
    if (element.children[place] !== node) element.insertBefore(node, element.children[place] ?? null);
  });
}

let lastId = 0;
export const newId = () => `element-${++lastId}`;

// dlio's messages put `code` in backquotes, and its errors begin in lower case, to follow "error:". Some begin with a name.
const OPENING_WORDS = /^(a|an|bad|cannot|choose|every|expected|give|it|no|that|the|there|these|this|unknown|write) /;
export const withCode = (text) => text.split("`").map((part, place) => (place % 2 ? h("code", {}, part) : part));
export const sentence = (text) => withCode(text.replace(OPENING_WORDS, capital));
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export const card = (title, ...children) => h("section", { class: "card" }, title && h("h2", {}, title), children);
export const hint = (text) => h("p", { class: "hint" }, withCode(text));
export const badge = (text, mood) => h("span", { class: `badge ${mood}` }, text);
export const working = (text) => h("p", { class: "working", role: "status" }, text);
export const labelled = (text, control) => h("label", { class: "labelled" }, h("span", {}, text), control);
export const option = (value, text = value) => h("option", { value }, text);
export const warningList = (texts) => texts?.length && h("ul", { class: "note" }, texts.map((text) => h("li", {}, withCode(text))));
export const textInput = (attributes) => h("input", { type: "text", spellcheck: "false", autocapitalize: "off", autocomplete: "off", ...attributes });

// For a failure that has no place of its own for its message.
export const showTrouble = (text) => fill(document.getElementById("trouble"), sentence(text));

export function heading(title, subtitle, ...actions) {
  document.title = `${title} · dlio`;
  const titles = h("div", {}, h("h1", {}, title), subtitle && h("p", { class: "hint" }, subtitle));
  return h("div", { class: "heading" }, titles, h("div", { class: "actions" }, actions));
}

// `numeric` has the places of the columns that are aligned to the right.
export function table(headings, rows, numeric = []) {
  const kind = (place) => numeric.includes(place) && "number";
  const head = h("tr", {}, headings.map((text, place) => h("th", { scope: "col", class: kind(place) }, text)));
  const body = rows.map((cells) => h("tr", {}, cells.map((cell, place) => h("td", { class: kind(place) }, cell))));
  return h("div", { class: "scroll", tabindex: 0 }, h("table", {}, h("thead", {}, head), h("tbody", {}, body)));
}

// A button that shows that its work is under way, and ignores clicks meanwhile.
export function button(text, work, kind = "") {
  const element = h("button", { type: "button", class: kind }, text);
  element.addEventListener("click", () => whileBusy(element, work));
  return element;
}

export async function whileBusy(element, work) {
  if (element.ariaBusy === "true") return;
  element.ariaBusy = "true";
  try {
    await work();
  } finally {
    element.ariaBusy = "false";
  }
}

// Shows a dialog until it is cancelled or `accept` succeeds. An error of `accept` is shown in it. Resolves to whether it succeeded.
export function ask(title, content, verb, accept = () => {}) {
  const error = h("p", { class: "error", role: "alert" });
  const submit = h("button", { class: "primary" }, verb);
  const buttons = h("div", { class: "actions" }, button("Cancel", () => dialog.close()), submit);
  const form = h("form", {}, h("h2", {}, title), content, error, buttons);
  const dialog = h("dialog", { "aria-label": title }, form);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    whileBusy(submit, async () => {
      try {
        await accept();
        dialog.close("accepted");
      } catch (failure) {
        fill(error, sentence(failure.message));
      }
    });
  });
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "accepted");
    });
  });
}

export function commandLine(line) {
  const copy = button("Copy", async () => {
    await navigator.clipboard.writeText(line);
    copy.textContent = "Copied";
  }, "quiet");
  return h("div", { class: "command" }, h("code", {}, line), copy);
}
