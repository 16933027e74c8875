// The one panel that shows what is selected: a value, a finding, a name or a step.

const panel = make("aside", { id: "panel", tabindex: -1, "aria-label": "Selection" });
const title = (look, text) => [look && make("p", {}, badge(look)), make("h2", {}, text)];
const sourceLine = (label, code) => label && [make("span", { class: "mono" }, label), code && make("pre", {}, code)];
const stepLink = (step) => step !== null && link({ step }, String(step));

function findingParts(finding) {
  const { worst, sides } = finding;
  return [
    make("ul", { class: "details" }, finding.details.map((line) => make("li", {}, line))),
    worst && make("div", { class: "worst" }, make("h3", {}, worst.index ? `The element at [${worst.index.join(", ")}]` : "The two values"),
      facts(sides.map((side, at) => [make("span", { class: "mono" }, worst.values[at]), side]))),
  ];
}

const pictures = ({ picture, sides }) => picture && [heatMap(picture), histograms(picture, sides)];

function ruleLine({ rule }) {
  return [make("h3", {}, `The rule ${rule}`), faint(`${data.rules[rule].summary} Usual causes: ${data.rules[rule].causes}`)];
}

function neighbours(value, id, heading, some) {
  const line = (tensor) => {
    const other = beside(value, tensor);
    if (other) return valueLine(other, fullPlaceOf(tensor));
    const why = tensor.values.length || data.unlisted_values ? "the page does not have this step's value" : "not compared";
    return [sign("left_out"), " ", link({ name: nameOf(tensor) }, fullPlaceOf(tensor)), make("span", { class: "faint" }, ` ${why}`)];
  };
  return some.length > 0 && make("div", { id }, make("h3", {}, heading), list([...new Set(some)], line, 8));
}

// Producers end at the start of a step. A weight or a moment was made by the update before it.
function lastUpdate({ tensor: { role, name }, step }) {
  if (!["param", "optimizer_state", "result"].includes(role.key)) return null;
  const before = role.key === "result" ? step : step - 1;
  const isSource = ({ role: { key } }) => key === "grad" || key === role.key;
  const sources = names.get(name).tensors.filter(isSource).flatMap((tensor) => tensor.values)
    .filter((each) => each.step === before && each.tensor.role.key !== "result");
  return sources.length > 0 && make("div", { id: "producers" }, make("h3", {}, "Updated from"), list(sources, (each) => valueLine(each), 8));
}

function lineage(value) {
  const id = (each) => value.id - each.id;
  const users = values.filter((each) => each.step === value.step && data.values.producers[each.at].includes(id(each)));
  return [
    neighbours(value, "producers", "Computed from", producersOf(value, "producers")) || lastUpdate(value),
    neighbours(value, "maybe", "Perhaps computed from", producersOf(value, "maybe")),
    neighbours(value, "users", "Went into", users.map((each) => each.tensor)),
  ];
}

// A tensor may have several values in one step, each of some ranks.
function otherRanks(value) {
  const others = value.tensor.values.filter((each) => each.step === value.step && textOf(each, "ranks") !== textOf(value, "ranks"));
  const line = (each) => valueLine(each, `${nameRanks(textOf(each, "ranks"))}: ${LOOKS[each.look][1]}`);
  return others.length > 0 && make("div", { id: "other-ranks" }, make("h3", {}, "This tensor's other values in the step"), list(others, line, 8));
}

function valuePanel(value, chosen = value.findings?.[0]) {
  const { tensor } = value;
  const [ranks, wrong] = [textOf(value, "ranks"), chosen?.ranks ?? textOf(value, "wrong_ranks")];
  const isAmong = wrong.split(",").every((part) => part.split("/")[0].split("-").every((end) => hasRank(ranks, Number(end))));
  const error = value.error ?? (chosen && sized(chosen.error));
  const isConsequence = isFault(value.look) && value.look !== "cause" && findings.length > 0;
  const others = (value.findings ?? []).filter((each) => each !== chosen);
  return [
    title(chosen?.look ?? value.look, chosen?.headline ?? fullPlaceOf(tensor) + whenOf(value)),
    isConsequence && faint("The first finding: ", link(findings[0].address, findings[0].headline)),
    facts([
      ["Name", [link({ name: nameOf(tensor) }, nameOf(tensor) || ROOT), !tensor.role.is_freeform && tensor.leaf && ` > ${tensor.leaf}`]],
      ["Phase", [tensor.role.phase, callOf(tensor)].filter(Boolean).join(", ")],
      ["Step", stepLink(value.step)],
      ["Ranks", wrong && wrong !== ranks && isAmong && !data.is_one_run ? `${wrong}, of ${ranks}` : wrong || ranks],
      ["Shape", chosen?.tensor || textOf(value, "type")],
      ["Source", chosen?.source ? sourceLine(chosen.source, chosen.code) : sourceLine(textOf(value, "source"), textOf(value, "code"))],
      ["Relative error", typeof error === "number" && figure(error)],
      ["Tolerance", value.limit > 0 && figure(value.limit)],
      ["Budget", !chosen && textOf(value, "budget")],
      ["Note", !chosen && textOf(value, "note")],
    ]),
    countOf(value) > 1 && faint(`It is the worst of ${count(countOf(value), "value")} of this tensor in neighbouring steps or calls. The page has only this one.`),
    chosen && findingParts(chosen),
    otherRanks(value), lineage(value),
    chosen && [pictures(chosen), ruleLine(chosen)],
    others.length > 0 && [make("h3", {}, "Also found here"), list(others, findingLine)],
  ];
}

