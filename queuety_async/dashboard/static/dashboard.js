// Keeps the page live by fetching it again, and sends its actions without leaving it.

const INTERVAL = 2000;
// A page that is slow to make is fetched less often, so that it takes at most a twentieth of the time.
const REST = 20;

const live = document.getElementById("live");
const toast = document.getElementById("toast");
let isPaused = false;
let timer, toastTimer;
let latest = 0;

function show(state, text) {
  live.dataset.state = state;
  live.textContent = text;
}

// Changes only what differs, so that focus, typed text, open details and scroll positions stay.
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const spare = Map.groupBy([...old.childNodes], keyOf);
  const children = [...fresh.childNodes].map((child) => {
    const match = spare.get(keyOf(child))?.shift();
    if (match) morph(match, child);
    return match ?? child;
  });
  for (const child of [...spare.values()].flat()) child.remove();
  children.forEach((child, position) => {
    if (old.childNodes[position] !== child) old.insertBefore(child, old.childNodes[position] ?? null);
  });
}

function keyOf(node) {
  return `${node.nodeName} ${node.getAttribute?.("id") ?? node.getAttribute?.("action") ?? ""}`;
}

// Rows may change places, which must not happen under a selection, a field or a button about to be pressed.
function isInUse() {
  return !getSelection().isCollapsed || document.querySelector(":is(.budget, tr) :is(input:focus, button:hover)");
}

async function refresh(isForced = false) {
  clearTimeout(timer);
  const turn = ++latest;
  const began = performance.now();
  if (isForced || !(isPaused || document.hidden)) {
    try {
      const response = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      if (turn !== latest) return;
      const main = page.querySelector("main");
      if (response.status >= 500 || response.redirected || !main) throw new Error(response.statusText);
      if (isForced || !isInUse()) morph(document.querySelector("main"), main);
      if (!isPaused) show("live", "Live");
    } catch {
      if (turn !== latest) return;
      show("offline", "Offline");
    }
  }
  timer = setTimeout(refresh, Math.min(60000, Math.max(INTERVAL, REST * (performance.now() - began))));
}

function tell(text, isGood) {
  toast.textContent = text;
  toast.className = isGood ? "good" : "bad";
  toast.hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.hidden = true), isGood ? 4000 : 12000);
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  event.preventDefault();
  if (form.dataset.confirm && !confirm(form.dataset.confirm)) return;
  const body = new URLSearchParams(new FormData(form));
  form.inert = true;
  try {
    const response = await fetch(form.action, { method: "POST", body, redirect: "error" });
    tell(await response.text(), response.ok);
    if (response.ok) form.reset();
  } catch {
    tell("No answer came, so the action may or may not have been taken.", false);
  }
  form.inert = false;
  refresh(true);
});

live.addEventListener("click", () => {
  isPaused = !isPaused;
  if (isPaused) show("paused", "Paused");
  else refresh();
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
timer = setTimeout(refresh, INTERVAL);
