// Deciding quickly, and never on something other than what the person was looking at.
import { all, inView } from "./dom.js";

const ARMING_MS = 600;
let offered = null; // The button that this script, and not the person, gave the focus to.

// A decision that has just appeared or moved takes no click, since that was meant for something else.
export function arm(card) {
  const buttons = all("button", card);
  for (const button of buttons) button.setAttribute("aria-disabled", "true");
  clearTimeout(card.arming);
  card.arming = setTimeout(() => buttons.forEach((b) => b.removeAttribute("aria-disabled")), ARMING_MS);
}

// Focus the first open card after `decided`, or else the first of all.
export function focusNext(decided, { scroll }) {
  const cards = all(".item");
  const start = cards.indexOf(decided.at(-1)) + 1;
  const next = [...cards.slice(start), ...cards.slice(0, start)].find(
    (card) => !decided.includes(card) && card.querySelector("form") && !card.querySelector("[aria-busy]"),
  );
  // A card with a warning has no such control. It takes the focus itself, so Enter decides nothing.
  offered = next?.querySelector("[data-first]") ?? next ?? decided.at(-1);
  offered?.focus({ preventScroll: true });
  if (scroll) next?.scrollIntoView({ block: "nearest" });
}

export function markEdited(card) {
  const edited = all(".edit textarea", card).some((field) => field.value !== field.defaultValue);
  card.toggleAttribute("data-edited", edited);
}

export function startCards() {
  if (document.querySelector("#inbox") && !location.hash) focusNext([], { scroll: false });
  all(".item").forEach(markEdited);
  document.addEventListener("keydown", (event) => {
    const card = event.target.closest(".item");
    if (!card || !event.target.matches("button")) return;
    if (event.key === " " && event.target === offered) {
      event.preventDefault(); // Somebody who did not choose this button means to scroll.
      scrollBy(0, innerHeight * (event.shiftKey ? -0.8 : 0.8));
    } else if (event.key === "Enter" && (event.repeat || !inView(event.target))) {
      event.preventDefault(); // A held key, or a card out of sight, decides nothing.
      event.target.scrollIntoView({ block: "nearest" });
    }
  });
  document.addEventListener("focusout", ({ target }) => {
    if (target === offered && document.hasFocus()) offered = null;
  });
}
