// The page that `dlio report` makes of some results, in a frame that cannot reach this page.

import { address, download, post } from "./api.js";
import { button, fill, h, heading, working } from "./dom.js";
import { shortPath } from "./results.js";
import { plural } from "./units.js";

export async function reportScreen(main, query, signal) {
  const paths = query.getAll("path");
  const title = paths.length === 1 ? shortPath(paths[0]) : plural(paths.length, "result");
  fill(main, heading(title), working("Making the report"));
  const { address: page } = await post("reports", { paths, theme: document.documentElement.dataset.theme }, signal);
  const filtered = () => `${page}#${query.get("filters") ?? ""}`;
  const alone = h("a", { class: "button", href: filtered(), target: "_blank", rel: "noopener" }, "Open alone, to print");
  const hasRuns = !paths.every((path) => /capacity(\.\d+)?\.json$/.test(path));
  const downloads = (hasRuns ? ["html", "csv"] : ["html"]).map((form) => button(`Download ${form.toUpperCase()}`, () => download(paths, form)));
  const frame = h("iframe", { src: filtered(), title: "Report", sandbox: "allow-scripts allow-downloads allow-modals" });
  // The report tells its filters, which are kept in this page's address, so that they outlive a reload.
  const keepFilters = ({ source, data }) => {
    if (source !== frame.contentWindow || typeof data?.dlioFilters !== "string") return;
    query.set("filters", data.dlioFilters);
    history.replaceState(null, "", address("report", query));
    alone.href = filtered();
  };
  addEventListener("message", keepFilters, { signal });
  fill(main, heading(title, "", alone, downloads), frame);
}
