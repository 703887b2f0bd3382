// Sends forms without leaving the page, and keeps what was typed until it has been sent.
import { focusNext, markEdited } from "./cards.js";
import { all } from "./dom.js";
import { notify, refresh, signedOut } from "./live.js";

const TYPED = "form[method=post] :is(textarea, select, input[type=text]), textarea[form]";
// A form's id names its call or conversation, so a draft can come back only to its own box.
const draftKey = (field) =>
  JSON.stringify([document.querySelector("main").dataset.person, field.form.getAttribute("id"), field.name]);

export function restoreDrafts() {
  for (const field of all(TYPED)) {
    const draft = sessionStorage.getItem(draftKey(field));
    if (draft === null || (field.options && ![...field.options].some((o) => o.value === draft))) continue;
    field.value = draft;
    field.closest("details")?.setAttribute("open", "");
  }
}

function complain(form, text) {
  const place = form.closest(".item, .approve-all, .card") ?? form;
  place.querySelector(":scope > [data-local]")?.remove();
  if (!text) return;
  const banner = Object.assign(document.createElement("p"), { className: "banner bad", textContent: text });
  banner.setAttribute("role", "alert");
  banner.dataset.local = "yes";
  place.append(banner);
}

// Empty the fields that still hold what was sent. The person may have gone on typing.
function clear(form, sent) {
  for (const field of [...form.elements].filter((field) => field.matches(`${TYPED}, [type=file]`))) {
    if (field.options || (field.type !== "file" && sent.get(field.name) !== field.value)) continue;
    sessionStorage.removeItem(draftKey(field));
    if (!field.closest(".item")) field.value = "";
  }
  if (form.elements.nonce) form.elements.nonce.value = crypto.getRandomValues(new Uint32Array(4)).join("-");
}

// Returns the address of the page that shows the result, or nothing if the form was refused.
async function post(form, data) {
  const body = form.enctype === "multipart/form-data" ? data : new URLSearchParams(data);
  const options = { method: "POST", body, headers: { Accept: "application/json" }, redirect: "manual" };
  try {
    const reply = await fetch(form.getAttribute("action"), options);
    if (signedOut(reply)) {
      notify("signed-out");
      return complain(form, "This was not sent, because your sign-in has ended.");
    }
    const { url, detail } = await reply.json();
    complain(form, detail);
    return url;
  } catch {
    complain(form, "The server did not answer, so this may not have been recorded. Try again.");
  }
}

async function send(event) {
  const form = event.target;
  if (form.method !== "post") return;
  event.preventDefault();
  if (form.ariaBusy || event.submitter?.ariaDisabled) return;
  const card = form.closest(".item");
  const cards = card ? [card] : form.matches(".approve-all") ? all(".item", form.closest(".group")) : [];
  if (!card && cards.some((other) => other.hasAttribute("data-edited"))) {
    return complain(form, "One of these calls has changed values. Approve that one by itself first.");
  }
  const data = new FormData(form, event.submitter);
  form.ariaBusy = "true";
  if (cards.length && !form.closest(".chat")) {
    focusNext(cards, { scroll: document.activeElement.matches(":focus-visible") });
  }
  const url = await post(form, data);
  form.ariaBusy = null;
  if (!url) {
    if (card) card.focus(); // So that the next Enter does not go on past the refusal.
    return refresh();
  }
  clear(form, data);
  if (cards.length || new URL(url, location).pathname === location.pathname) refresh();
  else location.assign(url);
}

export function startForms() {
  document.addEventListener("submit", send);
  document.addEventListener("input", ({ target }) => {
    if (target.matches(TYPED)) sessionStorage.setItem(draftKey(target), target.value);
    if (target.closest(".edit")) markEdited(target.closest(".item"));
  });
  document.addEventListener("click", ({ target }) => {
    if (!target.matches("[data-example]")) return;
    target.form.elements.text.value = target.textContent;
    target.form.elements.text.focus();
  });
  document.addEventListener("keydown", (event) => {
    const sends = event.key === "Enter" && !event.shiftKey && !event.isComposing;
    if (sends && event.target.matches("[data-enter-sends]")) {
      event.preventDefault();
      event.target.form.requestSubmit(event.target.form.querySelector("button.primary"));
    }
  });
}
