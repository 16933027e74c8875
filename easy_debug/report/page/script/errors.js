// The relative error of each value, in the order of execution.

const NEAR = 12;

function errorChart(points) {
  let [least, most] = [1e-5, 1e-4];
  for (const { error, limit } of points) for (const size of [error, limit]) {
    if (size > 0 && size < Infinity) [least, most] = [Math.min(least, size), Math.max(most, size)];
  }
  const high = Math.ceil(Math.log10(most));
  // Far below any tolerance, the size of an error no longer matters.
  const low = Math.max(Math.floor(Math.log10(least)), -18);
  const stride = POWERS.find((power) => (high - low) / power <= 9);
  const powers = range(Math.ceil((high - low) / stride) + 1).map((at) => low + at * stride);
  // Zero, and what has no finite error, each get a line of their own.
  const [floor, ceiling] = [low - stride, powers.at(-1) + stride];
  const level = (size) => (size === 0 ? floor : size === null || size === Infinity ? ceiling : Math.max(Math.log10(size), low));
  const levels = points.map((value) => level(value.error));
  const hasCeiling = levels.includes(ceiling);
  const ticks = [floor, ...powers, ...hasCeiling ? [ceiling] : []];
  const starts = range(points.length).filter((at) => points[at].step !== null && points[at].step !== points[at - 1]?.step);
  const visible = ({ scales: { x } }, from = x.min, to = x.max) => [Math.max(Math.ceil(from), 0), Math.min(Math.floor(to), points.length - 1)];

  const drawPoints = (chart) => {
    const [first, last] = visible(chart);
    const marks = new Map();
    for (let at = first; at <= last; at++) {
      const [x, y] = [chart.valToPos(at, "x", true), chart.valToPos(levels[at], "y", true)];
      marks.set((SEVERITY[points[at].look] * 4096 + (x >> 1)) * 4096 + (y >> 1), [points[at].look, x, y]);
    }
    for (const key of [...marks.keys()].sort((a, b) => a - b)) drawMark(chart, ...marks.get(key));
  };
  const near = (chart, left, top) => {
    const [first, last] = visible(chart, chart.posToVal(left - NEAR, "x"), chart.posToVal(left + NEAR, "x"));
    let [best, nearest] = [clamp(Math.round(chart.posToVal(left, "x")), 0, points.length - 1), Infinity];
    for (let at = first; at <= last; at++) {
      const distance = Math.hypot(chart.valToPos(at, "x") - left, chart.valToPos(levels[at], "y") - top);
      // A cause is drawn over its neighbours.
      if (points[at].look === "cause" && distance < 7) return at;
      if (distance < nearest) [best, nearest] = [at, distance];
    }
    return best;
  };
  const stepTicks = (chart) => {
    let free = -Infinity;
    const [first, last] = visible(chart);
    const room = 76 * (last - first + 1) * uPlot.pxRatio / chart.bbox.width;
    return [first, ...starts].filter((at) => starts.length && at >= Math.max(first, free) && at <= last && (free = at + room));
  };

  let band = floor;
  const { node, point } = plot("Relative error in the order of execution; arrow keys move along it, and Enter opens a value", 270, {
    scales: { x: { time: false, range: (_, min, max) => [min - 0.5, max + 0.5] }, y: { range: [floor, ticks.at(-1)] } },
    padding: [12, 24, 0, 0],
    axes: [
      axis({ size: 28, splits: stepTicks, values: (_, places) => places.map((at) => `step ${points[at].step}`) }),
      axis({ size: 66, splits: () => ticks, values: () => ticks.map((at) => (at === floor ? "0" : at === ceiling ? "no figure" : figure(10 ** at))) }),
    ],
    series: [{}, { width: 0, fill: () => colour("band"), fillTo: floor, points: { show: false }, paths: uPlot.paths.stepped({ align: 1 }) }],
    hooks: { draw: [drawPoints] },
  }, [
    range(points.length + 1).map((at) => at - 0.5),
    // Equal bits need no tolerance, and the band runs on past them.
    [...points, points.at(-1)].map(({ look, limit }) => (band = look === "equal" && !limit ? band : Math.min(level(limit ?? 0), ticks.at(-1)))),
  ], {
    length: points.length, start: points.indexOf(worstOf(points)), near,
    x: (at) => at, say: (at) => describe(points[at]), open: (at) => select(addressOf(points[at])),
  });
  onSelection(node, ({ value }) => points.includes(value) && point(points.indexOf(value)));
  const looks = [...new Set(points.map(({ look }) => look))].filter(isTrouble).sort((a, b) => SEVERITY[b] - SEVERITY[a]);
  const key = (look) => (SHAPES[look] ? badge(look) : swatch(look, LOOKS[look][1]));
  return [make("p", { class: "legend faint" }, looks.map(key), swatch("fine", "passed")), node];
}

// Of each module, the value that took the largest share of its tolerance.
function moduleErrors(points) {
  const share = ({ error, limit }) => (error > 0 ? error / (limit || Number.MIN_VALUE) : 0);
  const weight = (value) => (isFault(value.look) ? 1e300 * SEVERITY[value.look] : Math.min(share(value), 1e300));
  const worst = new Map();
  for (const value of points) {
    const { role, name } = value.tensor;
    const module = role.of_parameter ? parentOf(name) : name;
    if (!worst.has(module) || weight(value) > weight(worst.get(module))) worst.set(module, value);
  }
  const bar = (value) => make("span", { class: "bar" }, make("span", { class: value.look, style: `width:${100 * Math.min(share(value), 1)}%` }));
  return make("div", { id: "modules" }, table(["Module", "Nearest to its limit", "Error", "Tolerance", "Share of it"],
    [...worst].sort(([, a], [, b]) => weight(b) - weight(a)),
    ([name, value]) => [link({ name }, name || ROOT), [sign(value.look), " ", valueLink(value, value.tensor.role.phase + whenOf(value))], figure(value.error), figure(value.limit || null), bar(value)], 8));
}

function errorsView() {
  const points = values.filter((value) => value.error !== null || isTrouble(value.look));
  if (data.is_one_run || points.length < 2) return null;
  const phases = [...new Set(points.map((value) => value.tensor.role.phase))];
  const body = make("div", {}, errorChart(points));
  const narrow = (at) => body.replaceChildren(...errorChart(points.filter((value) => !at || value.tensor.role.phase === phases[at - 1])));
  return section("errors", data.is_verify ? "Each module's own error" : "Relative error, in the order of execution",
    faint(data.is_verify && "Each module was given the job's own inputs and weights, so it inherits no error. ",
      "The band is what rounding explains. Drag across it to zoom in.",
      data.is_thinned && " Each mark is the worst of its tensor in neighbouring steps."),
    phases.length > 1 && choice("Phase", ["all", ...phases], narrow), body, data.is_verify && moduleErrors(points));
}
