// Elements, numbers and colours.

// Strings become text nodes, never markup.
function make(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

const faint = (...children) => make("p", { class: "faint" }, children);
const section = (id, title, ...children) => make("section", { id }, make("h2", {}, title), children);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const clamp = (number, low, high) => Math.min(Math.max(number, low), high);
const range = (length) => Array.from({ length }, (_, at) => at);
const nameRanks = (packed) => `rank${/\D/.test(packed) ? "s" : ""} ${packed}`;

function figure(number, digits = 2) {
  if (number === null) return "–";
  if (!Number.isFinite(number)) return "not finite";
  const size = Math.abs(number);
  return size && (size < 1e-3 || size >= 1e4)
    ? number.toExponential(digits - 1).replace(/\.?0*e\+?/, "e")
    : String(Number(number.toPrecision(digits)));
}

function button(text, act, attributes = {}) {
  const node = make("button", { type: "button", ...attributes }, text);
  node.addEventListener("click", act);
  return node;
}

// `options` has the text of each, and `act` is given the index of the chosen one.
function choice(label, options, act) {
  const select = make("select", {}, options.map((text) => make("option", {}, text)));
  select.addEventListener("change", () => act(select.selectedIndex));
  return make("label", {}, `${label} `, select);
}

// Draws items into `parent` a page at a time, and returns the button that asks for more.
function paged(parent, items, draw, size = 50) {
  let shown = 0;
  const next = () => {
    const drawn = items.slice(shown, shown += size).flatMap(draw);
    parent.append(...drawn);
    more.hidden = shown >= items.length;
    more.textContent = `Show more (${(items.length - shown).toLocaleString("en")} left)`;
    return drawn;
  };
  const more = button("", () => next()[0].querySelector("a")?.focus());
  next();
  return more;
}

function list(items, draw, size) {
  const node = make("ul", { class: "plain" });
  return [node, paged(node, items, (item) => make("li", {}, draw(item)), size)];
}

function table(heads, items, cells, size) {
  const body = make("tbody", {});
  const more = paged(body, items, (item) => make("tr", {}, cells(item).map((cell) => make("td", {}, cell))), size);
  return [make("table", {}, make("thead", {}, make("tr", {}, heads.map((head) => make("th", { scope: "col" }, head)))), body), more];
}

function facts(rows) {
  const known = rows.filter(([, value]) => value);
  return make("dl", {}, known.map(([term, value]) => [make("dt", {}, term), make("dd", {}, value)]));
}

// A canvas takes no CSS variables, so it is painted again when the colour scheme changes.
const colours = new Map();
const colour = (name) => colours.get(name)
  ?? colours.set(name, getComputedStyle(document.body).getPropertyValue(`--${name}`).trim()).get(name);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  colours.clear();
  for (const node of document.querySelectorAll(".painted")) node.dispatchEvent(new Event("repaint"));
});

function blend(from, to, share) {
  const parts = (name) => [1, 3, 5].map((at) => parseInt(colour(name).slice(at, at + 2), 16));
  const end = parts(to);
  return `rgb(${parts(from).map((part, at) => Math.round(part + share * (end[at] - part)))})`;
}

// Where an arrow, Page, Home or End key leads from `at`, among `length` places. Undefined for other keys.
function moved(key, at, length) {
  const leap = Math.ceil(length / 20);
  const by = { ArrowLeft: -1, ArrowRight: 1, PageUp: -leap, PageDown: leap, Home: -length, End: length }[key];
  return by && clamp(at + by, 0, length - 1);
}
