// Each server's baskets, as wide as their rows.

import { badge, compact, empty, figure, h, name, plural, sum } from "./page.js";

const bytes = new Intl.NumberFormat("en", { style: "unit", unit: "gigabyte", maximumSignificantDigits: 3 }).format;
const rowsOf = (server) => sum(server.baskets, (basket) => basket.rows);
const isAway = (server) => server.away !== null;

function describe(server, fullest) {
  const moving = server.baskets.filter(({ state }) => state === "copying" || state === "leaving").length;
  const state = isAway(server) ? badge("bad", "away", server.away) : moving ? badge("warn", `moving ${moving}`) : server.drained ? badge("warn", "drained") : badge("good", "up");
  const facts = [
    plural(server.baskets.length, "basket"),
    !isAway(server) && `${compact(rowsOf(server))} rows`,
    server.free_bytes !== null && `${bytes(server.free_bytes / 1e9)} free`,
  ];
  const basket = ({ id, state, rows }) => h(`i.${state}`, { title: `${id}: ${state}, ${plural(rows, "row")}`, style: { flexGrow: rows || 1 } });
  return h("div.server",
    h("p", { title: server.store }, h("b", name(server.name)), state, server.group !== "" && badge("info", name(server.group)), h("small", facts.filter(Boolean).join(" · "))),
    h("div.copies", { style: { width: `${isAway(server) || !fullest ? 100 : (100 * rowsOf(server)) / fullest}%` } }, server.baskets.map(basket)));
}

function render({ servers }) {
  const away = servers.filter(isAway);
  figure("servers", servers.length ? `${servers.length - away.length} / ${servers.length}` : "–", away.length ? "warn" : "");
  if (!servers.length) return { body: empty("No basket servers", "They appear when a process with the writer role starts.") };
  const fullest = Math.max(...servers.map(rowsOf));
  return {
    body: servers.map((server) => describe(server, fullest)),
    concerns: away.map((server) => ["warn", `Basket server ${server.name} is away`]),
  };
}

export const baskets = { id: "baskets", isVital: true, query: ({ keyspace }) => ({ keyspace }), render };
