// The confusion matrix, and the photos of its chosen cell. Only cells that hold photos are elements, so that hundreds
// of classes stay light.

import { setTabStop, useArrowKeys } from "arrows";
import { tile } from "cards";
import { classes, data, fitted, outcomeOf, surestFirst, tested } from "data";
import { byId, make, showList, showTable } from "elements";
import { startReview } from "review";
import { chance, count, plural } from "text";

const MOST_CLASSES = 20; // with more, the matrix first shows only the most confused ones
const MOST_CONFUSIONS = 12;
const TILES_AT_ONCE = 60;

const cells = new Map();
const rowSizes = classes.map(() => 0);
for (const photo of surestFirst(tested)) {
  const { label, answer } = photo;
  const id = `${label} ${answer}`;
  if (!cells.has(id)) cells.set(id, { id, label, answer, outcome: outcomeOf(photo), photos: [] });
  cells.get(id).photos.push(photo);
  rowSizes[label]++;
}
const largestFirst = [...cells.values()].sort((a, b) => b.photos.length - a.photos.length);
const confusions = largestFirst.filter((cell) => cell.outcome === "wrong");
let chosen = confusions[0] ?? largestFirst[0];

export function chosenPhotos() {
  return chosen.photos;
}

export function setUpMatrix() {
  byId("matrix-scope").hidden = data.none <= MOST_CLASSES || !confusions.length;
  byId("matrix-scope").addEventListener("change", showMatrix);
  byId("review-cell").addEventListener("click", () => startReview(chosen.photos));
  useArrowKeys(byId("matrix"), "button", (button) => showCell(cells.get(button.dataset.cell)));
  useArrowKeys(byId("cell-photos"), ".tile");
  useArrowKeys(byId("confusions"), ".choice");
  showMatrix();
  showConfusions();
}

function shownClasses() {
  const scope = byId("matrix-scope");
  if (scope.hidden || scope.value === "all") return [...classes.keys()];
  const confused = new Set(confusions.flatMap((cell) => [cell.label, cell.answer]));
  return [...new Set([...[...confused].slice(0, MOST_CLASSES), data.unsure])].sort((a, b) => a - b);
}

function showMatrix() {
  const answers = new Set(largestFirst.map((cell) => cell.answer));
  const rows = shownClasses().filter((label) => label < data.known || rowSizes[label]);
  const columns = shownClasses().filter((label) => label < data.known || answers.has(label));
  const area = (row, column) => `grid-area: ${row + 2} / ${column + 2};`; // the headings are row -1 and column -1
  const heading = (kind, label, style) => {
    return make("div", { class: `${kind} name`, title: classes[label], style }, classes[label]);
  };
  const nodes = [
    make("div", { class: "corner", style: area(-1, -1) }),
    make("div", { class: "ground" }),
    ...rows.map((label, row) => heading("row", label, area(row, -1))),
    ...columns.map((label, column) => heading("column", label, area(-1, column))),
  ];
  for (const cell of cells.values()) {
    const [row, column] = [rows.indexOf(cell.label), columns.indexOf(cell.answer)];
    if (row >= 0 && column >= 0) nodes.push(cellButton(cell, area(row, column)));
  }
  const side = Math.max(22, Math.min(64, Math.floor(460 / Math.max(rows.length, columns.length))));
  byId("matrix").style = `--largest-cell: ${side}px; --rows: ${rows.length}; --columns: ${columns.length}`;
  byId("matrix").replaceChildren(...nodes);
  showCell(chosen);
}

function cellButton(cell, area) {
  const depth = 0.12 + 0.88 * Math.sqrt(cell.photos.length / rowSizes[cell.label]);
  const attributes = {
    class: `${cell.outcome}-cell${depth > 0.7 ? " deep" : ""}`,
    title: `Labelled ${classes[cell.label]}, answered ${classes[cell.answer]}`,
    style: `${area} --depth: ${depth}`,
    "data-cell": cell.id,
    click: () => openCell(cell),
  };
  return make("button", attributes, `${cell.photos.length}`);
}

/** In a small window the photos lie below the matrix, so they are scrolled into view. */
function openCell(cell) {
  showCell(cell);
  byId("cell").scrollIntoView({ block: "nearest" });
}

function showCell(cell) {
  chosen = cell;
  const button = byId("matrix").querySelector(`[data-cell="${cell.id}"]`);
  byId("matrix").querySelector(".chosen")?.classList.remove("chosen");
  button?.classList.add("chosen");
  setTabStop(byId("matrix"), "button", button ?? undefined);

  const name = (label, kind) => make("span", { class: kind }, classes[label]);
  const title = ["Labelled ", name(cell.label, "right"), ", answered ", name(cell.answer, cell.outcome)];
  byId("cell-title").replaceChildren(...title);
  const photos = plural(rowSizes[cell.label], "photo");
  byId("cell-summary").textContent = `${count(cell.photos.length)} of this class's ${photos}.`;
  const caption = (photo) => (cell.answer === data.none ? undefined : `${chance(photo.confidence)} sure`);
  showList(byId("cell-photos"), cell.photos, (photo) => tile(photo, cell.photos, caption(photo)), TILES_AT_ONCE);
  setTabStop(byId("cell-photos"), ".tile");
  byId("cell-photos").scrollTop = 0;
  showResembled(cell);
}

function showResembled(cell) {
  const isOtherClass = cell.answer !== cell.label && cell.answer < data.known;
  const rows = new Set(isOtherClass ? cell.photos.flatMap((photo) => photo.nearAnswer) : []);
  const photos = [...rows].slice(0, 4).map((row) => fitted[row]);
  const [title, tiles] = byId("cell-nearest").children;
  byId("cell-nearest").hidden = !photos.length;
  title.textContent = `The fitted photos of ${classes[cell.answer]} that they resemble`;
  tiles.replaceChildren(...photos.map((photo) => tile(photo, photos)));
}

function showConfusions() {
  if (!confusions.length) {
    byId("confusions").replaceWith(make("p", {}, "There are none."));
    return;
  }
  const line = (cell) => [classes[cell.label], classes[cell.answer], count(cell.photos.length)];
  const lines = confusions.slice(0, MOST_CONFUSIONS).map(line);
  const choose = (row) => openCell(confusions[row]);
  showTable(byId("confusions"), ["Label", "Answer", "Photos"], lines, { names: 2, choose });
}
