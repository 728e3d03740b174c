// Calls the server. The page's own address holds the token, so every address here is relative.

import { showTrouble } from "./dom.js";

async function send(method, path, body, signal) {
  let response;
  try {
    const headers = { "Content-Type": "application/json" };
    response = await fetch(`api/${path}`, { method, headers, body: body && JSON.stringify(body), signal });
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new Error("The server does not answer, and runs go on without it. If it has ended, start `dlio serve` again and open the address that it prints.");
  }
  if (!response.ok && !isJson(response)) throw new Error(await response.text());
  return response;
}

const isJson = (response) => response.headers.get("Content-Type")?.startsWith("application/json");

async function documentOf(response) {
  const answer = await response.json();
  if (answer.refused) throw Object.assign(new Error(answer.refused), { isConflict: answer.is_conflict });
  return answer;
}

export const get = async (path, signal) => documentOf(await send("GET", path, undefined, signal));
export const post = async (path, body = {}, signal) => documentOf(await send("POST", path, body, signal));
export const remove = async (path) => documentOf(await send("DELETE", path));

// Has the browser save the report of some results, as "html" or "csv".
export async function download(paths, form) {
  const response = await send("POST", `downloads/${form}`, { paths });
  if (isJson(response)) await documentOf(response);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await response.blob());
  link.download = `${paths.length > 1 ? "report" : paths[0].replace(/\.json$/, "").replaceAll("/", "-")}.${form}`;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

// Text like this is kept out of the browser's storage.
export const mayHoldSecret = (text) => /secret|passw|credential|token\b|[_-]key|:\/\/[^/\s]*:[^/\s]*@/i.test(text);

// The presets, the fields and the figures. app.js fills this in before it shows a screen.
export const about = {};

export function address(screen, query = []) {
  const text = String(new URLSearchParams(query));
  return `#/${screen}${text && "?"}${text}`;
}

export function go(screen, query) {
  location.hash = address(screen, query);
}

// Calls `look` again and again while the page is in view, until it returns false or the screen is left.
export async function poll(signal, look) {
  let hasFailed = false;
  for (let looks = 0; !signal.aborted; looks++) {
    try {
      if (!document.hidden && (await look()) === false) return;
      if (hasFailed) showTrouble("");
      hasFailed = false;
    } catch (error) {
      // A tunnel may drop, and come back.
      if (!signal.aborted) showTrouble(error.message);
      hasFailed = true;
    }
    // The first looks are quick, for a short run. Later ones take less from a long one.
    const pause = looks < 10 ? 700 : 2000;
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
}
