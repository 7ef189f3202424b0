// Shows the data that page.py embeds. Names enter the page only as text nodes and attribute values, never as markup.
"use strict";

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const { classes, tested, fitted } = data;
const BATCH = 20; // cards drawn at a time
const MATRIX_CLASSES = 20;

const count = (number) => number.toLocaleString("en");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share) => (share === null ? "–" : `${(100 * share).toFixed(1)}%`);
const chance = (share) => (share > 0.99 ? "over 99%" : share < 0.01 ? "under 1%" : `${Math.round(100 * share)}%`);

/** An element. Attributes that are functions become listeners, and strings among the children become text. */
function make(tag, attributes = {}, ...children) {
  const drawn = ["path", "text"].includes(tag);
  const node = drawn ? document.createElementNS($("curve").namespaceURI, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.filter((child) => child !== null));
  return node;
}

/** Fill `place` with the first items, and a button for the next. */
function list(place, items, draw, size = BATCH, start = 0) {
  if (!start) place.replaceChildren();
  place.append(...items.slice(start, start + size).map(draw));
  const left = items.length - start - size;
  if (left <= 0) return;
  const click = (event) => {
    event.target.remove();
    list(place, items, draw, size, start + size);
  };
  place.append(make("button", { class: "more", click }, `Show more (${count(left)} left)`));
}

/** The first `names` columns hold names. `choose` makes the rows clickable, and `sort` the header. */
function table(place, header, rows, { names = 0, choose, sort } = {}) {
  const cell = (tag, content, column) => {
    const title = typeof content === "string" ? content : "";
    return make(tag, column < names ? { class: "name", title } : {}, content);
  };
  const heading = (text, column) => cell("th", sort ? make("button", { click: () => sort(column) }, text) : text, column);
  const line = (row, number) => {
    const keydown = (event) => event.key === "Enter" && choose(number);
    const attributes = choose ? { tabindex: 0, click: () => choose(number), keydown } : {};
    return make("tr", attributes, ...row.map((content, column) => cell("td", content, column)));
  };
  place.replaceChildren(make("tr", {}, ...header.map(heading)), ...rows.map(line));
}

// Corrections

const photos = [...fitted, ...tested];
photos.forEach((photo, number) => Object.assign(photo, { number, set: number < fitted.length ? "fitted" : "test" }));
const marks = new Map(); // a photo's number: its new label, or null to remove it

function remember(action) {
  try {
    action(localStorage, `gemd ${data.id}`);
  } catch {} // a browser may forbid storage; the marks then last as long as the tab
}

function mark(photo, label) {
  if (label === undefined || label === classes[photo.label]) marks.delete(photo.number);
  else marks.set(photo.number, label);
  remember((storage, key) => storage.setItem(key, JSON.stringify([...marks])));
  for (const node of document.querySelectorAll(`[data-photo="${photo.number}"]`)) {
    if (node.matches(".actions")) node.replaceWith(actions(photo));
    else badge(node, photo);
  }
  showMarks();
}

function badge(node, photo) {
  if (marks.has(photo.number)) node.dataset.mark = marks.get(photo.number) === null ? "remove" : "relabel";
  else if (photo.set === "fitted" && photo.likeliest !== undefined) node.dataset.mark = "doubtful label";
  else delete node.dataset.mark;
  return node;
}

function actions(photo) {
  const button = (text, label) => make("button", { click: () => mark(photo, label) }, text);
  const row = (...children) => make("div", { class: "actions", "data-photo": photo.number }, ...children);
  if (marks.has(photo.number)) {
    const label = marks.get(photo.number);
    return row(make("b", {}, label === null ? "To be removed" : `To be relabelled as ${label}`), button("Undo"));
  }
  const change = ({ target }) => {
    const label = classes.includes(target.value) ? target.value : target.value.trim();
    if (label) setTimeout(() => mark(photo, label)); // not while the field is losing its focus
  };
  const guess = photo.likeliest ?? photo.label;
  return row(
    guess === photo.label ? null : button(`Relabel as ${classes[guess]}`, classes[guess]),
    make("input", { list: "class-names", placeholder: "Another class", "aria-label": "Another class", change }),
    button("Remove", null),
  );
}

