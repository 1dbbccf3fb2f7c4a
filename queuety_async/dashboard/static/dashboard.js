// Sends a page's actions without leaving it, and shows what came of them.

import { refresh } from "./live.js";
import { markAnswered } from "./morph.js";

// This is longer than the gap in a double click, and than it takes to notice that a button has changed.
const SETTLING_TIME = 700;
const SAME_SPOT = 12;
const SUCCESS_SHOWN_FOR = 6000;

const toast = document.getElementById("toast");
const holdsOnForm = new WeakMap();
const unanswered = new WeakMap();
let toastTimer;
let lastPress = null;

// A form takes no click until `done`, and then for a moment more. `aria-disabled` lets its button keep the focus.
async function holdForm(form, done) {
  const change = (by) => {
    holdsOnForm.set(form, (holdsOnForm.get(form) ?? 0) + by);
    form.querySelector("button").ariaDisabled = holdsOnForm.get(form) ? "true" : null;
  };
  change(1);
  try {
    await done;
  } finally {
    setTimeout(change, SETTLING_TIME, -1);
  }
}

function tell(text, tone, form) {
  toast.querySelector("output").textContent = text;
  toast.className = tone;
  toast.hidden = false;
  // It stands at the bottom of the window, unless it would cover the form there.
  toast.classList.toggle("top", form.getBoundingClientRect().bottom > toast.getBoundingClientRect().top);
  document.body.style.paddingBottom = `${toast.offsetHeight}px`;
  clearTimeout(toastTimer);
  if (tone === "good") toastTimer = setTimeout(() => (toast.hidden = true), SUCCESS_SHOWN_FOR);
}

// A request that is repeated because no answer came has the same key, so the server counts it once.
function bodyOf(form) {
  const body = new URLSearchParams(new FormData(form));
  if (unanswered.get(form)?.text !== String(body)) {
    unanswered.set(form, { text: String(body), key: crypto.getRandomValues(new Uint32Array(4)).join("-") });
  }
  body.set("once", unanswered.get(form).key);
  return body;
}

async function send(form) {
  if (form.dataset.confirm && !confirm(form.dataset.confirm)) return;
  try {
    const response = await fetch(form.action, { method: "POST", body: bodyOf(form), redirect: "error" });
    const text = await response.text();
    if (response.status >= 500) {
      tell(`${response.status === 503 ? text : "The server failed."} The action may or may not have been taken.`, "bad", form);
    } else {
      unanswered.delete(form);
      markAnswered(form);
      if (response.status === 200) form.reset();
      tell(text, { 200: "good", 202: "warn" }[response.status] ?? "bad", form);
    }
  } catch {
    tell("No answer came, so the action may or may not have been taken.", "bad", form);
  }
  refresh({ isForced: true });
}

document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  event.preventDefault();
  holdForm(event.target, send(event.target));
});

// An action may remove its own button, and the second half of a double click then lands on whatever took its place.
function isEchoOfPress(event) {
  if (!event.detail) return false; // The keyboard made this click.
  const { timeStamp, clientX, clientY } = lastPress ?? {};
  const isNear = Math.hypot(event.clientX - clientX, event.clientY - clientY) < SAME_SPOT;
  if (isNear && event.timeStamp - timeStamp < SETTLING_TIME && !lastPress.target.isConnected) return true;
  if (event.target.matches("form[method=post] button")) lastPress = event;
  return false;
}

document.addEventListener("click", (event) => {
  // Pressing Enter in a field clicks the form's button, so this stops that too.
  if (event.target.closest("[aria-disabled]") || isEchoOfPress(event)) event.preventDefault();
  // A tab keeps what has been typed in the filters beside it.
  const tab = event.target.closest("a[data-status]");
  if (tab) {
    const query = new FormData(document.getElementById("filters"));
    query.set("status", tab.dataset.status);
    tab.search = new URLSearchParams([...query].filter(([, value]) => value));
  }
});

document.addEventListener("updated", (event) => event.detail.forEach((form) => holdForm(form)));
document.addEventListener("keydown", (event) => event.key === "Escape" && (toast.hidden = true));
toast.querySelector("button").addEventListener("click", () => (toast.hidden = true));

// On a phone the navigation scrolls sideways, and the current section may be out of sight.
const section = document.querySelector("nav [aria-current]");
if (section) section.parentElement.scrollLeft = section.offsetLeft - innerWidth / 2;
