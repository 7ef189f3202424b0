// The panel that shows what a threshold would do. `data.curve[level]` holds the counts at `level` percent.

import { useArrowKeys } from "arrows";
import { data } from "data";
import { byId, make, showTable } from "elements";
import { count, plural } from "text";

const LINES = [
  { share: "accuracy", name: "Accuracy of the answers", colour: "var(--right-text)", legendAt: 0 },
  { share: "answered", name: "Share answered", colour: "var(--wrong-text)", legendAt: 0.36 },
];
const PLOT = { left: 44, width: 500, bottom: 204, height: 176 }; // in the units of the SVG's viewBox

export function setUpThreshold() {
  const slider = byId("threshold");
  const choose = (point) => {
    slider.value = 100 * point.threshold;
    show(point);
  };
  const line = (level) => {
    const { threshold, right, wrong, unsure, answered, accuracy } = data.curve[level];
    return [asFlag(threshold), count(right), count(wrong), count(unsure), answered.text, accuracy.text];
  };
  const header = ["Threshold", "Right", "Wrong", "Unsure", "Answered", "Accuracy"];
  const chooseRow = (row) => choose(data.curve[data.levels[row]]);
  showTable(byId("thresholds"), header, data.levels.map(line), { choose: chooseRow });
  useArrowKeys(byId("thresholds"), ".choice");
  slider.addEventListener("input", () => show(data.curve[slider.value]));
  choose(data.start);
}

function asFlag(threshold) {
  return threshold.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 20 });
}

function show({ threshold, right, wrong, unsure, rejected, accuracy }) {
  const bold = (words) => make("b", {}, words);
  const all = plural(right + wrong + unsure + rejected, "photo");
  const words = ["At ", bold(asFlag(threshold)), ", ", bold(count(right + wrong)), ` of ${all} get a class`];
  if (accuracy.value !== null) {
    words.push(": ", bold(`${count(right)} right`), " and ", bold(`${count(wrong)} wrong`));
  }
  words.push(". Unsure: ", bold(count(unsure)), rejected ? `. None of these: ${count(rejected)}.` : ".");
  byId("threshold-effect").replaceChildren(...words);
  const commands = [data.commands.predict, data.commands.export];
  byId("threshold-command").textContent = commands
    .map((start) => `${start} --threshold ${asFlag(threshold)}`)
    .join("\n");
  drawCurve(threshold);
}

function drawCurve(threshold) {
  const lowest = Math.min(...data.curve.flatMap((row) => [row.answered.value, row.accuracy.value ?? 1]));
  const floor = Math.min(0.8, Math.floor(5 * lowest) / 5);
  const x = (probability) => PLOT.left + PLOT.width * probability;
  const y = (share) => PLOT.bottom - (PLOT.height * (share - floor)) / (1 - floor);

  const parts = [text("Threshold", x(0.5), PLOT.bottom + 33, "middle")];
  for (const quarter of [0, 0.25, 0.5, 0.75, 1]) {
    const share = floor + (1 - floor) * quarter;
    parts.push(stroke(`M${x(0)} ${y(share)}H${x(1)}`, "var(--line)"));
    parts.push(text(`${Math.round(100 * share)}%`, x(0) - 6, y(share) + 4, "end"));
    parts.push(text(`${quarter}`, x(quarter), PLOT.bottom + 16, "middle"));
  }
  for (const { share, name, colour, legendAt } of LINES) {
    const values = data.curve.map((row) => row[share].value).filter((value) => value !== null);
    const points = values.map((value, percent) => `${percent ? "L" : "M"}${x(percent / 100)} ${y(value)}`);
    parts.push(stroke(points.join(""), colour, 2.5), text(`● ${name}`, x(legendAt), 14, "start", `fill: ${colour}`));
  }
  byId("curve").replaceChildren(...parts, stroke(`M${x(threshold)} ${y(1)}V${y(floor)}`, "var(--ink)"));
}

function stroke(path, colour, width = 1) {
  return make("path", { d: path, fill: "none", style: `stroke: ${colour}`, "stroke-width": width });
}

function text(words, x, y, anchor, style = "") {
  return make("text", { x, y, "text-anchor": anchor, style }, words);
}
