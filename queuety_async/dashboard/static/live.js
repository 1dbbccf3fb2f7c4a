// Fetches the page again and again, and says how old it is when that doesn't work.

import { areRowsHeld, queriesToKeep, update } from "./morph.js";

const INTERVAL = 2000;
const LONGEST_INTERVAL = 10000;
// A page that is slow to make is fetched less often, so that it takes at most a tenth of the time.
const REST = 10;
const OLD_AFTER = 5000;
const PATIENCE = 15000;

const mark = document.getElementById("live");
const durations = [0, 0, 0];
let updatedAt = Date.now();
let trouble = mark.dataset.state === "offline" ? mark.textContent : null;
let isPaused = false;
let latest = 0;
let timer;

function inWords(milliseconds) {
  const seconds = Math.floor(milliseconds / 1000);
  if (seconds < 120) return `${seconds}s`;
  return seconds < 7200 ? `${Math.floor(seconds / 60)}m` : `${Math.floor(seconds / 3600)}h`;
}

function showState() {
  const age = Date.now() - updatedAt;
  const old = `${inWords(age)} old`;
  let [state, text] = ["live", areRowsHeld() ? "Live · rows held" : "Live"];
  if (isPaused) [state, text] = ["paused", `Paused · ${old}`];
  else if (trouble) [state, text] = ["offline", `${trouble} · ${old}`];
  else if (age > OLD_AFTER) [state, text] = ["late", old];
  mark.dataset.state = state;
  mark.textContent = text;
}

function troubleWith(response) {
  if (response.type === "opaqueredirect" || [401, 403].includes(response.status)) return "Signed out";
  if (response.status === 503) return "No database";
  return response.status >= 500 ? "Offline" : null;
}

async function fetchPage() {
  const url = new URL(location);
  for (const query of queriesToKeep()) url.search += `${url.search ? "&" : ""}${query}`;
  try {
    const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE), redirect: "manual" });
    const main = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
    return { main, trouble: troubleWith(response) ?? (main ? null : "Offline") };
  } catch {
    return { trouble: "Offline" };
  }
}

export async function refresh({ isForced = false } = {}) {
  clearTimeout(timer);
  const turn = ++latest;
  try {
    if (!isForced && (isPaused || document.hidden)) return;
    const began = Date.now();
    const page = await fetchPage();
    if (turn !== latest) return;
    trouble = page.trouble;
    if (trouble) return;
    const changedForms = update(page.main);
    document.dispatchEvent(new CustomEvent("updated", { detail: changedForms }));
    updatedAt = began;
    durations.shift();
    durations.push(Date.now() - began);
  } finally {
    // The quickest of the last few sets the pace, so one stall doesn't slow what follows.
    const pause = Math.min(LONGEST_INTERVAL, Math.max(INTERVAL, REST * Math.min(...durations)));
    if (turn === latest) timer = setTimeout(refresh, pause);
    showState();
  }
}

mark.addEventListener("click", () => {
  isPaused = !isPaused;
  mark.setAttribute("aria-pressed", isPaused);
  showState();
  if (!isPaused) refresh();
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
setInterval(showState, 1000);
timer = setTimeout(refresh, INTERVAL);
