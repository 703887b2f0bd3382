// Keeps a page up to date. It polls rather than holding a stream, since a browser allows only six
// open connections to a server, over all of its tabs.
import { arm, markEdited } from "./cards.js";
import { all, inView, localize, morph } from "./dom.js";

const main = document.querySelector("main");
const DECISIONS = ".item form, .approve-all";
let wake = () => {};
let hurried = false;

// Show one of the notices at the foot of the window, or none.
export function notify(id) {
  for (const notice of all("#offline, #signed-out, #unavailable")) notice.hidden = notice.id !== id;
}

export const signedOut = (reply) => reply.status === 401 || reply.type === "opaqueredirect";

function countArrivals() {
  const withheld = all("[data-steady]").reduce((sum, list) => sum + (list.withheld ?? 0), 0);
  for (const group of all("[data-arrived]").filter(inView)) delete group.dataset.arrived;
  const count = withheld + all("#inbox [data-arrived][data-open]").length;
  document.querySelector("#arrivals a").textContent = `Show ${count} new`;
  document.getElementById("arrivals").hidden = !count;
}

function show(page) {
  const fresh = page.querySelector("main");
  if (fresh.dataset.person !== main.dataset.person) return location.reload();
  const top = (element) => Math.round(element.getBoundingClientRect().top);
  const pointed = all(":is(a, button, summary, textarea, input):hover", main).at(-1);
  const focused = main.contains(document.activeElement) && document.activeElement;
  const focusedCard = focused && focused.closest(".item");
  const selected = getSelection().isCollapsed ? null : getSelection().anchorNode.parentElement;
  // What the reader is attending to stays at the same place in the window.
  const anchor = [pointed, selected, focused].find((each) => each && each !== main && inView(each) && !each.closest(".reply"));
  const anchorTop = anchor && top(anchor);
  const following = main.querySelector(".chat") && scrollY + innerHeight > document.body.scrollHeight - 8;
  const tops = new Map(all(DECISIONS).map((form) => [form, top(form)]));
  // A decided card keeps its height, so that the cards below it stay where they are.
  const heights = all(".item").map((card) => [card, card.getBoundingClientRect().height]);
  for (const [card, height] of heights) card.style.minHeight = `${height}px`;

  localize(page);
  morph(main, fresh);
  document.title = page.title;
  morph(document.getElementById("badge"), page.getElementById("badge"));

  if (anchor?.isConnected && !(following && anchor === focused)) scrollBy(0, top(anchor) - anchorTop);
  else if (following) scrollTo(0, document.body.scrollHeight);
  if (focused && !focused.isConnected) focusedCard?.focus({ preventScroll: true });
  all(DECISIONS).filter((form) => !(Math.abs(tops.get(form) - top(form)) < 3)).forEach(arm);
  all(".item").forEach(markEdited);
  countArrivals();
}

async function poll() {
  const url = new URL(main.dataset.url, location);
  // The server goes on reporting on these after they have stopped waiting.
  for (const group of all("[data-open]")) url.searchParams.append("keep", group.dataset.open);
  try {
    const reply = await fetch(url, { headers: { "Sureloop-Seen": main.dataset.seen }, redirect: "manual" });
    const text = await reply.text();
    if (reply.status === 200) show(new DOMParser().parseFromString(text, "text/html"));
    notify(reply.ok ? null : signedOut(reply) ? "signed-out" : "unavailable");
  } catch (error) {
    if (!(error instanceof TypeError)) throw error;
    notify("offline"); // The next turn tries again.
  }
}

// Poll now, and often for a moment, since something is about to change.
export function refresh() {
  hurried = true;
  wake();
}

export async function follow() {
  addEventListener("scrollend", countArrivals);
  document.addEventListener("visibilitychange", refresh);
  let took = 0; // A page that is slow to make is asked for less often, since runs share the server.
  for (let pause = 150; ; pause = Math.min(pause * 2, main.dataset.pace)) {
    if (!hurried) {
      await new Promise((resolve) => setTimeout((wake = resolve), pause + Math.min(took * 3, 5000)));
    }
    if (hurried) [hurried, pause] = [false, 75];
    if (document.hidden) continue;
    const began = performance.now();
    await poll();
    took = performance.now() - began;
  }
}