function showMarks() {
  $("mark-count").textContent = count(marks.size);
  $("save").disabled = !marks.size;
  const line = (photo) => {
    const title = make("h3", {}, `A ${photo.set} photo, labelled `, make("b", {}, classes[photo.label]));
    return make("div", { class: "card" }, tile(photo), make("div", {}, title, make("p", {}, photo.name), actions(photo)));
  };
  list($("mark-list"), [...marks.keys()].map((number) => photos[number]), line, 5 * BATCH);
  if (!marks.size) $("mark-list").append(make("p", {}, "Nothing is marked yet. Click any photo to relabel or remove it."));
}

function saveMarks() {
  // As in every CSV of gemd, an apostrophe goes before what a spreadsheet would take for a formula.
  const cell = (text) => `"${text.replace(/^(?=[\t\r]|\s*[=+\-@])/, "'").replaceAll('"', '""')}"`;
  const rows = [...marks].map(([number, label]) => {
    const { name, set, key } = photos[number];
    return [name, label === null ? "remove" : "relabel", label ?? "", set, key].map(cell).join();
  });
  const file = new Blob(["\ufeff", ["path,action,label,set,key", ...rows, ""].join("\r\n")], { type: "text/csv" });
  make("a", { href: URL.createObjectURL(file), download: "corrections.csv" }).click();
}

// Photos

function picture(content, alt) {
  if (!content) return make("span", { class: "absent" }, "Not found");
  return make("img", { src: `data:image/webp;base64,${content}`, alt });
}

function tile(photo, caption = photo.name.split(/[/\\]/).pop()) {
  const click = () => {
    $("detail-body").replaceChildren(card(photo));
    if (!$("detail").open) $("detail").showModal();
  };
  const attributes = { class: "tile", title: photo.name, "data-photo": photo.number, click };
  return badge(make("button", attributes, picture(photo.image, photo.name), make("span", { class: "name" }, caption)), photo);
}

/** A photo, its heat map, and the nearest fitted photos of its likeliest class and of its label. */
function card(photo) {
  const group = (kind, title, tiles) =>
    make("div", { class: kind }, make("h4", { class: "name" }, title), make("div", { class: "tiles" }, ...tiles));
  const nearest = (label, numbers) =>
    numbers?.length ? group("nearest", `Nearest fitted photos of ${classes[label]}`, numbers.map((k) => tile(fitted[k]))) : null;
  const own = [tile(photo)];
  if (photo.heat) own.push(make("div", { class: "tile heat" }, picture(photo.heat, "Heat map"), make("span", {}, "Heat map")));

  const title = make("h3", {}, "Labelled ", make("b", { class: "right" }, classes[photo.label]));
  if (photo.answer === data.none) {
    title.append(", answered ", make("b", { class: "wrong" }, classes[data.none]), `; the likeliest is ${classes[photo.likeliest]}`);
  } else if (photo.likeliest !== undefined) {
    const answer = make("b", { class: photo.likeliest === photo.label ? "right" : "wrong" }, classes[photo.likeliest]);
    title.append(photo.set === "test" ? ", answered " : ", looks like ", answer, ` (${chance(photo.confidence)})`);
  }
  const evidence = make(
    "div",
    { class: "evidence" },
    group("own", photo.set === "test" ? "Test photo" : "Fitted photo", own),
    photo.likeliest === photo.label ? null : nearest(photo.likeliest, photo.nearAnswer),
    nearest(photo.label, photo.nearLabel),
  );
  return make("div", { class: "card" }, title, make("p", {}, photo.name), evidence, actions(photo));
}

// The confusion matrix. Only cells that hold photos are elements, so that hundreds of classes stay light.

const cells = new Map();
for (const photo of tested) {
  const id = `${photo.label} ${photo.answer}`;
  if (!cells.has(id)) cells.set(id, { id, label: photo.label, answer: photo.answer, right: photo.right, photos: [] });
  cells.get(id).photos.push(photo);
}
const rowSizes = classes.map(() => 0);
tested.forEach((photo) => rowSizes[photo.label]++);
const confused = [...cells.values()].filter((cell) => !cell.right).sort((a, b) => b.photos.length - a.photos.length);
let chosen = confused[0] ?? cells.values().next().value;

