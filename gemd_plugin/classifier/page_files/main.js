// Starts the page, and handles its tabs and the keys that work outside the review.

import { setUpClassTable } from "class_table";
import { save, setUpCorrections } from "corrections";
import { data } from "data";
import { byId, make } from "elements";
import { listedMistakes, setUpLists, suspects } from "lists";
import { changedPhotos, readStoredMarks } from "marks";
import { chosenPhotos, setUpMatrix } from "matrix";
import { onPlaceChange, openTab, place, update } from "place";
import { setUpReview, startReview } from "review";
import { setUpThreshold } from "threshold";

const links = [...document.querySelectorAll("nav a")];
const QUEUES = {
  "#overview": chosenPhotos,
  "#mistakes": listedMistakes,
  "#mislabelled": () => suspects,
  "#corrections": changedPhotos,
};

function showHeader() {
  document.title = data.title;
  byId("title").textContent = data.title;
  byId("subtitle").textContent = data.subtitle;
  for (const [name, value, remark] of data.figures) {
    byId("figures").append(make("div", { class: "figure" }, name, make("b", {}, value), remark));
  }
  byId("notes").append(...data.notes.map((note) => make("li", {}, note)));
}

function showTab() {
  if (!document.querySelector(place.tab).hidden) return;
  for (const link of links) {
    link.setAttribute("aria-current", link.hash === place.tab);
    document.querySelector(link.hash).hidden = link.hash !== place.tab;
  }
  scrollTo(0, 0);
}

function reviewTab() {
  startReview(QUEUES[place.tab]());
}

function onKey(event) {
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  if (hasModifier || event.repeat || event.defaultPrevented || event.target.matches("select")) return;
  const key = event.key.toLowerCase();
  if (key === "s") save();
  if (place.reviews.length) return;
  if (key === "n") reviewTab();
  else if (links[key - 1]) openTab(links[key - 1].hash);
}

for (const link of links) {
  link.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return; // for another tab of the browser
    event.preventDefault();
    openTab(link.hash);
  });
}
byId("review-mistakes").addEventListener("click", reviewTab);
byId("review-suspects").addEventListener("click", reviewTab);
onPlaceChange(showTab);

showHeader();
setUpReview();
setUpMatrix();
setUpClassTable();
setUpThreshold();
setUpLists();
setUpCorrections();
addEventListener("keydown", onKey);
readStoredMarks();
update();
