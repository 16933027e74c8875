"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const SHAPES = new Set(["svg", "rect", "line", "path", "circle", "text", "title"]);
const WIDTH = 980;

// Strings become text nodes, never markup.
function make(tag, attributes, ...children) {
  const node = SHAPES.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}
const faint = (text) => make("p", { class: "faint" }, text);
const drawing = (width, height, label, ...parts) =>
  make("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label }, parts);
const label = (x, y, text, anchor = "start") => make("text", { x, y, "text-anchor": anchor }, String(text));
const short = (error) => (error >= 1e6 ? "infinite" : error ? error.toExponential(1) : "0");
const section = (id, title, ...children) => make("section", { id }, make("h2", {}, title), children);

function heatMap({ shape, grid, borders }) {
  const [width, height] = [440, Math.min(200, 40 * grid.length)];
  const [w, h] = [width / grid[0].length, height / grid.length];
  const peak = Math.max(...grid.flat()) || 1;
  const cells = grid.map((row, y) => row.map((error, x) => error > 0 && make(
    "rect", { class: "wrong", x: x * w, y: y * h, width: w, height: h, opacity: Math.max(error / peak, 0.04) },
    make("title", {}, short(error)))));
  const lines = [
    borders[0].map((at) => make("line", { class: "border", x1: 0, x2: width, y1: at * height, y2: at * height })),
    borders[1].map((at) => make("line", { class: "border", y1: 0, y2: height, x1: at * width, x2: at * width })),
  ];
  return make("div", {}, make("h3", {}, "Where the error lies"),
    drawing(width, height, "The error over the tensor", cells, lines, make("rect", { class: "rule", width, height })),
    faint(`[${shape.join(", ")}], with the last dim across. The strongest colour is an error of ${short(peak)}.` +
      (lines.flat().length ? " Dashed lines are the borders of shards." : "")));
}

function histograms({ histograms: [source, baseline], range }) {
  const [width, height] = [440, 180];
  const [w, peak] = [width / source.length, Math.max(...source, ...baseline) || 1];
  const top = (count) => height - (height - 4) * Math.sqrt(count / peak);
  const bars = baseline.map((count, x) => make(
    "rect", { class: "fine", opacity: 0.5, x: x * w, y: top(count), width: w - 1, height: height - top(count) }));
  const outline = `M0 ${height}` + source.map((count, x) => `V${top(count)}H${(x + 1) * w}`).join("") + `V${height}`;
  return make("div", {}, make("h3", {}, "The values"),
    drawing(width, height + 20, "Histograms of both sides", bars, make("path", { class: "outline", d: outline }),
      label(0, height + 16, range[0]), label(width, height + 16, range[1], "end")),
    faint("The line is the side at fault, and the bars the other. Heights are square roots of counts."));
}

function findingCard(finding, number) {
  const where = [finding.place, finding.tensor, finding.source, finding.rule].filter(Boolean).join(" · ");
  const details = finding.details.map((line) => make("span", {}, line));
  const card = make("details", { class: "finding" }, number
    ? [make("summary", {}, finding.headline), make("p", { class: "mono" }, where), finding.details.map((line) => make("p", {}, line))]
    : make("summary", { id: "first" }, where, details));
  card.addEventListener("toggle", () => card.append(make("div", { class: "tensor" },
    finding.code && [make("h3", {}, finding.source), make("pre", {}, finding.code)],
    finding.picture
      ? make("div", { class: "side-by-side" }, heatMap(finding.picture), histograms(finding.picture))
      : finding.tensor && faint("There is no picture: it takes the stored values of both sides, and only the first findings get one."),
  )), { once: true });
  return card;
}

function errorChart(points) {
  const [left, height] = [48, 240];
  const sizes = points.flatMap((point) => [point[2], point[3]]).filter((size) => size > 0);
  const high = Math.min(Math.ceil(Math.log10(Math.max(...sizes, 1e-4))), 3);
  const low = Math.max(Math.floor(Math.log10(Math.min(...sizes, 1e-5))), high - 12) - 1;
  const y = (size) => 10 + (height - 10) * (high - Math.min(Math.max(Math.log10(size), low), high)) / (high - low);
  const w = (WIDTH - left - 8) / points.length;
  const x = (at) => left + (at + 0.5) * w;
  const band = `M${left} ${height}` + points.map((point, at) => `V${y(point[3])}H${left + (at + 1) * w}`).join("") + `V${height}Z`;
  const parts = [make("path", { class: "band", d: band })];
  for (let power = low; power <= high; power++) {
    const level = y(10 ** power);
    parts.push(make("line", { class: "rule", x1: left, x2: WIDTH, y1: level, y2: level }),
      label(left - 6, level + 4, power === low ? "0" : `1e${power}`, "end"));
  }
  let free = 0;
  const text = ([step, name, error, limit]) =>
    `${name}${step === null ? "" : `, step ${step}`}: error ${short(error)}, tolerance ${short(limit)}`;
  points.forEach((point, at) => {
    if (point[0] !== null && point[0] !== points[at - 1]?.[0] && x(at) > free) {
      parts.push(label(x(at), height + 18, `step ${point[0]}`));
      free = x(at) + 70;
    }
    const title = make("title", {}, text(point));
    parts.push(point[4]
      ? make("path", { class: "wrong", d: `M${x(at)} ${y(point[2]) - 4}l4 7h-8z` }, title)
      : make("circle", { class: "fine", cx: x(at), cy: y(point[2]), r: 2.2 }, title));
  });
  const [cursor, readout] = [make("line", { class: "border", y1: 0, y2: height }), make("p", { class: "mono", "aria-live": "polite" })];
  const chart = drawing(WIDTH, height + 24, "Relative error in the order of execution; arrow keys move along it", parts, cursor);
  let chosen = 0;
  const choose = (at) => {
    chosen = Math.min(Math.max(at, 0), points.length - 1);
    cursor.setAttribute("x1", x(chosen));
    cursor.setAttribute("x2", x(chosen));
    readout.textContent = text(points[chosen]);
  };
  chart.setAttribute("tabindex", 0);
  chart.addEventListener("keydown", ({ key }) => choose(chosen + (key === "ArrowRight") - (key === "ArrowLeft")));
  chart.addEventListener("mousemove", ({ offsetX }) => choose(Math.floor((offsetX * WIDTH / chart.clientWidth - left) / w)));
  choose(points.findIndex((point) => point[4]));
  const each = data.errors_each > 1 ? ` Each mark is the worst of ${data.errors_each} values.` : "";
  return section("errors", "Relative error, in the order of execution",
    faint(`The band is what rounding explains. Triangles are beyond it.${each}`), chart, readout);
}

function stepMap({ steps, cells, steps_each, ranks_each }) {
  const left = 96;
  const [w, h] = [Math.min((WIDTH - left) / steps.length, 56), Math.min(Math.max(320 / cells.length, 6), 24)];
  const states = [null, ["fine", "equal", ""], ["fine", "close", "≈"], ["unsure", "not judged", "?"], ["wrong", "a finding", "✕"]];
  const ranks = (row) => (ranks_each > 1 ? `ranks ${row * ranks_each}-${(row + 1) * ranks_each - 1}` : `rank ${row}`);
  const parts = cells.map((row, y) => [
    y % Math.ceil(16 / h) === 0 && label(left - 6, y * h + Math.min(h, 18) - 2, ranks(y), "end"),
    row.map((state, x) => {
      if (!state) return null;
      const [colour, meaning, symbol] = states[state];
      return [
        make("rect", { class: colour, opacity: state < 3 ? 0.3 : 1, x: left + x * w, y: y * h, width: w - 1, height: h - 1 },
          make("title", {}, `step ${steps[x]}, ${ranks(y)}: ${meaning}`)),
        state > 2 && Math.min(w, h) >= 12 && make("text", { class: "symbol", x: left + (x + 0.5) * w, y: (y + 0.5) * h }, symbol),
      ];
    }),
  ]);
  const bottom = cells.length * h;
  const ticks = steps.map((step, x) => x % Math.ceil(48 / w) === 0 && label(left + (x + 0.5) * w, bottom + 15, step, "middle"));
  const each = steps_each > 1 ? ` Each column is the worst of ${steps_each} steps.` : "";
  return section("map", "Steps against ranks", faint(`Pale: nothing found. Grey: not judged. Strong orange: a finding.${each}`),
    drawing(WIDTH, bottom + 20, "Findings by step and rank", parts, ticks, label(left - 6, bottom + 15, "step", "end")));
}

function branches(rows) {
  const root = { children: new Map(), error: 0, wrong: 0 };
  for (const [name, error, wrong] of rows) {
    let node = root;
    for (const part of (name || "(the model)").split(/[./]/)) {
      if (!node.children.has(part)) node.children.set(part, { children: new Map(), error: 0, wrong: 0 });
      node = node.children.get(part);
      node.error = Math.max(node.error, error);
      node.wrong += wrong;
    }
  }
  return root;
}

function drawBranches(node, open) {
  return [...node.children].map(([name, child]) => {
    const line = [name, child.error > 0 && make("small", { class: "faint" }, `  ${short(child.error)}`),
      child.wrong > 0 && make("b", {}, `  ▲ ${child.wrong}`)];
    if (!child.children.size) return make("div", { class: "leaf" }, line);
    return make("details", open ? { open: "" } : {}, make("summary", {}, line), drawBranches(child, open));
  });
}

function nameTree(rows) {
  const search = make("input", { type: "search", id: "filter", placeholder: "Filter by name", "aria-label": "Filter by name" });
  const only = make("input", { type: "checkbox", id: "only-findings" });
  const tree = make("div", { id: "tree", class: "mono" });
  const draw = () => {
    const kept = rows.filter(([name, , wrong]) => name.toLowerCase().includes(search.value.toLowerCase()) && (wrong || !only.checked));
    const drawn = drawBranches(branches(kept), Boolean(search.value) || only.checked || kept.length < 20);
    tree.replaceChildren(make("div", {}, drawn.length ? drawn : faint("No name matches.")));
  };
  search.addEventListener("input", draw);
  only.addEventListener("change", draw);
  draw();
  return section("names", "Modules and names", faint("With the largest relative error, and ▲ the number of differences."),
    search, make("label", {}, only, " only those that differ"), tree);
}

function lastCalls(rows) {
  const call = ([step, text, pending]) => make("div", {}, `step ${step}: ${text}`, pending && make("b", {}, " ◀ never completed"));
  return section("collectives", "Each rank's last collectives", make("table", {}, rows.map((row) => make("tr", {},
    make("th", { scope: "row" }, `rank${/\D/.test(row.ranks) ? "s" : ""} ${row.ranks}`),
    make("td", { class: "mono" }, row.calls.map(call), row.state && make("div", {}, row.state),
      row.stack && make("details", {}, make("summary", {}, "stacks"), make("pre", {}, row.stack)))))));
}

const [first, ...later] = data.findings.map(findingCard);
document.querySelector("main").append(make("div", {},
  make("h1", {}, make("span", { class: `verdict ${data.verdict}` }, data.word), " ", data.summary),
  data.filters && make("p", { id: "filters", class: "mono" }, data.filters),
  first,
  first && faint("Open a finding for its tensor and its source line."),
  !first && data.inexact && make("p", {}, `No longer identical from ${data.inexact}.`),
  data.suspicions.length > 0 && section("suspicions", "Suspicions", data.suspicions.map((each, at) => findingCard(each, at + 1))),
  data.notes.map(faint),
  data.collectives && lastCalls(data.collectives),
  data.errors?.length > 1 && errorChart(data.errors),
  data.map && stepMap(data.map),
  data.names?.length > 0 && nameTree(data.names),
  data.warnings.length > 0 && section("warnings", "Warnings", make("ul", {}, data.warnings.map((line) => make("li", {}, line)))),
  (later.length > 0 || data.unlisted > 0) && section("later", "Later differences", later,
    data.unlisted > 0 && faint(`${data.unlisted.toLocaleString("en")} more were only counted.`)),
));
