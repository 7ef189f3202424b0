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
  const choose = (level) => {
    slider.value = level;
    show(level);
  };
  const line = (level) => {
    const { right, wrong, unsure, answered, accuracy } = data.curve[level];
    return [asFlag(level), count(right), count(wrong), count(unsure), answered.text, accuracy.text];
  };
  const header = ["Threshold", "Right", "Wrong", "Unsure", "Answered", "Accuracy"];
  showTable(byId("thresholds"), header, data.levels.map(line), { choose: (row) => choose(data.levels[row]) });
  useArrowKeys(byId("thresholds"), ".choice");
  slider.addEventListener("input", () => show(Number(slider.value)));
  choose(data.firstLevel);
}

function asFlag(level) {
  return (level / 100).toFixed(2);
}

function show(level) {
  const { right, wrong, unsure, rejected, accuracy } = data.curve[level];
  const bold = (words) => make("b", {}, words);
  const all = plural(right + wrong + unsure + rejected, "photo");
  const words = ["At ", bold(asFlag(level)), ", ", bold(count(right + wrong)), ` of ${all} get a class`];
  if (accuracy.value !== null) {
    words.push(": ", bold(`${count(right)} right`), " and ", bold(`${count(wrong)} wrong`));
  }
  words.push(". Unsure: ", bold(count(unsure)), rejected ? `. None of these: ${count(rejected)}.` : ".");
  byId("threshold-effect").replaceChildren(...words);
  const commands = [data.commands.predict, data.commands.export];
  byId("threshold-command").textContent = commands.map((start) => `${start} --threshold ${asFlag(level)}`).join("\n");
  drawCurve(level);
}

function drawCurve(level) {
  const lowest = Math.min(...data.curve.flatMap((row) => [row.answered.value, row.accuracy.value ?? 1]));
  const floor = Math.min(0.8, Math.floor(5 * lowest) / 5);
  const x = (threshold) => PLOT.left + PLOT.width * threshold;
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
  byId("curve").replaceChildren(...parts, stroke(`M${x(level / 100)} ${y(1)}V${y(floor)}`, "var(--ink)"));
}

function stroke(path, colour, width = 1) {
  return make("path", { d: path, fill: "none", style: `stroke: ${colour}`, "stroke-width": width });
}

function text(words, x, y, anchor, style = "") {
  return make("text", { x, y, "text-anchor": anchor, style }, words);
}
