// The tree of names, the search in it, and what became of one name in each step and phase.

// A module's parameters are judged with it, and its children apart.
const withParameters = (entry) => [entry, ...entry.children.filter((child) => !child.children.length && child.tensors.every(({ role }) => role.of_parameter))];

function nameTables(entry) {
  const own = withParameters(entry).flatMap(ownValues).sort((a, b) => a.step - b.step || a.at - b.at);
  if (!own.length) return faint(data.unlisted_values ? "The page has no value of its own." : "No value of its own was compared.");
  const what = ({ tensor }) => [
    tensor.role.phase || "value",
    nameOf(tensor) !== entry.name && nameOf(tensor).slice(entry.name.length).replace(/^[./]/, ""),
    !tensor.role.is_freeform && tensor.leaf && `> ${tensor.leaf}`,
    callOf(tensor) && `(${callOf(tensor)})`,
  ].filter(Boolean).join(" ");
  const worst = worstOf(own);
  const hasSteps = worst.step !== null;
  const hasErrors = own.some(({ error }) => error !== null);
  const totals = new Map();
  for (const value of own) totals.set(value.look, (totals.get(value.look) ?? 0) + 1);
  const cells = (value) => [
    ...hasSteps ? [String(value.step) + (countOf(value) > 1 ? ` (worst of ${countOf(value)})` : "")] : [],
    valueLink(value, what(value)), badge(value.look),
    ...hasErrors ? [figure(value.error), figure(value.limit || null)] : [],
  ];
  return make("div", { class: "by-step" },
    make("p", { class: "legend" }, [...totals].sort(([a], [b]) => SEVERITY[b] - SEVERITY[a]).map(([look, number]) => make("span", {}, badge(look), `: ${number.toLocaleString("en")}`))),
    own.length > 1 && (isTrouble(worst.look) || worst.error > 0) && make("p", {}, isTrouble(worst.look) ? "The worst, at its first step: " : "The largest error: ", valueLine(worst)),
    table([...hasSteps ? ["Step"] : [], "Phase", "Result", ...hasErrors ? ["Error", "Tolerance"] : []], own, cells, 24));
}

const FAULTY = values.some(({ look }) => look === "nonfinite") ? (findings.length ? "wrong or not finite" : "not finite") : "wrong";

function nameLine(entry, text = entry.name || ROOT) {
  const own = ownValues(entry);
  const worst = worstOf(own);
  // A check compares only replicas, which may be no more than a counter beside a sharded weight.
  const look = data.course && worst?.look === "equal" ? "sound" : worst?.look;
  const inside = entry.faults - own.filter((value) => isFault(value.look)).length;
  return link({ name: entry.name }, worst && [sign(look), " "], make("span", { class: "mono" }, text),
    make("span", { class: "faint" }, worst?.error > 0 && ` ${worst.tensor.role.phase} ${figure(worst.error)}`, inside > 0 && ` · ${inside.toLocaleString("en")} ${FAULTY} inside`));
}

function namePanel(entry) {
  const own = withParameters(entry);
  const children = entry.children.filter((child) => !own.includes(child));
  return [
    title(null, entry.name || ROOT), entry.parent && faint("In ", link({ name: entry.parent.name }, entry.parent.name || ROOT)),
    layerPlots(own), nameTables(entry),
    children.length > 0 && [make("h3", {}, "Inside it"), list(children, (child) => nameLine(child), 12)],
  ];
}

// `isOpen` and `isShown` are asked of an entry. A branch is drawn when it is first opened.
function branch(entry, isOpen, isShown) {
  const children = entry.children.filter(isShown);
  const below = make("div", { class: "below" });
  const set = (open) => {
    if (open && !below.firstChild) below.append(...list(children, (child) => branch(child, isOpen, isShown), 100));
    below.hidden = !open;
    toggle.setAttribute("aria-expanded", open);
  };
  const toggle = button("", () => set(below.hidden), { class: "toggle", "aria-label": `What is inside ${entry.name || ROOT}` });
  set(children.length > 0 && isOpen(entry));
  const text = entry.parent ? entry.name.slice(entry.parent.name.length).replace(/^[./]/, "") || entry.name : ROOT;
  return [make("div", { class: "row" }, children.length ? toggle : make("span", { class: "toggle" }), nameLine(entry, text)), below];
}

let printed;
// Finds a name by any part of what a report prints of it, and in a whole line that was pasted.
function search(typed) {
  printed ??= [...names.values()].map((entry) => [entry, [...new Set([entry.name || ROOT, ...entry.tensors.map(placeOf)])].map((text) => text.toLowerCase())]);
  const wanted = typed.toLowerCase().replace(/\s+/g, " ").replace(/^[ `"']+|[ `"',;:]+$/g, "");
  // A long name is printed without its middle, and a star stands for any text too.
  const parts = wanted.split(/\.\.\.|…|\*/);
  const exact = printed.filter(([, texts]) => texts.includes(wanted));
  const found = printed.filter(([, texts]) => texts.some((text) => parts.every((part) => text.includes(part))));
  if (found.length) return [exact[0]?.[0] ?? (found.length === 1 ? found[0][0] : null), found.map(([entry]) => entry)];
  const line = ` ${wanted.replace(/[,;:]/g, " ")} `;
  const length = ([, texts]) => Math.max(...texts.map((text) => (line.includes(` ${text} `) && !/^\d+$/.test(text) ? text.length : 0)));
  const best = printed.reduce((a, b) => (length(b) > length(a) ? b : a));
  return length(best) ? [best[0], [best[0]]] : [null, []];
}

function namesView() {
  if (names.size < 2 && !tensors.length) return null;
  const input = make("input", { type: "search", id: "filter", placeholder: "Search for a name", "aria-label": "Search for a name" });
  const only = make("input", { type: "checkbox", id: "only-findings" });
  const tree = make("div", { id: "tree", class: "scrolls" });
  const first = marked.find(({ value }) => value)?.value.tensor;
  const leadsToFirst = new Set();
  for (let entry = names.get(first ? nameOf(first) : ""); entry; entry = entry.parent) leadsToFirst.add(entry);
  const isShown = (entry) => entry.faults > 0 || !only.checked;
  const isOpen = (entry) => leadsToFirst.has(entry) || names.size < 20 || entry.parent.children.length === 1;
  let best;
  const results = () => {
    const [exact, found] = search(input.value);
    const shown = found.filter(isShown);
    best = exact ?? shown[0];
    return [
      exact && make("div", { id: "match" }, make("h3", {}, link({ name: exact.name }, exact.name || ROOT)), nameTables(exact)),
      shown.some((entry) => entry !== exact) && [make("h3", {}, count(shown.length, "name")), list(shown, (entry) => nameLine(entry))],
      !best && faint(found.length ? "Nothing is wrong in the names that match." : "No name matches."),
    ];
  };
  const draw = () => tree.replaceChildren(make("div", {}, input.value.trim() ? results() : branch(names.get(""), isOpen, isShown)));
  input.addEventListener("input", draw);
  input.addEventListener("keydown", ({ key }) => key === "Enter" && input.value.trim() && best && select({ name: best.name }));
  only.addEventListener("change", draw);
  draw();
  return section("names", "Modules and names",
    faint("Each has the worst of its own values. ", data.is_one_run && "In a check, a value is equal if its replicas hold the same bits."),
    make("p", { class: "controls" }, input, names.get("").faults > 0 && make("label", {}, only, ` only where something is ${FAULTY}`)),
    data.unlisted_values > 0 && faint(`The page has no room for ${count(data.unlisted_values, "more value")}. --include and --steps make a page of fewer.`),
    tree);
}
