// The tab that lists the marks, and what earlier rounds have applied.

import { actions } from "actions";
import { tile } from "cards";
import { rowsToSave, saveCsv } from "csv";
import { correctedEarlier, data } from "data";
import { byId, make, showList } from "elements";
import { changedPhotos, marksAreStored, onMarksChange } from "marks";
import { count, plural } from "text";

const LINES_AT_ONCE = 100;
let savedRows = JSON.stringify(rowsToSave());

export function setUpCorrections() {
  byId("save").addEventListener("click", save);
  onMarksChange(showMarks);
  showEarlierRounds();
  addEventListener("beforeunload", (event) => {
    if (!marksAreStored() && JSON.stringify(rowsToSave()) !== savedRows) event.preventDefault();
  });
}

export function save() {
  if (byId("save").disabled) return;
  saveCsv();
  savedRows = JSON.stringify(rowsToSave());
}

function showMarks() {
  const photos = changedPhotos();
  const sets = new Set(rowsToSave().map(([, , , set]) => set));
  byId("mark-count").textContent = count(photos.length);
  byId("save").disabled = !sets.size;
  byId("not-stored").hidden = marksAreStored();
  byId("nothing-marked").hidden = photos.length > 0;
  byId("how-to-apply").hidden = !sets.size;
  const correct = sets.has("fitted") ? `${data.commands.correct}\n` : "";
  const flag = sets.has("test") ? " --corrections corrections.csv" : "";
  byId("apply-commands").textContent = correct + data.commands.score + flag;

  // The list keeps its length, its scroll position and the focus.
  const list = byId("mark-list");
  const lines = () => [...list.querySelectorAll(".card")];
  const focused = lines().findIndex((line) => line.contains(document.activeElement));
  const top = scrollY;
  const draw = (photo) => line(photo, photos, `A ${photo.set} photo, labelled `, photo.current ?? photo.was);
  showList(list, photos, draw, LINES_AT_ONCE, Math.max(LINES_AT_ONCE, lines().length));
  scrollTo(scrollX, top);
  if (focused >= 0) (lines()[focused] ?? lines().at(-1))?.focus({ preventScroll: true });
}

function showEarlierRounds() {
  const { summary, notFound } = data.rounds;
  byId("earlier-part").hidden = !summary;
  byId("applied-note").hidden = !summary;
  byId("applied-note").textContent = summary;
  const others = notFound.length ? ` So are ${plural(notFound.length, "row")} for photos that were not scored.` : "";
  byId("earlier-summary").textContent = `${summary} These corrections are saved again with the new ones.${others}`;
  const draw = (photo) => {
    if (photo.current === null) return line(photo, correctedEarlier, "Removed from ", photo.was);
    return line(photo, correctedEarlier, `Relabelled from ${photo.was} to `, photo.current);
  };
  showList(byId("earlier-list"), correctedEarlier, draw, LINES_AT_ONCE);
}

function line(photo, queue, words, className) {
  const title = make("h3", {}, words, make("b", {}, className));
  const details = make("div", {}, title, make("p", {}, photo.name), actions(photo));
  return make("div", { class: "card line", tabindex: -1 }, tile(photo, queue), details);
}
