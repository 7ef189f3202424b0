// The tabs that list the mistakes, and the photos that may be mislabelled.

import { card } from "cards";
import { classes, data, fitted, outcomeOf, surestFirst, tested } from "data";
import { byId, make, showList } from "elements";
import { openTab } from "place";
import { count } from "text";

const CARDS_AT_ONCE = 20;
const notRight = surestFirst(tested).filter((photo) => outcomeOf(photo) !== "right");
const fittedSuspects = data.suspects.fitted.map((row) => fitted[row]);
const testSuspects = data.suspects.test.map((index) => tested[index]);

export const suspects = [...fittedSuspects, ...testSuspects];

/** The photos on the tab Mistakes, in its order. */
export function listedMistakes() {
  return ["wrong", "unsure", "lacking"].flatMap(listed);
}

export function showMistakesOf(label) {
  byId("mistake-class").value = label;
  showMistakes();
  openTab("#mistakes");
}

export function setUpLists() {
  const options = classes.slice(0, data.none).map((name, value) => make("option", { value }, name));
  byId("mistake-class").append(...options);
  byId("mistake-class").addEventListener("change", showMistakes);
  byId("mistake-count").textContent = count(listed("wrong").length);
  showMistakes();

  byId("suspect-count").textContent = count(suspects.length);
  byId("review-suspects").disabled = !suspects.length;
  byId("fitted-summary").textContent = data.summaries.fitted;
  byId("test-summary").textContent = data.summaries.test;
  showList(byId("fitted-list"), fittedSuspects, (photo) => card(photo, suspects), CARDS_AT_ONCE / 2);
  showList(byId("test-list"), testSuspects, (photo) => card(photo, suspects), CARDS_AT_ONCE / 2);
}

/** The photos with this outcome, of the class that the user has chosen. */
function listed(outcome) {
  const { value } = byId("mistake-class");
  const isChosen = (photo) => value === "" || [photo.label, photo.answer].includes(Number(value));
  return notRight.filter((photo) => outcomeOf(photo) === outcome && isChosen(photo));
}

function showMistakes() {
  const queue = listedMistakes();
  const draw = (photo) => card(photo, queue);
  byId("review-mistakes").disabled = !queue.length;
  showList(byId("mistake-list"), listed("wrong"), draw, CARDS_AT_ONCE);
  if (!listed("wrong").length) byId("mistake-list").append(make("p", {}, "There are none."));
  for (const outcome of ["unsure", "lacking"]) {
    byId(`${outcome}-part`).hidden = !listed(outcome).length;
    showList(byId(`${outcome}-list`), listed(outcome), draw, CARDS_AT_ONCE / 2);
  }
}
