// The dialog in which the user goes through photos one by one, by keys or by clicks.

import { suggestedClass } from "actions";
import { card } from "cards";
import { byId } from "elements";
import { markOf, onMarksChange, setMark } from "marks";
import { closeReviews, onPlaceChange, openReview, place } from "place";
import { count } from "text";

const dialog = byId("detail");
const marked = new WeakMap(); // for each review, what Undo needs: a list of { index, before }
let shownPhoto = null;

const MOVES = {
  arrowright: () => step(1),
  n: () => step(1),
  arrowleft: () => step(-1),
  p: () => step(-1),
};

const COMMANDS = {
  k: (photo) => markByKey(photo.current),
  r: (photo) => markByKey(suggestedClass(photo)),
  x: () => markByKey(null),
  delete: () => markByKey(null),
  l: typeClass,
  u: undo,
  backspace: goBack,
  escape: () => closeReviews(),
};

/** Start at the first photo that has no mark. */
export function startReview(queue) {
  if (queue.length) openReview(queue, Math.max(0, queue.findIndex(isUnmarked)));
}

function isUnmarked(photo) {
  return markOf(photo) === undefined;
}

function current() {
  const review = place.reviews.at(-1);
  return { review, photo: review?.queue[review.index] };
}

function show() {
  const { review, photo } = current();
  if (!review) {
    shownPhoto = null;
    dialog.close();
    byId("detail-body").replaceChildren();
    return;
  }
  showProgress();
  byId("back").hidden = place.reviews.length === 1;
  if (photo === shownPhoto) return;
  shownPhoto = photo;
  byId("detail-body").replaceChildren(card(photo));
  if (!dialog.open) dialog.showModal();
  focusCard();
  byId("detail-body").scrollTop = 0;
}

function showProgress() {
  const { review } = current();
  if (!review) return;
  const left = review.queue.filter(isUnmarked).length;
  const rest = left ? `${count(left)} without a mark` : "all are marked";
  byId("progress").textContent = `${count(review.index + 1)} of ${count(review.queue.length)}; ${rest}.`;
  byId("previous").disabled = review.index === 0;
  byId("next").disabled = review.index === review.queue.length - 1;
}

function focusCard() {
  dialog.querySelector(".card").focus({ preventScroll: true });
}

function goTo(index) {
  const { review } = current();
  if (index < 0 || index >= review.queue.length) return;
  review.index = index;
  show();
}

function step(direction) {
  goTo(current().review.index + direction);
}

function goBack() {
  closeReviews(place.reviews.length - 1);
}

function markByKey(label) {
  const { photo } = current();
  if (label === undefined || photo.current === null) return;
  const before = markOf(photo);
  focusCard();
  setMark(photo, label);
  afterMark(true, before);
}

/** After a key, go on to the next photo without a mark. After a click, stay, so that the user sees what it did. */
function afterMark(byKey, before) {
  const { review } = current();
  marked.set(review, [...(marked.get(review) ?? []), { index: review.index, before }]);
  if (byKey) goTo(review.queue.findIndex((photo, index) => index > review.index && isUnmarked(photo)));
}

function typeClass() {
  dialog.querySelector("input").focus();
}

/** Undo this photo's mark. If it has none, go back to the last photo that was marked, and undo that one's. */
function undo(photo) {
  const { review } = current();
  const steps = (marked.get(review) ?? []).filter(({ index }) => !isUnmarked(review.queue[index]));
  const last = isUnmarked(photo) ? steps.at(-1) : steps.findLast(({ index }) => index === review.index);
  const { index, before } = last ?? { index: review.index };
  marked.set(
    review,
    steps.filter((other) => other !== last),
  );
  goTo(index);
  focusCard();
  if (!isUnmarked(review.queue[index])) setMark(review.queue[index], before);
}

function onKey(event) {
  const key = event.key.toLowerCase();
  if (!dialog.open || event.ctrlKey || event.metaKey || event.altKey || !(MOVES[key] || COMMANDS[key])) return;
  event.preventDefault();
  if (MOVES[key]) MOVES[key]();
  else if (!event.repeat) COMMANDS[key](current().photo); // a key that is held down must not mark photo after photo
}

export function setUpReview() {
  onPlaceChange(show);
  onMarksChange(showProgress);
  addEventListener("keydown", onKey);
  dialog.addEventListener("marked", ({ detail }) => afterMark(detail.byKey, detail.before));
  dialog.addEventListener("close", () => dialog.open || closeReviews()); // as by a phone's gesture for Back
  // Not "click": a selection of text that ends outside the dialog would close it.
  dialog.addEventListener("mousedown", ({ target }) => target === dialog && closeReviews());
  byId("close").addEventListener("click", () => closeReviews());
  byId("back").addEventListener("click", goBack);
  byId("previous").addEventListener("click", () => step(-1));
  byId("next").addEventListener("click", () => step(1));
}
