// The user's marks. A mark is the class that a photo should have: its present one to keep it, or null to remove it.
//
// The browser stores each mark as an item of its own, under the photo's id. So two tabs never write over each other's
// marks, and the page of a later round finds the marks that were not applied yet.

import { data, fitted, photosById } from "data";

const PREFIX = "gemd mark ";
// By a photo's id, { change, kept, revision, time, saved }. With neither of the first two, a mark was undone.
const choices = new Map();
const listeners = [];
// The marks in the files of earlier rounds that `gemd correct` has not applied yet.
const waiting = new Map(data.rounds.waiting.map(([row, label]) => [fitted[row].id, label]));
let storageWorks = true;

/** Return the photo's mark, or undefined if it has none. */
export function markOf(photo) {
  const choice = choices.get(photo.id);
  // `gemd correct` has changed this fitted photo since. But a change that is in no file yet must not be lost.
  const isOutOfDate = choice?.revision < photo.revision && (choice.saved || choice.change === undefined);
  if (!choice || isOutOfDate) return waiting.get(photo.id);
  if (choice.change !== undefined && choice.change !== photo.current) return choice.change;
  return choice.kept === photo.current ? choice.kept : undefined;
}

/** Mark a photo. The mark undefined takes its mark away. */
export function setMark(photo, mark) {
  const choice = { revision: photo.revision, time: Date.now() };
  if (mark === photo.current) choice.kept = mark;
  else choice.change = mark;
  // A change that is applied on this page may still be open on an earlier one, so Keep and Undo leave it.
  const wasApplied = choices.get(photo.id)?.change === photo.current;
  if (wasApplied && choice.change === undefined) choice.change = photo.current;
  store(photo, choice);
  notify();
}

/** Record that the present marks are in a file. */
export function setMarksSaved() {
  for (const photo of changedPhotos()) {
    const choice = choices.get(photo.id);
    if (choice?.change === markOf(photo)) store(photo, { ...choice, revision: photo.revision, saved: true });
  }
}

function store(photo, choice) {
  choices.set(photo.id, choice);
  withStorage((storage) => storage.setItem(PREFIX + photo.id, JSON.stringify(choice)));
}

export function isChanged(photo) {
  const mark = markOf(photo);
  return mark !== undefined && mark !== photo.current;
}

/** The photos that are marked to be relabelled or removed, in the order of marking. */
export function changedPhotos() {
  const ids = new Set([...waiting.keys(), ...choices.keys()]);
  const timeOf = (photo) => choices.get(photo.id)?.time ?? 0;
  const changed = [...ids].map((id) => photosById.get(id)).filter(isChanged);
  return changed.sort((a, b) => timeOf(a) - timeOf(b));
}

/** Whether the marks outlast this tab. A browser may forbid storage, or have no room left. */
export function marksAreStored() {
  return storageWorks;
}

export function onMarksChange(listener) {
  listeners.push(listener);
}

/** Take in the marks of other tabs and of earlier visits. */
export function readStoredMarks(keys) {
  withStorage((storage) => {
    for (const key of keys ?? Object.keys(storage)) {
      const id = key.slice(PREFIX.length);
      const stored = key.startsWith(PREFIX) && photosById.has(id) && JSON.parse(storage.getItem(key));
      if (stored && stored.time >= (choices.get(id)?.time ?? 0)) choices.set(id, stored);
    }
  });
  notify();
}

function withStorage(action) {
  try {
    action(localStorage);
  } catch {
    storageWorks = false;
  }
}

function notify() {
  for (const listener of listeners) listener();
}

addEventListener("storage", ({ key }) => key && readStoredMarks([key]));
addEventListener("pageshow", () => readStoredMarks());
