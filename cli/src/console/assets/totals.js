// One member's totals, stacked by its largest parts, each of which leads a level down.

import { bar, stackedColumns } from "./charts.js";
import { choice, compact, empty, h, linkTo, name, sum, view } from "./page.js";

/** The stylesheet has this many colours for parts. The rest share one. */
const COLOURS = 6;

const colourOf = (rank) => (rank < COLOURS ? `part-${rank}` : "part-rest");
/** A period within a day is named by its start, which is too long for an axis. */
const axisLabel = (period) => period.replace(/^\d+-(\d\d-\d\d)T(\d\d:\d\d).*/, "$1 $2");

function crumbs() {
  const { path } = view();
  const steps = path.map(({ level, member }, at) => ["›", h("a", { href: linkTo({ path: path.slice(0, at + 1) }) }, h("small", name(level)), name(member))]);
  return h("nav.crumbs", { "aria-label": "Levels" }, h("a", { href: linkTo({ path: [] }) }, "All meters"), steps);
}

function controls(data) {
  const { back } = view();
  return h("div.controls", crumbs(),
    data.quantities.length > 1 && h("nav.choices", data.quantities.map((quantity) => choice(name(quantity || "no label"), quantity === data.quantity, { quantity, back: 0 }))),
    (data.has_earlier || back > 0) && h("nav.choices", data.has_earlier && choice("‹ earlier", false, { back: back + 1 }), back > 0 && choice("later ›", false, { back: back - 1 })),
    h("nav.choices", data.windows.map((window) => choice(window, window === data.window, { window, back: 0 }))));
}

function column({ period, total }, { parts, part_count, quantity }) {
  const coloured = parts.slice(0, COLOURS);
  const pieces = coloured.map((part, rank) => ({ value: Number(part.totals[period] ?? 0), colour: colourOf(rank) }));
  if (part_count > COLOURS || !parts.length) {
    pieces.push({ value: total - sum(pieces, (piece) => piece.value), colour: colourOf(parts.length && COLOURS) });
  }
  const lines = coloured.filter((part) => period in part.totals).map((part) => `${part.member}: ${part.totals[period]}`);
  return { label: axisLabel(period), title: [`${period}: ${total} ${quantity}`.trim(), ...lines].join("\n"), pieces };
}

function ranking({ parts, part_level, part_count }) {
  const entry = ({ member, sum }, rank) =>
    h("a", { href: linkTo({ path: [...view().path, { level: part_level, member }] }) },
      name(member), h("span.number", compact(sum)), bar(Math.abs(sum / parts[0].sum), colourOf(rank)));
  const count = part_count > parts.length ? `top ${parts.length} of ${part_count.toLocaleString("en")}` : part_count;
  return h("div.ranking", h("h3", "By ", name(part_level), ` (${count})`), parts.map(entry));
}

/** A meter has no parts, so its exact totals take their place. */
const listing = ({ periods }) =>
  h("div.ranking", h("h3", "Exact totals"), periods.toReversed().map(({ period, total }) => h("p", axisLabel(period), h("span.number", total))));

function render(data) {
  if (data.absent) return { body: empty("No metering here", "Totals appear when a process with the ingest role runs.") };
  const figures = data.periods.length
    ? h("div.split", stackedColumns(data.periods.map((period) => column(period, data))), data.part_level ? ranking(data) : listing(data))
    : empty("No totals yet", "Load readings with ", h("code", "tallygrid ingest FILE"), ".");
  return { body: [controls(data), figures], note: [data.quantity, data.timezone].filter(Boolean).join(" · ") };
}

export const totals = {
  id: "totals",
  query: ({ path, ...settings }) => ({ ...settings, ...path.at(-1) }),
  render,
  wayOut: () => location.hash.length > 1 && h("p.way-out", h("a", { href: linkTo({ path: [], window: "", back: 0 }) }, "Back to all meters")),
};
