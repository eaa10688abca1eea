// What the panels share. Strings reach the page only as text nodes and attribute values, never as markup.

const SVG_TAGS = new Set(["svg", "polyline", "polygon"]);
const KEPT_EVENTS = 100;

/** `h("td.number", {title}, ...children)`. Children may be nested lists, and `false` or `null` for nothing. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(node.style, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return node;
}

/** Changes only what differs, so that focus, scrolling, tooltips and a click under way survive a refresh. */
export function show(parent, ...children) {
  patch(parent, h("div", children));
}

function patch(parent, wanted) {
  const children = [...wanted.childNodes];
  children.forEach((child, at) => {
    const old = parent.childNodes[at];
    if (!old) parent.append(child);
    else if (old.isEqualNode(child)) return;
    else if (old.nodeName !== child.nodeName || !child.attributes) old.replaceWith(child);
    else {
      for (const { name } of [...old.attributes]) if (!child.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of child.attributes) {
        if (name === "style") old.style.cssText = value;
        else old.setAttribute(name, value);
      }
      patch(old, child);
    }
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

/** A user's name, which can neither overflow its place nor turn the text around it right to left. */
export const name = (text) => h("bdi.name", { title: text }, text);
export const empty = (headline, ...hint) => h("div.empty", h("p", headline), h("small", hint));
export const badge = (tone, text, title = "") => h(`span.badge.${tone}`, { title }, text);
export const sum = (items, figure) => items.reduce((total, item) => total + figure(item), 0);
export const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
export const clock = () => new Date().toLocaleTimeString("en-GB");

/** Columns whose heading starts with `#` hold numbers. */
export function table(columns, rows) {
  const cell = (tag, at, content) => h(columns[at].startsWith("#") ? `${tag}.number` : tag, content);
  return h("table",
    h("thead", h("tr", columns.map((column, at) => cell("th", at, column.replace("#", ""))))),
    h("tbody", rows.map((row) => h("tr", row.map((content, at) => cell("td", at, content))))));
}

export function duration(ms) {
  const [unit, size] = [["h", 3600e3], ["min", 60e3]].find(([, size]) => ms >= 2 * size) ?? ["s", 1e3];
  return `${Math.round(ms / size)} ${unit}`;
}

export function figure(id, text, tone = "") {
  Object.assign(document.getElementById(`figure-${id}`), { textContent: text, className: tone });
}

export function logEvent(tone, ...words) {
  const events = document.querySelector("#events .body");
  events.prepend(h(`li.${tone}`, h("time", clock()), h("span", words)));
  events.children[KEPT_EVENTS]?.remove();
}

/** What is being looked at. It lives in the address's fragment, so that links and the back button work. */
export function view() {
  const fragment = new URLSearchParams(location.hash.slice(1));
  const members = fragment.getAll("member");
  const path = fragment.getAll("level").map((level, at) => ({ level, member: members[at] ?? "" }));
  const [keyspace, window, quantity] = ["keyspace", "window", "quantity"].map((key) => fragment.get(key) ?? "");
  return { keyspace, path, window, quantity, back: Math.max(0, parseInt(fragment.get("back")) || 0) };
}

/** The address of the present view with some changes. */
export function linkTo(changes) {
  const { path, ...settings } = { ...view(), ...changes };
  const steps = path.flatMap(Object.entries);
  return `#${new URLSearchParams([...Object.entries(settings).filter(([, value]) => value), ...steps])}`;
}

export const choice = (label, isCurrent, changes) => h("a", { href: linkTo(changes), "aria-current": isCurrent }, label);
