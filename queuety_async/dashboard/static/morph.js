// Brings the page up to date without disturbing whoever is using it.

// These attributes are set in the browser, so a fresh copy of the page doesn't have them.
const OWN_ATTRIBUTES = ["open", "aria-disabled", "tabindex", "style"];
const TOUCH_LASTS = 3000;

const main = document.querySelector("main");
const answeredForms = new WeakSet();
let pointer = null;

for (const type of ["pointerover", "pointerdown"]) {
  document.addEventListener(type, (event) => {
    pointer = { element: event.target, until: event.pointerType === "mouse" ? Infinity : Date.now() + TOUCH_LASTS };
  });
}
document.documentElement.addEventListener("mouseleave", () => (pointer = null));
document.addEventListener("input", (event) => event.target.form && answeredForms.delete(event.target.form));

// A form with text in it keeps the hidden fields that say what its page showed as the typing began, so that the
// server can refuse it if that has changed. Once the server has answered, the form follows the page again.
export function markAnswered(form) {
  answeredForms.add(form);
}

function hasText(form) {
  return [...form.querySelectorAll("input")].some((input) => input.value !== input.defaultValue);
}

// What is under the pointer, has the keyboard's focus, is selected or has text typed in it, in that order.
function elementsInUse() {
  const selection = getSelection();
  return [
    pointer?.until > Date.now() ? pointer.element : null,
    main.querySelector(":focus-visible"),
    ...(selection.isCollapsed ? [] : [selection.anchorNode.parentElement, selection.focusNode.parentElement]),
    ...[...main.querySelectorAll("form[method=post]")].filter(hasText),
  ].filter((element) => main.contains(element));
}

export function areRowsHeld() {
  return elementsInUse().some((element) => element.closest("[data-rows] > *"));
}

// What to add to the page's query, so that the rows in use are on the fresh page too.
export function queriesToKeep() {
  return new Set(elementsInUse().flatMap((element) => element.closest("[data-keep]")?.dataset.keep ?? []));
}

// Returns the forms that have appeared or that now do something else.
export function update(freshMain) {
  const inUse = elementsInUse();
  const actions = new Map([...main.querySelectorAll("form")].map((form) => [form, form.action]));
  const restorers = [rememberFocus(), rememberSelection(), rememberPosition(inUse)];
  morph(main, freshMain, inUse);
  for (const restore of restorers) restore();
  return [...main.querySelectorAll("form[method=post]")].filter((form) => actions.get(form) !== form.action);
}

function morph(old, fresh, inUse) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.matches("form[method=post]") && hasText(old) && !answeredForms.has(old)) return;
  for (const name of old.getAttributeNames()) {
    if (!OWN_ATTRIBUTES.includes(name) && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }

  const unmatched = Map.groupBy([...old.childNodes], keyOf);
  let children = [...fresh.childNodes].map((child) => {
    const match = unmatched.get(keyOf(child))?.shift();
    if (match) morph(match, child, inUse);
    return match ?? child;
  });
  const isHeld = old.hasAttribute("data-rows") && inUse.some((element) => old.contains(element));
  for (const child of [...unmatched.values()].flat()) {
    if (!mustStay(child, isHeld, inUse)) {
      child.remove();
    } else {
      child.dataset.gone = "";
      children.splice([...old.childNodes].indexOf(child), 0, child);
    }
  }
  // The rows of a list in use keep their order, and new ones come after them.
  if (isHeld) children = [...new Set([...old.childNodes, ...children])];
  children.forEach((child, position) => {
    if (old.childNodes[position] !== child) old.insertBefore(child, old.childNodes[position] ?? null);
  });
}

function mustStay(node, isInHeldList, inUse) {
  if (node.nodeType !== Node.ELEMENT_NODE) return false;
  return isInHeldList || inUse.some((element) => element.matches("form") && hasText(element) && node.contains(element));
}

// Two nodes are the same thing if they have one key. A link is known by its target, so that a link with the focus
// never turns into a link to something else.
function keyOf(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return node.nodeName;
  const name = ["id", "data-key", "action", "href", "name"].map((each) => node.getAttribute(each)).find(Boolean);
  return `${node.nodeName} ${name ?? node.classList[0] ?? ""}`;
}

function withAncestors(element) {
  return main.contains(element) ? [element, ...withAncestors(element.parentElement)] : [];
}

// If the element with the focus goes, the focus passes to the nearest thing around it that is still there.
function rememberFocus() {
  const candidates = withAncestors(document.activeElement);
  return () => {
    const target = candidates.find((element) => element.isConnected);
    if (!target || target === document.activeElement) return;
    if (target !== candidates[0]) target.tabIndex = -1;
    target.focus({ preventScroll: true });
  };
}

// Changing a text resets a selection that ends in it.
function rememberSelection() {
  const { isCollapsed, anchorNode, anchorOffset, focusNode, focusOffset } = getSelection();
  const within = (node, offset) => Math.min(offset, node.length ?? node.childNodes.length);
  return () => {
    if (isCollapsed || !anchorNode.isConnected || !focusNode.isConnected) return;
    getSelection().setBaseAndExtent(anchorNode, within(anchorNode, anchorOffset), focusNode, within(focusNode, focusOffset));
  };
}

// When something above the row in use grows or shrinks, the page scrolls by as much, so the row stays where it is.
// If the page can't scroll that far, it gets blank room until the row is no longer in use.
function rememberPosition(inUse) {
  const anchor = inUse.find((element) => element.closest("[data-rows] > *, form[method=post]"));
  if (!anchor) return () => (main.style.marginTop = main.style.minHeight = "");
  const tops = withAncestors(anchor).map((element) => [element, element.getBoundingClientRect().top]);
  return () => {
    const [element, top] = tops.find(([each]) => each.isConnected);
    const drift = () => Math.round(element.getBoundingClientRect().top - top);
    if (!drift()) return;
    main.style.minHeight = `${scrollY + innerHeight + Math.max(0, drift())}px`;
    scrollBy(0, drift());
    main.style.marginTop = `${Math.max(0, parseFloat(main.style.marginTop || 0) - drift())}px`;
  };
}
