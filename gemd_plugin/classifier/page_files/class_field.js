// The field in which the user types a class. Only Enter, or a click on a suggestion, chooses one.

import { useArrowKeys } from "arrows";
import { classes, data } from "data";
import { make } from "elements";
import { changedPhotos, markOf } from "marks";

const MOST_SUGGESTIONS = 6;
const pageClasses = classes.slice(0, data.none);

/** Whether neither the classifier nor the test photos have this class. */
export function isNewClass(name) {
  return !pageClasses.includes(name);
}

/** `choose` gets the class's name, and whether it was chosen by a key. */
export function classField(choose) {
  const suggestions = make("div", { class: "suggestions" });
  const input = make("input", { placeholder: "Another class", "aria-label": "Another class", autocomplete: "off" });
  const field = make("div", { class: "class-field" }, input, make("kbd", { "aria-hidden": true }, "L"), suggestions);

  input.addEventListener("input", () => suggestions.replaceChildren(...suggestionsFor(input.value, choose)));
  input.addEventListener("keydown", (event) => {
    if (event.isComposing) return; // the keys belong to an input method, as for Japanese
    if (event.key === "Enter") {
      event.preventDefault();
      const name = typedClass(input.value);
      if (name && !objectionTo(name)) choose(name, true);
    } else if (event.key === "ArrowDown" || event.key === "ArrowUp") {
      event.preventDefault();
      suggestions.querySelector("button")?.focus();
    }
  });
  field.addEventListener("keydown", (event) => {
    event.stopPropagation(); // letters are text here, and not the keys of the review
    if (event.key !== "Escape" || event.isComposing) return;
    event.preventDefault();
    input.value = "";
    suggestions.replaceChildren();
    field.closest(".card").focus();
  });
  suggestions.addEventListener("mousedown", (event) => event.preventDefault()); // they hide if the field loses focus
  useArrowKeys(suggestions, "button");
  return field;
}

function suggestionsFor(text, choose) {
  const typed = typedClass(text);
  if (!typed) return [];
  const button = (name, ...words) => {
    return make("button", { tabindex: -1, click: (event) => choose(name, event.detail === 0) }, ...words);
  };
  const place = (name) => loosely(name).indexOf(loosely(text));
  const found = allClasses().filter((name) => name === typed || place(name) >= 0);
  found.sort((a, b) => (b === typed) - (a === typed) || place(a) - place(b));
  const nodes = found.slice(0, MOST_SUGGESTIONS).map((name) => button(name, name));
  if (found.includes(typed)) return nodes;
  const objection = objectionTo(typed);
  return [...nodes, objection ? make("p", {}, objection) : button(typed, "New class: ", make("b", {}, typed))];
}

/** The page's classes, and the new ones that marks have made. */
function allClasses() {
  const marked = changedPhotos().map(markOf);
  return [...new Set([...pageClasses, ...marked.filter((name) => name !== null)])];
}

/** Another spelling of a class means that class. `gemd correct` would refuse it as a new one. */
function typedClass(text) {
  const names = allClasses();
  if (!loosely(text)) return "";
  if (names.includes(text.trim())) return text.trim();
  return names.find((name) => ignoringSpelling(name) === ignoringSpelling(text)) ?? text.trim();
}

/** As `_ignoring_spelling` in matching.py. */
function ignoringSpelling(name) {
  const isNumber = /^[-+]?\d*[.,]?\d+(e[-+]?\d+)?$/i.test(name.trim());
  return isNumber ? Number(name.replace(",", ".")) : loosely(name);
}

function loosely(name) {
  return name
    .normalize()
    .toUpperCase()
    .replace(/\p{Cf}/gu, "")
    .replace(/[_\s]/g, " ")
    .trim();
}

function objectionTo(name) {
  if (!isNewClass(name)) return "";
  const answers = [classes[data.none], classes[data.unsure]].map(loosely);
  if (answers.includes(loosely(name))) return "This is an answer, and not a class. Keep the photo, or remove it.";
  if (data.numbered && !/^-?\d+$/.test(name)) return "The classes are whole numbers, so a new one must be too.";
  return "";
}
