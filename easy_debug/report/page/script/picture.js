// Where in a tensor the error lies, and how the two sides' values are spread.

function heatMap({ shape, grid: errors, broken, borders, ranks, is_by_token }) {
  const [rows, columns] = [errors.length, errors[0].length];
  const leading = shape.slice(0, -1);
  const [allRows, allColumns] = [leading.reduce((a, b) => a * b, 1), shape.at(-1)];
  const isBroken = new Set(broken.map(String));
  const peak = Math.max(...errors.flat().map(sized));
  const first = (cell, cells, size) => Math.ceil(cell * size / cells);
  const index = (row) => leading.map((size, dim) => Math.floor(row / leading.slice(dim + 1).reduce((a, b) => a * b, 1)) % size);
  const element = (row, column) => `[${[...index(row), column].join(", ")}]`;
  const span = (row, column) => [...new Set([
    element(first(row, rows, allRows), first(column, columns, allColumns)),
    element(first(row + 1, rows, allRows) - 1, first(column + 1, columns, allColumns) - 1),
  ])].join(" to ");
  const { node } = grid({
    label: "The difference over the tensor; arrow keys move over it", rows, columns, borders,
    height: clamp(rows * 12, 24, 192),
    across: `dim ${leading.length}`,
    rowLabel: (row) => index(first(row, rows, allRows)).join(", "),
    columnLabel: (column) => first(column, columns, allColumns),
    paint: (row, column) => (isBroken.has(`${row},${column}`) ? colour("nonfinite")
      : errors[row][column] ? blend("paper", "cause", clamp(sized(errors[row][column]) / peak || 1, 0.06, 1)) : null),
    say: (row, column) => `${span(row, column)}: ${isBroken.has(`${row},${column}`) ? "one side has a NaN or an infinity"
      : errors[row][column] ? `off by up to ${figure(sized(errors[row][column]), 3)}` : "equal"}`,
  });
  const down = is_by_token ? "Down: the paired tokens. " : leading.length ? `Down: dim${leading.length > 1 ? `s 0-${leading.length - 1}` : " 0"}. ` : "";
  return make("div", { class: "heat" }, make("h3", {}, "Where it differs"),
    make("p", { class: "legend faint" }, peak > 0 && shades("off by 0", ["paper", "cause"], figure(peak, 3)), broken.length > 0 && swatch("nonfinite", "NaN or infinity on one side")),
    node,
    faint(down, ranks && `The value of ${nameRanks(ranks)}. `, borders.flat().length > 0 && "Dashed lines are the borders of shards."));
}

function histograms({ histograms: counts, range: [low, high] }, sides) {
  const bins = counts[0].length;
  const edge = (at) => low * (1 - at / bins) + high * at / bins;
  const steps = uPlot.paths.stepped({ align: 1 });
  const line = { paths: steps, points: { show: false } };
  const { node } = plot("Histograms of both sides", 130, {
    scales: { x: { time: false }, y: { range: (_, __, most) => [0, most || 1] } },
    axes: [axis({ size: 26, space: 70, incrs: [5, 10, 20, 40], values: (_, ticks) => ticks.map((at) => figure(edge(at), 3)) }), { show: false }],
    padding: [4, 28, 0, 28],
    series: [{}, { ...line, width: 0, fill: () => colour("close") }, { ...line, width: 2, stroke: () => colour("cause") }],
  }, [range(bins + 1), ...[counts[1], counts[0]].map((side) => [...side, side.at(-1)].map(Math.sqrt))]);
  return make("div", {}, make("h3", {}, "The finite values"),
    make("p", { class: "legend faint" }, swatch("cause", sides[0]), swatch("close", sides[1])), node,
    faint("Heights are square roots of counts."));
}
