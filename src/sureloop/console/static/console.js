// Keeps a page up to date. It asks again rather than holding a stream, since a browser allows only
// six open connections to a server, over all of its tabs.

const ARMING_MS = 600;
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
let main = document.querySelector("main");
let skew = 0; // Seconds by which the server's clock is ahead.

// A decision that has just appeared or moved takes no click: that was meant for something else.
function arm(item) {
  const buttons = all("button", item);
  for (const button of buttons) button.disabled = true;
  clearTimeout(item.arming);
  item.arming = setTimeout(() => buttons.forEach((button) => (button.disabled = false)), ARMING_MS);
}

function dress() {
  if (main.dataset.now) skew = main.dataset.now - Date.now() / 1000;
  for (const time of all("time")) {
    const at = new Date(time.dateTime);
    const year = at.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
    const form = { year, month: "short", day: "numeric", hour: "numeric", minute: "2-digit" };
    time.textContent = at.toLocaleString([], form);
    time.title = at.toString();
  }
  for (const field of all("[name=tz]")) field.value = new Date().getTimezoneOffset();
  countDown();
}

function countDown() {
  for (const label of all("[data-expires]")) {
    const left = Math.max(Math.floor(label.dataset.expires - skew - Date.now() / 1000), 0);
    const [hours, minutes] = [Math.floor(left / 3600), Math.floor(left / 60) % 60];
    label.textContent =
      hours >= 48 ? `${Math.floor(hours / 24)} days left`
      : hours ? `${hours} h ${minutes} min left`
      : `${minutes} min ${left % 60} s left`;
    label.classList.toggle("soon", left < 300);
  }
}

// What the reader has typed, opened or focused stays as it is.
function show(page) {
  const fresh = page.querySelector("main");
  const focused = document.activeElement;
  const around = focused.closest("main [id]");
  const scrolled = scrollY;
  const top = (item) => Math.round(item.getBoundingClientRect().top);
  const tops = new Map(all(".item").map((item) => [item, top(item)]));
  for (const open of all("details[open]")) page.getElementById(open.id)?.setAttribute("open", "");
  for (const kept of all("[data-keep]")) page.getElementById(kept.id)?.replaceWith(kept);
  main.replaceWith(fresh);
  main = fresh;
  document.title = page.title;
  document.getElementById("badge").textContent = page.getElementById("badge").textContent;
  dress();
  scrollTo(scrollX, scrolled);
  const twin = around && document.getElementById(around.id);
  (focused.isConnected ? focused : (twin?.querySelector("summary") ?? twin))?.focus({ preventScroll: true });
  all(".item").filter((item) => tops.get(item) !== top(item)).forEach(arm);
}

async function follow() {
  let took = 0; // A page that is slow to make is asked for less often, since runs share the server.
  for (let pause = 150; ; pause = Math.min(pause * 2, main.dataset.pace)) {
    await new Promise((resolve) => setTimeout(resolve, pause + Math.min(took * 4, 5000)));
    if (document.hidden) continue;
    const began = performance.now();
    let reached = false;
    try {
      const reply = await fetch(main.dataset.url, { headers: { "Sureloop-Seen": main.dataset.seen } });
      if (reply.status === 200 && !reply.redirected) {
        show(new DOMParser().parseFromString(await reply.text(), "text/html"));
      }
      reached = reply.ok && !reply.redirected;
    } catch {
      // The server is away. The banner says so, and the next turn tries again.
    }
    took = performance.now() - began;
    document.getElementById("offline").hidden = reached;
  }
}

document.addEventListener("click", ({ target }) => {
  if (!target.matches("[data-example]")) return;
  target.form.elements.text.value = target.textContent;
  target.form.elements.text.focus();
});

document.addEventListener("keydown", (event) => {
  const sends = event.key === "Enter" && !event.shiftKey && !event.isComposing;
  if (sends && event.target.matches(".compose textarea")) {
    event.preventDefault();
    event.target.form.requestSubmit();
  }
});

dress();
all(".item").forEach(arm);
setInterval(countDown, 1000);
if (main.dataset.url) {
  // A refused form is answered at the form's address, where a reload would send it again.
  if (document.querySelector("[role=alert]")) history.replaceState(null, "", main.dataset.url);
  follow();
}
