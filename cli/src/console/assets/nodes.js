// Nodes down the side, Raft groups along the top, and who leads what.

import { badge, choice, figure, h, logEvent, name, plural, show, view } from "./page.js";

/** A replica that has more log entries than this to apply is shown as behind. */
const BEHIND_ENTRIES = 1000;
const KINDS = ["sequencer", "catalog", "shard", "partition"];
const TONES = { ready: "good", "not ready": "warn", silent: "bad" };

let last = null;
/** Each group's last known leader, which outlasts an election. */
const leaders = new Map();

// A name is such as "shard-3" or "north/sequencer".
const kindOf = (group) => group.name.split("/").at(-1).split("-")[0];
const numberOf = (group) => group.name.split("/").at(-1).split("-")[1] ?? "";
const inOrder = (a, b) => KINDS.indexOf(kindOf(a)) - KINDS.indexOf(kindOf(b)) || numberOf(a) - numberOf(b);

function role(group, { node }) {
  const replica = group.replicas[node];
  const isVoter = group.voters.includes(node);
  if (!replica) return isVoter ? "missing" : "none";
  if (group.leader === node) return "leader";
  if (!isVoter) return "learner";
  if (replica.follows !== group.leader) return "leaderless";
  return replica.behind > BEHIND_ENTRIES ? "behind" : "follower";
}

function cell(group, node) {
  const state = role(group, node);
  const behind = group.replicas[node.node]?.behind;
  const title = state === "none" ? "" : `${group.name} on node ${node.node}: ${state}, term ${group.term}${behind ? `, ${behind} entries behind` : ""}`;
  return h(`i.replica.${state}`, { title, "data-group": group.name }, numberOf(group) || kindOf(group)[0].toUpperCase());
}

function row(node, kinds) {
  const label = h("th",
    h("b", `Node ${node.node}`), badge(TONES[node.health], node.health, node.reason),
    node.state && badge("warn", node.state),
    h("small", node.zone !== "" && [name(node.zone), " · "], name(node.address)));
  return h("tr", { "data-node": node.node }, label, kinds.map((groups) => h("td", h("div.replicas", groups.map((group) => cell(group, node))))));
}

function logChanges(now) {
  for (const node of last ? now.nodes : []) {
    const before = last.nodes.find((known) => known.node === node.node);
    if (!before) logEvent("good", `Node ${node.node} joined`);
    else if (before.health !== node.health) logEvent(TONES[node.health], `Node ${node.node} is ${node.health}`, node.health === "not ready" && `: ${node.reason}`);
    else if (before.state !== node.state) logEvent("warn", `Node ${node.node} is ${node.state || "active"}`);
  }
  for (const gone of last?.nodes.filter((known) => now.nodes.every((node) => node.node !== known.node)) ?? []) {
    logEvent("warn", `Node ${gone.node} left`);
  }
  const led = now.groups.filter((group) => group.leader);
  const moved = led.filter((group) => (leaders.get(group.name) ?? group.leader) !== group.leader);
  for (const node of new Set(moved.map((group) => group.leader))) {
    const taken = moved.filter((group) => group.leader === node).sort(inOrder);
    const others = taken.length > 1 && ` and ${plural(taken.length - 1, "other group")}`;
    logEvent("info", `Node ${node} took over ${taken[0].name}`, others);
  }
  led.forEach((group) => leaders.set(group.name, group.leader));
}

function render(data) {
  logChanges(data);
  last = data;
  const ready = data.nodes.filter((node) => node.health === "ready").length;
  const leaderless = data.groups.filter((group) => !group.leader).length;
  figure("nodes", `${ready} / ${data.nodes.length}`, ready === data.nodes.length ? "" : ready ? "warn" : "bad");
  figure("groups", `${data.groups.length - leaderless} / ${data.groups.length}`, leaderless ? "bad" : "");
  show(document.getElementById("server"), "served by ", name(data.server));

  const keyspace = view().keyspace || data.keyspace;
  const keyspaces = [...new Set(data.groups.map((group) => group.keyspace).filter(Boolean))].sort();
  const choices = keyspaces.map((known) => choice(name(known), known === keyspace, { keyspace: known, path: [], window: "", quantity: "", back: 0 }));
  show(document.getElementById("keyspaces"), keyspaces.length > 1 && choices);

  // The catalog belongs to no keyspace.
  const groups = data.groups.filter((group) => [keyspace, ""].includes(group.keyspace)).sort(inOrder);
  const kinds = KINDS.map((kind) => groups.filter((group) => kindOf(group) === kind));
  const body = [
    h("table.matrix",
      h("thead", h("tr", ["", "Seq.", "Cat.", "Shards", "Partitions"].map((heading) => h("th", heading)))),
      h("tbody", data.nodes.map((node) => row(node, kinds)))),
    h("p.legend", ["leader", "follower", "learner", "behind", "leaderless", "missing"].map((state) => h("span", h(`i.replica.${state}`), state))),
  ];
  const concerns = data.nodes.filter((node) => node.health !== "ready").sort((a, b) => b.health.localeCompare(a.health))
    .map((node) => [ready ? "warn" : "bad", `Node ${node.node} is ${node.health}`]);
  if (leaderless) concerns.unshift(["bad", `${plural(leaderless, "group")} without a leader`]);
  return { body, concerns, note: data.moving_groups > 0 && `${plural(data.moving_groups, "group")} moving` };
}

/** Links to the consoles of the other nodes, for when this one has gone. */
export function otherConsoles() {
  const others = last?.nodes.filter((node) => node.address !== last.server) ?? [];
  const link = (node) => h("a", { href: `${location.protocol}//${node.address}/${location.hash}` }, `node ${node.node}`);
  return others.length > 0 && ["Or go to ", others.map(link)];
}

export const nodes = { id: "nodes", isVital: true, query: () => ({}), render, isKnown: () => Boolean(last) };
