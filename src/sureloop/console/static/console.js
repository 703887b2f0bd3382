// Every page and form works without this script. It keeps a page up to date, and sends forms
// without leaving the page.
import { arm, startCards } from "./cards.js";
import { all, localize, tick } from "./dom.js";
import { restoreDrafts, startForms } from "./forms.js";
import { follow } from "./live.js";

// A link to a call opens that call's row.
function openTarget() {
  const target = document.getElementById(location.hash.slice(1));
  if (!target?.matches("details")) return;
  target.open = true;
  target.scrollIntoView();
}

// A shared link lacks the private path that a token's cookie holds for. Unlike a cookie, local
// storage is closed to other ports, so it can keep that path for the sign-in page to try.
function reuseSignIn() {
  const base = document.querySelector(".brand").pathname.slice(0, -1);
  const key = `sureloop ${base.replace(/\/[0-9a-f]{24}$/, "")}`;
  const [known, wanted] = [localStorage.getItem(key), document.querySelector("[name=next]")];
  if (document.querySelector("main").dataset.person) localStorage.setItem(key, base);
  else if (known && wanted && !location.pathname.startsWith(known) && !all("[role=alert]").length) {
    location.replace(known + wanted.value + location.hash);
  }
}

reuseSignIn();
localize(document);
setInterval(() => tick(document), 1000);
restoreDrafts();
startForms();
all(".item, .approve-all").forEach(arm);
startCards();
openTarget();
for (const link of all(".notices a")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    history.scrollRestoration = link.closest("#arrivals") ? "manual" : "auto";
    location.reload();
  });
}
addEventListener("hashchange", openTarget);
if (document.querySelector(".chat") && !location.hash) scrollTo(0, document.body.scrollHeight);
if (document.querySelector("main[data-url]")) follow();
