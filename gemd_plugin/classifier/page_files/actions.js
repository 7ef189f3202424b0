// The row of buttons that marks a photo.

import { classField, isNewClass } from "class_field";
import { classes, photosById } from "data";
import { make } from "elements";
import { markOf, onMarksChange, setMark } from "marks";

/** The class that the classifier would give the photo, if that differs from its label. */
export function suggestedClass(photo) {
  const likeliest = classes[photo.likeliest];
  return likeliest === photo.current ? undefined : likeliest;
}

/** The row sends the event "marked" when a mark is made in it. Its detail is { byKey, before }. */
export function actions(photo) {
  const row = make("div", { class: "actions", "data-photo": photo.id });
  fill(row, photo);
  return row;
}

function fill(row, photo) {
  const mark = markOf(photo);
  const choose = (label, byKey) => {
    const card = row.closest(".card");
    card.focus({ preventScroll: true }); // the button is about to go, and the focus would go with it
    setMark(photo, label);
    const detail = { byKey, before: mark };
    if (label !== undefined) card.dispatchEvent(new CustomEvent("marked", { bubbles: true, detail }));
  };
  const button = (text, key, label) => {
    // The second click of a double click would land on the button that has taken this one's place.
    const click = (event) => event.detail <= 1 && choose(label, event.detail === 0);
    return make("button", { click }, text, key ? make("kbd", { "aria-hidden": true }, key) : null);
  };

  row.dataset.shown = JSON.stringify([mark === undefined, mark]);
  if (mark !== undefined) {
    row.replaceChildren(button("Undo", "U", undefined), make("b", {}, ...markInWords(photo, mark)));
  } else if (photo.current === null) {
    row.replaceChildren(button(`Put back as ${photo.was}`, "", photo.was));
  } else {
    const suggested = suggestedClass(photo);
    row.replaceChildren(button("Keep", "K", photo.current), button("Remove", "X", null));
    if (suggested !== undefined) row.append(button(`Relabel as ${suggested}`, "R", suggested));
  }
  row.append(classField(choose));
}

function markInWords(photo, mark) {
  if (mark === photo.current) return [`Kept as ${mark}`];
  if (mark === null) return ["To be removed"];
  const words = [`To be ${photo.current === null ? "put back" : "relabelled"} as ${mark}`];
  return isNewClass(mark) && mark !== photo.was ? [...words, " ", make("mark", {}, "new class")] : words;
}

// Rows whose mark is the same are left alone, since the user may be typing in one.
onMarksChange(() => {
  for (const row of document.querySelectorAll(".actions")) {
    const photo = photosById.get(row.dataset.photo);
    const mark = markOf(photo);
    if (row.dataset.shown !== JSON.stringify([mark === undefined, mark])) fill(row, photo);
  }
});
