// Changing a page in place, so that focus, selection, scroll and typed text survive.

export const all = (selector, root = document) => [...root.querySelectorAll(selector)];

export function inView(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

let skew = 0; // Seconds by which the server's clock is ahead.

// Show times in the reader's own time zone.
export function localize(page) {
  const { now } = page.querySelector("main").dataset;
  if (now) skew = now - Date.now() / 1000;
  for (const time of all("time", page)) {
    const at = new Date(time.dateTime);
    const year = at.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
    const format = { year, month: "short", day: "numeric", hour: "numeric", minute: "2-digit" };
    time.textContent = at.toLocaleString([], format);
    time.title = at.toString();
  }
  for (const field of all("[name=tz]", page)) field.value = new Date().getTimezoneOffset();
  tick(page);
}

function duration(exact) {
  const seconds = Math.max(Math.floor(exact), 0);
  const [hours, minutes] = [Math.floor(seconds / 3600), Math.floor(seconds / 60) % 60];
  if (hours >= 48) return `${Math.floor(hours / 24)} days`;
  if (hours) return `${hours} h ${minutes} min`;
  return minutes ? `${minutes} min ${seconds % 60} s` : `${seconds} s`;
}

export function tick(page) {
  const now = Date.now() / 1000 + skew;
  for (const label of all("[data-until]", page)) {
    setText(label.firstChild, duration(label.dataset.until - now));
    label.classList.toggle("soon", label.dataset.until - now < 300);
  }
  for (const label of all("[data-since]", page)) {
    setText(label.firstChild, duration(now - label.dataset.since));
  }
}

function setText(node, text) {
  if (node.data === text) return;
  // Appending keeps a selection in an answer that is still being written.
  if (text.startsWith(node.data)) node.appendData(text.slice(node.data.length));
  else node.data = text;
}

// The reader or this script sets these attributes, and the server knows nothing of them.
const LOCAL = new Set(["open", "style", "aria-disabled", "data-edited", "data-arrived"]);
const idOf = (node) => node.getAttribute?.("id") ?? "";

// Make `old` look like `fresh`. An element with an id only ever stands for the one with that id.
export function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) return setText(old, fresh.data);
  if (old.hasAttribute("data-keep") || old.isEqualNode(fresh)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (LOCAL.has(name) || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  if (old.hasAttribute("data-steady")) morphSteady(old, fresh);
  else morphChildren(old, fresh);
}

function morphChildren(old, fresh) {
  const key = (node) => `${node.nodeName}#${idOf(node)}`;
  const unused = Map.groupBy([...old.childNodes].filter((node) => !node.dataset?.local), key);
  const children = [...fresh.childNodes].map((child) => {
    const match = unused.get(key(child))?.shift();
    if (match) morph(match, child);
    return match ?? child;
  });
  for (const node of [...unused.values()].flat()) node.remove();
  // Moving an element drops its focus, so everything else is put in place around the elements.
  let previous = null;
  for (const child of children) {
    const follows = !previous || previous.compareDocumentPosition(child) & Node.DOCUMENT_POSITION_FOLLOWING;
    const stays = child.parentNode === old && follows && child.nodeType === Node.ELEMENT_NODE;
    const place = previous ? previous.nextSibling : old.firstChild;
    if (!stays && child !== place) old.insertBefore(child, place);
    previous = child;
  }
}

// In a steady list no entry moves or goes away. A new one is added at the end if the list says
// "append". Otherwise it is only counted, and shown when the reader asks.
function morphSteady(old, fresh) {
  const known = new Map([...old.children].map((child) => [idOf(child), child]));
  old.withheld = 0;
  for (const child of [...fresh.children]) {
    if (known.has(idOf(child))) morph(known.get(idOf(child)), child);
    else if (old.dataset.steady === "append") old.appendChild(child).dataset.arrived = "yes";
    else old.withheld += 1;
  }
}
