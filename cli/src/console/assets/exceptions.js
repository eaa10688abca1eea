// The largest open exceptions under the member that the totals show.

import { badge, compact, empty, h, linkTo, name, table, view } from "./page.js";

function cells({ meter, quantity, time, kind, value, previous_value, size }) {
  return [
    h("a", { href: linkTo({ path: [{ level: "meter", member: meter }], quantity, back: 0 }) }, name(meter)),
    badge("warn", kind),
    h("span", { title: time }, time.slice(0, 16).replace("T", " ")),
    h("span", { title: `${size}: from ${previous_value} to ${value}` }, compact(size)),
  ];
}

function render({ absent, count, exceptions }) {
  if (absent) return { body: empty("No metering here") };
  const note = `${count.toLocaleString("en")} open${view().path.length ? " here" : ""}`;
  return { note, body: count ? table(["Meter", "Kind", "Reading", "#Size"], exceptions.map(cells)) : empty("Nothing looks wrong") };
}

export const exceptions = { id: "exceptions", query: ({ keyspace, path }) => ({ keyspace, ...path.at(-1) }), render };
