// The queue, and the jobs that have ended.

import { address, get, poll, post } from "./api.js";
import { arrange, badge, button, card, fill, h, heading } from "./dom.js";
import { date, duration } from "./units.js";

export const JOB_KINDS = { run: "Run", capacity: "Capacity search", mix: "Mix", sweep: "Sweep" };
const PHASES = {
  waiting: ["Waiting", "plain"],
  running: ["Running", "info"],
  stopping: ["Stopping", "poor"],
  done: ["Done", "good"],
  failed: ["Failed", "bad"],
  stopped: ["Stopped", "poor"],
  cancelled: ["Cancelled", "plain"],
  lost: ["Killed", "bad"],
};

export const phaseBadge = ({ phase }) => badge(...PHASES[phase]);
export const isActive = ({ phase }) => ["waiting", "running", "stopping"].includes(phase);

export function stopButton({ id, phase }) {
  const text = { waiting: "Cancel", running: "Stop" }[phase];
  return text && button(text, () => post(`jobs/${id}/stop`), "danger");
}

function jobRow(job) {
  const link = h("a", { href: address("job", { id: job.id }) }, job.title);
  const details = h("p", { class: "hint" }, `${JOB_KINDS[job.kind]} ${Number.parseInt(job.id)} · ${date(job.queued * 1000)}`, h("span"));
  return h("li", {}, h("div", {}, link, details), stopButton(job), phaseBadge(job));
}

export async function jobsScreen(main, _query, signal) {
  const lists = { active: h("ul", { class: "lines" }), ended: h("ul", { class: "lines" }) };
  const idle = h("li", { class: "faint" }, h("div", {}, "Nothing is running. ", h("a", { href: address("") }, "Set up a run.")));
  const endedCard = card("Ended", lists.ended);
  const rows = new Map(); // A row is made anew only when its phase changes, so that it keeps the focus.

  function rowOf(job) {
    const key = `${job.id} ${job.phase}`;
    if (!rows.has(key)) rows.set(key, jobRow(job));
    rows.get(key).querySelector(".hint span").textContent = job.seconds ? ` · ${duration(job.seconds)}` : "";
    return rows.get(key);
  }

  async function look() {
    const { jobs } = await get("jobs", signal);
    const active = jobs.filter(isActive).reverse();
    arrange(lists.active, active.length ? active.map(rowOf) : [idle]);
    arrange(lists.ended, jobs.filter((job) => !isActive(job)).map(rowOf));
    endedCard.hidden = !lists.ended.children.length;
    return active.length > 0;
  }

  const goesOn = await look();
  fill(main, heading("Runs", "They take turns, and go on if you close this page or end the server."), card("Queue", lists.active), endedCard);
  if (goesOn) poll(signal, look);
}