function findingPanel(finding) {
  if (finding.value) return valuePanel(finding.value, finding);
  return [
    title(finding.look, finding.headline),
    facts([["Name", finding.place], ["Step", stepLink(finding.step)], ["Ranks", finding.ranks], ["Source", sourceLine(finding.source, finding.code)]]),
    findingParts(finding), ruleLine(finding),
  ];
}

function stepPanel(step) {
  const own = values.filter((value) => value.step === step);
  const found = [...findings, ...suspicions].filter((finding) => finding.step === step);
  const rest = own.filter((value) => !value.findings).sort((a, b) => isTrouble(b.look) - isTrouble(a.look));
  const line = (value) => [valueLine(value, fullPlaceOf(value.tensor)), value.look === "excused" && faint(textOf(value, "note"))];
  const measures = courseAt(step);
  if (!own.length && !found.length && !data.map?.steps.includes(step) && !measures.length) return null;
  return [
    title(null, `Step ${step}`), facts(measures),
    !own.length && !found.length && measures.length > 0 && measures.every(([, text]) => !text) && faint("The page has no figure of this step. It may be an evaluation after the last update."),
    found.length > 0 && [make("h3", {}, "Findings and suspicions"), list(found, findingLine, 12)],
    rest.length > 0 && [make("h3", {}, "Values"), list(rest, line, 20)],
    data.is_thinned && faint("The page has only the worst value of each tensor in neighbouring steps, so this step may have more."),
  ];
}

// Returns what to show, and what the views are to point at.
function resolve(address) {
  const finding = findings[address.finding - 1] ?? suspicions[address.suspicion - 1];
  if (finding) return [findingPanel(finding), finding];
  const value = "phase" in address && valueAt(address);
  if (value) return [valuePanel(value), { value, step: value.step, ranks: textOf(value, "wrong_ranks") || textOf(value, "ranks") }];
  if (!("phase" in address) && names.has(address.name)) return [namePanel(names.get(address.name)), {}];
  const ofStep = !("name" in address) && /^-?\d+$/.test(address.step) && stepPanel(Number(address.step));
  if (ofStep) return [ofStep, { step: Number(address.step) }];
  const other = names.has(address.name) && link({ name: address.name }, `What it has of ${address.name || ROOT}`);
  return [[title(null, "Nothing on this page has this address"), other], {}];
}

function closePanel() {
  // An empty fragment would scroll to the top.
  const scrolled = scrollY;
  location.hash = "#";
  scrollTo(scrollX, scrolled);
  showSelection();
  opener?.focus({ preventScroll: true });
}

let shownAddress;
// With no selection, the panel has the first finding or suspicion.
function showSelection() {
  const address = currentAddress();
  if (fragmentOf(address) === shownAddress) return;
  shownAddress = fragmentOf(address);
  const isChosen = Object.keys(address).length > 0;
  const first = findings[0] ?? suspicions[0];
  const hint = [faint("Click a point, a cell or a name to see it here. With the keyboard, Tab reaches each chart, arrow keys move in it, and Enter opens."), {}];
  const [parts, detail] = isChosen ? resolve(address) : first ? resolve(first.address) : hint;
  // In a narrow window the panel leaves or takes its place above the views, which must stay where they are.
  const top = () => document.getElementById("views").getBoundingClientRect().top;
  const before = scrollY > 0 && top();
  panel.className = isChosen ? "chosen" : first ? "" : "empty";
  panel.replaceChildren(make("div", {}, isChosen && button("Close", closePanel, { id: "close" }), parts));
  panel.scrollTop = 0;
  if (before !== false) scrollBy(0, top() - before);
  for (const node of document.querySelectorAll(".follows")) node.dispatchEvent(new CustomEvent("selected", { detail }));
}
addEventListener("hashchange", showSelection);
addEventListener("keydown", ({ key }) => key === "Escape" && panel.classList.contains("chosen") && closePanel());
