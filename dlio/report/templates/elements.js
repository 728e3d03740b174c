// Users' text enters a page only as text nodes, or through `label`.

const byId = (id) => document.getElementById(id);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Plotly reads a label as markup, and never wraps it.
function label(text, mostLetters = 40) {
  const lines = text.match(new RegExp(`.{1,${mostLetters}}$|.{1,${mostLetters}}[ _/,-]|.{1,${mostLetters}}`, "gsu"));
  const escaped = (line) => line.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
  return (lines ?? []).map(escaped).join("<br>");
}
