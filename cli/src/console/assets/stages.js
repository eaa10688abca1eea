// Each stage, summed over the processes that run it.

import { sparkline } from "./charts.js";
import { badge, compact, empty, figure, h, logEvent, name, plural, sum, table, view } from "./page.js";

/** In the order of the pipeline, which needs them all. */
const METERING = ["ingest", "enrichment", "analysis", "router", "writer"];
const KEPT_RATES = 90;
/** Work comes in batches, so a rate is the mean of this many samples. */
const SMOOTHING = 8;
/** Two samples further apart than this say nothing of the present rate. */
const LONGEST_GAP_MS = 30_000;

let keyspace = null;
/** The last answer of each process, by address. */
let earlier = new Map();
/** The recent rates of every stage seen, which keeps a row for one whose processes have all gone. */
let rates = new Map();

const rank = (stage) => (METERING.includes(stage) ? METERING.indexOf(stage) : METERING.length);

function sample(processes) {
  const fresh = new Map();
  for (const process of processes) {
    const before = earlier.get(process.address);
    const elapsed = process.time_ms - before?.time_ms;
    for (const stats of process.stages) {
      const needed = METERING.includes(stats.stage) ? METERING : [stats.stage];
      needed.forEach((stage) => rates.set(stage, rates.get(stage) ?? []));
      const then = before?.stages.find(({ stage }) => stage === stats.stage);
      if (!then || elapsed <= 0 || elapsed > LONGEST_GAP_MS) continue;
      // A restarted process counts from zero.
      const rate = (Math.max(0, stats.messages_in - then.messages_in) * 1000) / elapsed;
      fresh.set(stats.stage, (fresh.get(stats.stage) ?? 0) + rate);
      if (stats.crashes > then.crashes) logEvent("warn", name(stats.stage), " crashed and restarted on ", name(process.address));
    }
  }
  if (fresh.size) rates.forEach((kept, stage) => rates.set(stage, [...kept, fresh.get(stage) ?? 0].slice(-KEPT_RATES)));
  earlier = new Map(processes.map((process) => [process.address, process]));
}

function smooth(samples) {
  return samples.map((_, at) => {
    const recent = samples.slice(Math.max(0, at + 1 - SMOOTHING), at + 1);
    return sum(recent, Number) / recent.length;
  });
}

function summarise(stage, processes) {
  const parts = processes.flatMap((process) => process.stages).filter((stats) => stats.stage === stage);
  const cause = parts.find((stats) => stats.waiting)?.waiting_for;
  const [tone, state] = !parts.length ? ["bad", "not running"] : parts.some((stats) => stats.paused) ? ["warn", "paused"] : cause ? ["warn", "waiting"] : ["good", "running"];
  const total = (key) => sum(parts, (stats) => stats[key]);
  return { stage, parts, tone, state, cause, total, history: smooth(rates.get(stage)) };
}

const rateOf = (row) => (row?.history.length ? compact(Math.round(row.history.at(-1))) : "–");

function cells(row) {
  const { stage, parts, tone, state, cause, total, history } = row;
  const crashes = h(total("recent_crashes") ? "span.warn" : "span", { title: `${total("recent_crashes")} in the last minute` }, compact(total("crashes")));
  const slowest = Math.max(0, ...parts.map((stats) => stats.execution_seconds.p99));
  return [
    [name(stage), h("small", ` ×${parts.length}`)], badge(tone, state, cause), sparkline(history),
    rateOf(row), compact(total("lag")), h("span", { title: "For a batch, since its process started" }, compact(1000 * slowest)), crashes, compact(total("dead_letters")),
  ];
}

function render(data) {
  if (keyspace !== view().keyspace) [keyspace, earlier, rates] = [view().keyspace, new Map(), new Map()];
  const processes = data.processes.filter((process) => process.stages);
  sample(processes);
  const rows = [...rates.keys()].sort((a, b) => rank(a) - rank(b) || a.localeCompare(b)).map((stage) => summarise(stage, processes));
  const crashes = sum(rows, (row) => row.total("recent_crashes"));
  figure("rate", rateOf(rows.find((row) => row.stage === "ingest")));
  figure("lag", rows.length ? compact(Math.max(...rows.map((row) => row.total("lag")))) : "–");
  figure("crashes", rows.length ? compact(crashes) : "–", crashes ? "warn" : "");

  const concerns = [
    ...rows.filter((row) => row.tone !== "good").map((row) => [row.tone, `Stage ${row.stage} is ${row.state}`]),
    ...data.processes.filter((process) => process.error).map((process) => ["warn", `${process.address} is silent`]),
  ];
  if (!rows.length) return { concerns, body: empty("No pipeline is running", "Start one with ", h("code", "tallygrid service"), " or ", h("code", "tallygrid up"), ".") };
  // Every `up` has the tweet stages, and most never see a tweet.
  const isIdle = (row) => row.stage.startsWith("tweet-") && row.tone === "good" && !row.total("messages_in") && !row.total("crashes");
  const shown = rows.every(isIdle) ? rows : rows.filter((row) => !isIdle(row));
  const note = `${processes.length} ${processes.length === 1 ? "process" : "processes"}${shown.length < rows.length ? ` · ${plural(rows.length - shown.length, "unused tweet stage")} not shown` : ""}`;
  return { concerns, note, body: table(["Stage", "State", "", "#In/s", "#Lag", "#p99 ms", "#Crashes", "#Given up"], shown.map(cells)) };
}

export const stages = { id: "stages", isVital: true, query: ({ keyspace }) => ({ keyspace }), render };