function showMatrix() {
  let shown = new Set(classes.keys());
  if (!$("matrix-scope").hidden && $("matrix-scope").value === "worst") {
    shown = new Set([...new Set(confused.flatMap((cell) => [cell.label, cell.answer]))].slice(0, MATRIX_CLASSES));
  }
  const order = [...shown].sort((a, b) => a - b);
  const rows = order.filter((k) => k < data.known || rowSizes[k]);
  const columns = order.filter((k) => k < data.known || k === data.none);
  const side = Math.max(22, Math.min(64, Math.floor(460 / Math.max(rows.length, columns.length))));
  const at = (row, column) => `grid-area: ${row + 2} / ${column + 2};`;
  const heading = (kind, k, style) => make("div", { class: `${kind} name`, title: classes[k], style }, classes[k]);
  const nodes = [
    make("div", { class: "corner", style: at(-1, -1) }),
    make("div", { class: "ground" }),
    ...rows.map((k, row) => heading("row", k, at(row, -1))),
    ...columns.map((k, column) => heading("column", k, at(-1, column))),
  ];
  for (const cell of cells.values()) {
    if (!shown.has(cell.label) || !shown.has(cell.answer)) continue;
    const depth = 0.12 + 0.88 * Math.sqrt(cell.photos.length / rowSizes[cell.label]);
    const colours = `background: rgb(var(--${cell.right ? "right" : "wrong"}) / ${depth}); color: ${depth > 0.7 ? "white" : "inherit"}`;
    const title = `Labelled ${classes[cell.label]}, answered ${classes[cell.answer]}`;
    const style = at(rows.indexOf(cell.label), columns.indexOf(cell.answer)) + colours;
    nodes.push(make("button", { title, style, "data-cell": cell.id, click: () => showCell(cell) }, `${cell.photos.length}`));
  }
  $("matrix").style = `--cell: ${side}px; grid-template: auto repeat(${rows.length}, ${side}px) / auto repeat(${columns.length}, ${side}px)`;
  $("matrix").replaceChildren(...nodes);
  showCell(chosen);
}

function showCell(cell) {
  chosen = cell;
  $("matrix").querySelector(".chosen")?.classList.remove("chosen");
  $("matrix").querySelector(`[data-cell="${cell.id}"]`)?.classList.add("chosen");
  const name = (k, kind) => make("span", { class: kind }, classes[k]);
  $("cell-title").replaceChildren("Labelled ", name(cell.label, "right"), ", answered ", name(cell.answer, cell.right ? "right" : "wrong"));
  $("cell-summary").textContent = `${count(cell.photos.length)} of this class's ${plural(rowSizes[cell.label], "photo")}. Click one for details.`;
  const sorted = [...cell.photos].sort((a, b) => b.confidence - a.confidence);
  const caption = (photo) => (cell.answer === data.none ? undefined : `${chance(photo.confidence)} sure`);
  list($("cell-photos"), sorted, (photo) => tile(photo, caption(photo)), 3 * BATCH);
  $("cell-photos").scrollTop = 0;
  const near = cell.right || cell.answer === data.none ? [] : [...new Set(sorted.flatMap((photo) => photo.nearAnswer))];
  $("cell-nearest").hidden = !near.length;
  $("cell-nearest").firstElementChild.textContent = `The fitted photos of ${classes[cell.answer]} that they resemble`;
  $("cell-nearest").lastElementChild.replaceChildren(...near.slice(0, 4).map((k) => tile(fitted[k])));
}

// The other parts of the overview

function showClasses(column = 2) {
  const key = (row) => (column ? (row[column] ?? 2) : row[0]);
  const rows = [...data.byClass].sort((a, b) => key(a) - key(b));
  const bar = (share) => make("span", {}, percent(share), make("i", { class: "bar", style: `--share: ${100 * share}%` }));
  const lines = rows.map(([k, size, recall, precision]) => [classes[k], count(size), bar(recall), bar(precision)]);
  const header = ["Class", "Photos", "Recall", "Precision"].map((text, place) => (place === column ? `${text} ↑` : text));
  const choose = (row) => {
    $("mistake-class").value = rows[row][0];
    showMistakes();
    location.hash = "mistakes";
  };
  table($("classes"), header, lines, { names: 1, choose, sort: showClasses });
}

function showConfusions() {
  const lines = confused.slice(0, 12).map((cell) => [classes[cell.label], classes[cell.answer], count(cell.photos.length)]);
  const choose = (row) => {
    showCell(confused[row]);
    $("cell").scrollIntoView();
  };
  if (lines.length) table($("confusions"), ["Label", "Answer", "Photos"], lines, { names: 2, choose });
  else $("confusions").replaceWith(make("p", {}, "There are none."));
}

