// Charts, drawn to whatever size the stylesheet gives them.

import { compact, h } from "./page.js";

const AXIS_STEPS = 6;
const AXIS_LABELS = 7;
const SPARKLINE_LEAST_VALUES = 12;
const percent = (share) => `${(100 * share).toFixed(2)}%`;

/** Round values from at or below `low` to at or above `high`. */
function ticks(low, high) {
  const rough = (high - low || 1) / AXIS_STEPS;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 2.5, 5, 10].find((multiple) => multiple * power >= rough);
  const first = Math.floor(low / step);
  return Array.from({ length: Math.max(1, Math.ceil(high / step) - first) + 1 }, (_, at) => (first + at) * step);
}

/** Each column is `{label, title, pieces: [{value, colour}]}`. Negative pieces hang below the axis. */
export function stackedColumns(columns) {
  const stacks = columns.map(({ pieces }) => {
    const ends = { up: 0, down: 0 };
    return pieces.map(({ value, colour }) => {
      const side = value < 0 ? "down" : "up";
      const span = [ends[side], (ends[side] += value)];
      return { low: Math.min(...span), high: Math.max(...span), colour };
    });
  });
  const all = stacks.flat();
  const marks = ticks(Math.min(0, ...all.map(({ low }) => low)), Math.max(0, ...all.map(({ high }) => high)));
  const height = (value) => (value - marks[0]) / (marks.at(-1) - marks[0]);
  const labelEvery = Math.ceil(columns.length / AXIS_LABELS);
  const piece = ({ low, high, colour }) =>
    h(`i.${colour}`, { style: { bottom: percent(height(low)), height: percent(height(high) - height(low)) } });
  return h("div.chart",
    marks.map((mark) => h("div.rule", { style: { bottom: percent(height(mark)) } }, h("span", compact(mark)))),
    columns.map(({ label, title }, at) =>
      h("div.column", { title, role: "img" }, stacks[at].map(piece), (columns.length - 1 - at) % labelEvery === 0 && h("span", label))));
}

/** The newest value is at the right edge. */
export function sparkline(values) {
  const room = Math.max(values.length, SPARKLINE_LEAST_VALUES);
  const top = Math.max(1, ...values);
  const start = room - values.length;
  const points = values.map((value, at) => `${start + at},${(19 - (18 * value) / top).toFixed(1)}`).join(" ");
  return h("svg.spark", { viewBox: `0 0 ${room - 1} 20`, preserveAspectRatio: "none" },
    h("polygon", { points: `${start},20 ${points} ${room - 1},20` }),
    h("polyline", { points }));
}

export const bar = (share, colour) => h("span.bar", h(`i.${colour}`, { style: { width: percent(share || 0) } }));
