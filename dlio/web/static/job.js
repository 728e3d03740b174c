// One job: its figures and its log as they come, and then its verdict.

import { address, poll, post } from "./api.js";
import { card, commandLine, fill, h, heading, hint, sentence, warningList, withCode } from "./dom.js";
import { isActive, JOB_KINDS, phaseBadge, stopButton } from "./jobs.js";
import { LiveChart } from "./live_chart.js";
import { figureTiles, outcomeOf } from "./outcome.js";
import { amount, duration, percent, rate, time } from "./units.js";

const MOST_LOG_PIECES = 2000;
const charts = () => [
  new LiveChart("Throughput", { samples_per_second: "samples" }, (value) => `${amount(value)} samples/s`),
  new LiveChart("Requests served", { requests_per_second: "requests" }, (value) => `${amount(value)} requests/s`),
  new LiveChart("Utilisation (AU), with first steps", { compute_percent: "AU" }, percent, { top: 100 }),
  new LiveChart("Bandwidth", { read_bytes_per_second: "read", write_bytes_per_second: "written" }, rate, { base: 1024 }),
  new LiveChart("Latency, 99th percentile", { read_p99_seconds: "read", write_p99_seconds: "write" }, time),
  new LiveChart("First token, 99th percentile", { first_token_p99_seconds: "first token" }, time),
];
const WITHOUT_RESULT = {
  waiting: "It starts when the runs before it have ended.",
  cancelled: "It was taken out of the queue before it began.",
  stopped: "It was stopped before it had measured anything.",
  lost: "Its process was killed, or its host restarted.",
};

function verdict({ job, result, is_outside: isOutside }, log) {
  const error = log.match(/^dlio: error: .*/gm)?.at(-1).replace("dlio: error: ", "");
  if (!result) {
    const outside = isOutside && !isActive(job) && `Its results are in ${job.output}, which is outside the served folder. The log has their summary.`;
    const text = error || outside || WITHOUT_RESULT[job.phase];
    return text && h("p", { class: `note ${error ? "bad" : "info"}` }, sentence(text));
  }
  const [headline, mood] = result.verdict ? [result.verdict.headline, result.verdict.mood] : outcomeOf(result);
  const isPartial = result.status === "interrupted";
  const text = error ?? (isPartial ? "What it had measured by then is kept." : result.text);
  const open = h("a", { class: "button primary", href: address("report", { path: result.path }) }, "Open the report");
  const words = h("div", {}, h("h2", {}, headline), text && h("p", {}, sentence(text)), result.caution && h("p", {}, h("b", {}, result.caution)));
  return [h("section", { class: `card verdict ${error ? "bad" : mood}` }, words, open, warningList(result.warnings)), figureTiles(result)];
}

// A sweep's log counts its runs, as in "[3/12] reader.read_threads=4".
function progress(log) {
  const [, number, count, title] = [...log.matchAll(/^\[(\d+)\/(\d+)\] (.*)/gm)].at(-1) ?? [];
  return number && h("label", { class: "card labelled" }, h("span", {}, `Run ${number} of ${count}: `, withCode(`\`${title}\``)), h("progress", { value: number - 1, max: count }));
}

export async function jobScreen(main, query, signal) {
  const offsets = { log: 0, live: {} };
  const ask = () => post(`jobs/${encodeURIComponent(query.get("id"))}/news`, offsets, signal);
  const live = charts();
  const elapsed = h("span");
  const state = h("span", { role: "status" });
  const actions = h("span");
  const outcome = h("div");
  const steps = h("div");
  const log = h("pre", { class: "log", tabindex: 0, "aria-label": "Log" });
  let phase;

  function show(news) {
    const { job } = news;
    offsets.log = news.log_offset;
    if (news.log) {
      const isAtEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 4;
      log.append(news.log);
      if (log.childNodes.length > MOST_LOG_PIECES) log.firstChild.remove();
      if (isAtEnd) log.scrollTop = log.scrollHeight;
      if (job.kind === "sweep") fill(steps, progress(log.textContent));
    }
    for (const piece of news.live) offsets.live[piece.file] = piece.offset;
    if (news.live.length) live.forEach((chart) => chart.add(news.live));
    elapsed.textContent = job.seconds ? ` · ${duration(job.seconds)}` : "";
    if (job.phase !== phase) {
      phase = job.phase;
      fill(state, phaseBadge(job));
      fill(actions, stopButton(job));
      fill(outcome, verdict(news, log.textContent));
      steps.hidden = !isActive(job);
      if (!isActive(job)) live.forEach((chart) => chart.finish());
    }
    return isActive(job);
  }

  const first = await ask();
  const { job } = first;
  const command = h("details", { class: "card" }, h("summary", {}, "Command"), commandLine(job.command), hint(`Its log and its live file are in \`.dlio-jobs/${job.id}\`.`));
  const top = heading(job.title, [state, ` ${JOB_KINDS[job.kind]} ${Number.parseInt(job.id)}`, elapsed], actions);
  fill(main, top, outcome, steps, h("div", { class: "charts" }, live.map((chart) => chart.element)), card("Log", log), command);
  if (show(first)) poll(signal, async () => show(await ask()));
}