function showThreshold() {
  const [threshold, answered, accuracy] = data.curve[$("threshold").value];
  const floor = Math.min(0.8, Math.floor(5 * Math.min(...data.curve.flatMap((row) => [row[1], row[2] ?? 1]))) / 5);
  const x = (share) => 44 + 500 * share;
  const y = (share) => 204 - (176 * (share - floor)) / (1 - floor);
  const stroke = (d, colour, width = 1) => make("path", { d, fill: "none", style: `stroke: ${colour}`, "stroke-width": width });
  const text = (left, top, words, anchor, style = "") => make("text", { x: left, y: top, "text-anchor": anchor, style }, words);
  const parts = [text(x(0.5), 237, "Threshold", "middle")];
  for (let step = 0; step <= 4; step++) {
    const level = floor + ((1 - floor) * step) / 4;
    parts.push(stroke(`M${x(0)} ${y(level)}H${x(1)}`, "var(--line)"), text(38, y(level) + 4, `${Math.round(100 * level)}%`, "end"));
    parts.push(text(x(step / 4), 220, `${25 * step}%`, "middle"));
  }
  for (const [column, name, left, colour] of [[2, "Accuracy of the answers", 0, "rgb(var(--right))"], [1, "Share answered", 0.36, "rgb(var(--wrong))"]]) {
    const points = data.curve.filter((row) => row[column] !== null).map((row) => `${x(row[0])} ${y(row[column])}`);
    parts.push(stroke(points.length ? `M${points.join("L")}` : "", colour, 2.5), text(x(left), 14, `● ${name}`, "start", `fill: ${colour}`));
  }
  $("curve").replaceChildren(...parts, stroke(`M${x(threshold)} ${y(1)}V${y(floor)}`, "var(--ink)"));
  const bold = (words) => make("b", {}, words);
  $("threshold-effect").replaceChildren(
    "At ", bold(chance(threshold).replace("under 1", "0")), ", it answers ", bold(percent(answered)), " of the photos",
    ...(accuracy === null ? ["."] : [", and ", bold(percent(accuracy)), " of those answers are right."]),
  );
}

// The lists

const mistakes = tested.filter((photo) => !photo.right).sort((a, b) => b.confidence - a.confidence);

function showMistakes() {
  const { value } = $("mistake-class");
  const found = mistakes.filter((photo) => value === "" || photo.label === +value || photo.answer === +value);
  list($("mistake-list"), found, card);
  if (!found.length) $("mistake-list").append(make("p", {}, "There are none."));
}

function showTab() {
  const tabs = [...document.querySelectorAll("nav a")];
  const current = tabs.find((tab) => tab.hash === location.hash) ?? tabs[0];
  for (const tab of tabs) {
    tab.setAttribute("aria-current", tab === current);
    $(tab.hash.slice(1)).hidden = tab !== current;
  }
  scrollTo(0, 0);
}

remember((storage, key) => JSON.parse(storage.getItem(key) ?? "[]").forEach((entry) => marks.set(...entry)));
document.title = $("title").textContent = data.title;
$("subtitle").textContent = data.subtitle;
$("figures").append(...data.figures.map(([name, value, remark]) => make("div", { class: "figure" }, name, make("b", {}, value), remark)));
$("notes").append(...data.notes.map((note) => make("li", {}, note)));
const labels = [...classes.entries()].filter(([k]) => k !== data.none);
$("class-names").append(...labels.map(([, value]) => make("option", { value })));
$("mistake-class").append(...[["", "All classes"], ...labels].map(([value, name]) => make("option", { value }, name)));
$("mistake-count").textContent = count(mistakes.length);
$("suspect-count").textContent = count(data.suspects.fitted.length + data.suspects.test.length);
for (const [set, among] of [["fitted", fitted], ["test", tested]]) {
  $(`${set}-summary`).textContent = data.summaries[set];
  list($(`${set}-list`), data.suspects[set].map((k) => among[k]), card, BATCH / 2);
}
table($("thresholds"), ["Threshold", "Answered", "Accuracy"], data.thresholds.map(([level, ...shares]) => [chance(level), ...shares.map(percent)]));
$("matrix-scope").hidden = classes.length <= MATRIX_CLASSES || !confused.length;
$("matrix-scope").onchange = showMatrix;
$("mistake-class").onchange = showMistakes;
$("threshold").oninput = showThreshold;
$("save").onclick = saveMarks;
$("detail").onclick = ({ target }) => target === $("detail") && target.close();
onhashchange = showTab;
for (const show of [showMatrix, showClasses, showConfusions, showThreshold, showMistakes, showMarks, showTab]) show();
