// Keeps each panel fresh, and sums up their concerns in the header.
//
// A panel is `{id, query(view), render(data)}`. `render` returns `{body, note, concerns}`, and a concern is
// `[tone, text]`. If a panel `isVital`, failing to get its data is a concern too.

import { baskets } from "./baskets.js";
import { exceptions } from "./exceptions.js";
import { nodes, otherConsoles } from "./nodes.js";
import { clock, duration, empty, h, linkTo, logEvent, show, view } from "./page.js";
import { stages } from "./stages.js";
import { totals } from "./totals.js";

const POLL_MS = 600;
/** The longest wait between polls, even if the server will have nothing new. */
const SLOW_POLL_MS = 5000;
const REQUEST_TIMEOUT_MS = 6000;
/** Older data is shown with its age. */
const FRESH_MS = 5000;

const concerns = new Map();
let lostSince = null;

async function ask(panel, query) {
  // Not a relative address, which would inherit a token typed before the host; fetch refuses those.
  const response = await fetch(`${location.origin}/console/${panel.id}.json?${query}`, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  return response.ok ? response.json() : { error: `${response.status}: ${await response.text()}` };
}

function draw(panel, { data, error, age_ms, next_ms }) {
  const section = document.getElementById(panel.id);
  const waiting = error ? [empty("Not available", error), panel.wayOut?.()] : empty("Working it out…");
  const drawn = data ? panel.render(data) : { body: waiting };
  const age = data && age_ms > FRESH_MS && `as of ${duration(age_ms)} ago`;
  const next = age && !error && (next_ms ? `next in ${duration(next_ms)}` : "updating");
  show(section.querySelector(".body"), drawn.body);
  show(section.querySelector(".note"), [drawn.note, age, next].filter(Boolean).join(" · "), data && error && h("span.warn", { title: error }, ` ${error}`));
  section.classList.toggle("stale", Boolean(data && error));
  const unknown = error && panel.isVital ? [["bad", `The state of the ${panel.id} is unknown`]] : [];
  concerns.set(panel, [...unknown, ...(drawn.concerns ?? [])]);
}

function drawVerdict() {
  const all = [...concerns.values()].flat().sort(([a], [b]) => (b === "bad") - (a === "bad"));
  const calm = concerns.has(nodes) && nodes.isKnown() ? ["good", "All is well"] : ["", "Connecting"];
  const [tone, text] = lostSince ? ["bad", "No contact"] : (all[0] ?? calm);
  const textContent = all.length > 1 && !lostSince ? `${text} (+${all.length - 1})` : text;
  const verdict = document.getElementById("verdict");
  show(verdict, textContent);
  Object.assign(verdict, { className: tone, title: all.map(([, text]) => text).join("\n") });
  document.title = tone === "good" ? "tallygrid" : `${text} · tallygrid`;
}

function noteContact(isLost) {
  if (isLost === Boolean(lostSince)) return;
  lostSince = isLost ? clock() : null;
  logEvent(...(isLost ? ["bad", "Lost contact with this server"] : ["good", "In contact with this server again"]));
  document.body.classList.toggle("lost", isLost);
  const banner = document.getElementById("lost");
  banner.hidden = !isLost;
  show(banner, `This server has not answered since ${lostSince}, so what follows is old. Still trying. `, otherConsoles());
}

function follow(panel) {
  const query = () => new URLSearchParams(Object.entries(panel.query(view())).filter(([, value]) => value)).toString();
  let timer;
  let latest;
  async function poll() {
    clearTimeout(timer);
    const turn = (latest = {});
    const answer = await ask(panel, query()).catch(() => null);
    if (turn !== latest) return;
    timer = setTimeout(poll, Math.min(SLOW_POLL_MS, Math.max(POLL_MS, answer?.next_ms ?? 0)));
    if (panel === nodes) noteContact(!answer);
    if (answer) draw(panel, answer);
    drawVerdict();
  }
  addEventListener("hashchange", poll);
  poll();
}

document.getElementById("find").addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = linkTo({ path: [{ level: "meter", member: event.target.elements.meter.value.trim() }], back: 0 });
});
setInterval(() => show(document.getElementById("clock"), clock()), 250);
[nodes, stages, baskets, totals, exceptions].forEach(follow);
