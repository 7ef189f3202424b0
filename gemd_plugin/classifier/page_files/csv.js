// Saves the marks as a CSV file. It repeats the rows of earlier rounds, so the newest file is always enough.

import { correctedEarlier, data } from "data";
import { make } from "elements";
import { changedPhotos, isChanged, markOf, readStoredMarks, setMarksSaved } from "marks";

export function rowsToSave() {
  const earlier = correctedEarlier.filter((photo) => !isChanged(photo));
  return [
    ...data.rounds.notFound.map((photo) => row(photo, "test", photo.now)),
    ...earlier.map((photo) => row(photo, "test", photo.current)),
    ...changedPhotos().map((photo) => row(photo, photo.set, markOf(photo))),
  ];
}

export function saveCsv() {
  readStoredMarks(); // the news of another tab's last mark may still be on its way
  const lines = ["path,action,label,set,key", ...rowsToSave().map((cells) => cells.map(quoted).join())];
  const file = new Blob(["\ufeff", lines.join("\r\n"), "\r\n"], { type: "text/csv" });
  make("a", { href: URL.createObjectURL(file), download: "corrections.csv" }).click();
  setMarksSaved();
}

function row(photo, set, label) {
  return [photo.name, label === null ? "remove" : "relabel", label ?? "", set, photo.key];
}

/** As `spreadsheet_text` does in Python, put an apostrophe before what a spreadsheet would take for a formula. */
function quoted(text) {
  const safe = /^'*([\t\r]|\s*[-=+@])/.test(text) ? `'${text}` : text;
  return `"${safe.replaceAll('"', '""')}"`;
}
