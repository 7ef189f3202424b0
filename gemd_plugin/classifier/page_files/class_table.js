// The table of each class's recall and precision.

import { useArrowKeys } from "arrows";
import { classes, data } from "data";
import { byId, make, showTable } from "elements";
import { showMistakesOf } from "lists";
import { count } from "text";

const RECALL = 2;
const LAST = 2; // above every share, for a class that has none
const COLUMNS = [
  { title: "Class", order: (row) => row.label },
  { title: "Photos", order: (row) => row.photos },
  { title: "Recall", order: (row) => row.recall.value ?? LAST },
  { title: "Precision", order: (row) => row.precision.value ?? LAST },
];

export function setUpClassTable() {
  useArrowKeys(byId("classes"), ".choice");
  show(RECALL);
}

function show(sorted) {
  const { order } = COLUMNS[sorted];
  const rows = data.byClass.map((row, label) => ({ ...row, label })).sort((a, b) => order(a) - order(b));
  const lines = rows.map((row) => [classes[row.label], count(row.photos), bar(row.recall), bar(row.precision)]);
  const header = COLUMNS.map(({ title }, column) => (column === sorted ? `${title} ↑` : title));
  const sort = (column) => {
    show(column);
    byId("classes").querySelectorAll("th button")[column].focus();
  };
  showTable(byId("classes"), header, lines, { names: 1, choose: (row) => showMistakesOf(rows[row].label), sort });
}

function bar(share) {
  return make("span", {}, share.text, make("i", { class: "bar", style: `--share: ${100 * share.value}%` }));
}
