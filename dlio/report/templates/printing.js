// Makes a page whole on paper: everything is unfolded, charts are drawn to fit, and wide tables are cut into bands.

const LEAST_SCALE = 0.85; // A table shrinks by up to this before it is cut.
const undoAfterPrinting = [];

function copyOf(table, columns) {
  const part = (section) => {
    const rows = [...section.rows].filter((row) => !row.hidden);
    const copies = rows.map((row) =>
      element("tr", { className: row.className }, ...columns.map((column) => row.cells[column].cloneNode(true))),
    );
    return element(section.tagName, {}, ...copies);
  };
  return element("table", { className: table.matches(".figures") ? "figures" : "" }, part(table.tHead), part(table.tBodies[0]));
}

// Return the least width of each column in print's type.
function columnWidths(table, columns) {
  const copy = copyOf(table, columns);
  const ruler = element("div", { className: "bands measuring" }, copy);
  document.body.append(ruler);
  const widths = [...copy.rows[0].cells].map((cell) => cell.getBoundingClientRect().width);
  ruler.remove();
  return widths;
}

// Return the columns of each band. Each begins with the first column, which tells which row is which.
function bandsOf(columns, widths) {
  const bands = [[columns[0]]];
  let used = widths[0];
  for (let place = 1; place < columns.length; place++) {
    if (used + widths[place] > PAPER_PIXELS) {
      bands.push([columns[0]]);
      used = widths[0];
    }
    bands.at(-1).push(columns[place]);
    used += widths[place];
  }
  return bands;
}

// Put a smaller copy, or several bands, in the place of a table that is too wide.
function fitToPaper(table) {
  const headings = [...table.tHead.rows[0].cells];
  const columns = [...headings.keys()].filter((column) => !headings[column].hidden);
  const widths = columnWidths(table, columns);
  const scale = PAPER_PIXELS / widths.reduce((a, b) => a + b, 0);
  if (scale >= 1) return;
  const holder = element("div", { className: "bands" });
  if (scale >= LEAST_SCALE) {
    holder.append(copyOf(table, columns));
    holder.style.zoom = 0.97 * scale; // Small type is a little wider for its size.
  } else {
    const copies = bandsOf(columns, widths).map((band) => copyOf(table, band));
    copies.forEach((copy, place) => copy.createCaption().append(`Part ${place + 1} of ${copies.length} of the columns`));
    holder.append(...copies);
  }
  table.parentElement.before(holder);
  undoAfterPrinting.push(() => holder.remove());
}

function beforePrinting() {
  if (onPaper) return;
  onPaper = true;
  const root = document.documentElement;
  const scheme = root.style.colorScheme;
  root.style.colorScheme = "light";
  undoAfterPrinting.push(() => (root.style.colorScheme = scheme));
  for (const details of all("details:not([open])")) {
    details.open = true;
    details.dispatchEvent(new Event("toggle")); // The browser's own event would come after the printing.
    undoAfterPrinting.push(() => (details.open = false));
  }
  for (const table of all(".scroll > table")) if (table.tHead && !table.closest("[hidden]")) fitToPaper(table);
  redrawAll();
}

function afterPrinting() {
  if (!onPaper) return;
  onPaper = false;
  for (const undo of undoAfterPrinting.splice(0)) undo();
  redrawAll();
}

addEventListener("beforeprint", beforePrinting);
addEventListener("afterprint", afterPrinting);
