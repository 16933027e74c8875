// Layers against steps: each one's size beside its own usual size.

const KINDS = { output: "outputs", grad: "gradients", param: "weights", dump: "dumps" };
const MOST_ROWS = 160;
// The strongest colour is so many doublings from the usual size.
const FARTHEST = 3;
const allLayers = data.course?.layers ?? [];

// A size comes as a whole number of parts of a doubling. Zero and infinity come as text.
const SPECIAL_SIZES = { 0: 0, inf: Infinity };
const layerSizes = (layers, row) => layers.sizes[row].map((code) => (typeof code === "number" ? 2 ** (code / data.course.parts) : SPECIAL_SIZES[code] ?? null));

function layerRow(layers, row) {
  const sizes = layerSizes(layers, row);
  const usual = sizes.filter((size) => size > 0 && size < Infinity).sort((a, b) => a - b);
  return { name: layers.names[row], sizes, median: usual[(usual.length - 1) >> 1] };
}

function layerMap(layers, rows) {
  const each = Math.ceil(rows.length / MOST_ROWS);
  const groups = range(Math.ceil(rows.length / each)).map((at) => rows.slice(at * each, (at + 1) * each));
  const doublings = ({ sizes, median }, column) => Math.log2(sizes[column] / median);
  const oddness = (row, column) => {
    const size = row.sizes[column];
    // A placeholder that is always zero must not hide its neighbours.
    return size === null ? -1 : size === Infinity ? 1e9 : size === 0 ? (row.median ? 1e6 : 0) : Math.abs(doublings(row, column));
  };
  const oddest = groups.map((group) => layers.steps.map((_, column) => group.reduce((a, b) => (oddness(b, column) > oddness(a, column) ? b : a))));
  const paint = (at, column) => {
    const row = oddest[at][column];
    const size = row.sizes[column];
    if (size === null) return null;
    if (size === 0 || size === Infinity) return colour(size ? "nonfinite" : "ink");
    const share = clamp(doublings(row, column) / FARTHEST, -1, 1);
    return blend("panel", share > 0 ? "cause" : "fine", Math.abs(share));
  };
  const say = (at, column) => {
    const row = oddest[at][column];
    const size = row.sizes[column];
    const what = size === null ? "not recorded" : size === 0 ? "zero or constant" : size === Infinity ? "NaN or infinity"
      : `${figure(size)}, which is ${figure(size / row.median)}× its median`;
    return `${row.name || ROOT}, ${stepSpan(layers.steps[column], layers.last_steps[column])}: ${what}`;
  };
  const marks = timedMarks.flatMap(({ value, step, look }) => {
    const at = value?.tensor.role.key === layers.phase ? rows.findIndex(({ name }) => name === value.tensor.name) : -1;
    return at < 0 ? [] : [[Math.floor(at / each), placeAmong(layers.steps, step), look]];
  });
  const { node } = grid({
    label: "Layers against steps; arrow keys move over it, and Enter opens a layer", rows: groups.length, columns: layers.steps.length,
    height: groups.length * clamp(Math.floor(480 / groups.length), 3, LINE_HEIGHT), widest: 56, across: "step", paint, say, marks,
    rowLabel: (at) => groups[at][0].name || ROOT, columnLabel: (column) => layers.steps[column],
    open: (at, column) => select({ name: oddest[at][column].name }),
  });
  return [node, each > 1 && faint(`Each row has the oddest of ${each} names. Narrow them to see each one.`)];
}

function layersView() {
  if (!allLayers.length || courseSteps.length < 2) return null;
  const suspected = (layers) => timedMarks[0]?.value?.tensor.role.key === layers.phase;
  const kinds = allLayers.toSorted((a, b) => suspected(b) - suspected(a));
  const filter = make("input", { type: "search", placeholder: "Only names with", "aria-label": "Only layers whose names contain" });
  const body = make("div", {});
  let layers = kinds[0];
  const draw = () => {
    const wanted = filter.value.trim().toLowerCase();
    const rows = range(layers.names.length).filter((row) => (layers.names[row] || ROOT).toLowerCase().includes(wanted));
    body.replaceChildren(make("div", {}, rows.length ? layerMap(layers, rows.map((row) => layerRow(layers, row))) : faint("No name matches."),
      layers.has_more && faint("Names that first came in later steps are not all shown.")));
  };
  filter.addEventListener("input", draw);
  draw();
  return section("layers", "Layers against steps",
    faint("The root mean square of each, on the rank and in the step where it was largest, against its own median."),
    make("p", { class: "controls" }, choice("Of", kinds.map(({ phase }) => KINDS[phase]), (at) => { layers = kinds[at]; draw(); }), filter),
    make("p", { class: "legend faint" }, shades(`1/${2 ** FARTHEST}`, ["fine", "panel", "cause"], `${2 ** FARTHEST}×`), swatch("ink", "zero or constant"), swatch("nonfinite", "NaN or infinity")),
    body);
}

// For the panel of a name: its own size over time, and those of its parameters.
function layerPlots(own) {
  return allLayers.flatMap((layers) => own.map(({ name }) => {
    const row = layers.names.indexOf(name);
    const isOwn = name === own[0].name || layers.phase === "grad" || layers.phase === "param";
    if (row < 0 || !isOwn || layers.steps.length < 2) return null;
    const label = `Root mean square: ${placeOf({ role: data.roles.find(({ key }) => key === layers.phase), name })}`;
    return () => [make("h3", {}, label), timePlot(label, layers.steps, [{ points: layerSizes(layers, row) }], timedMarks, 120)];
  })).filter(Boolean).slice(0, 6).map((draw) => draw());
}
