// The state of the page of many runs is its address, after the #. Controls write to it, and the page shows what it says.

const address = () => new URLSearchParams(location.hash.slice(1));

// Typing replaces the last step of the history, so that Back does not undo it letter by letter.
function go(state, { typing = false } = {}) {
  const url = new URL(location);
  url.hash = state.toString();
  history[typing ? "replaceState" : "pushState"](null, "", url);
  dispatchEvent(new Event("hashchange"));
}

// `dlio serve` shows the page in a frame, whose address a reload would lose.
addEventListener("hashchange", () => parent.postMessage({ dlioFilters: location.hash.slice(1) }, "*"));

function choose(name, value, how) {
  const state = address();
  if (value) state.set(name, value);
  else state.delete(name);
  go(state, how);
}
