// The loss, the gradient, the rate and the update over time.

const CURVES = {
  loss: ["Loss", "What backward() was called on: the sum over a step's passes and the mean over the ranks, without a loss scale."],
  gradient: ["Norm of the gradient", "As the optimizer was given it, so after any clipping. Shards are added up where their layout is known. Of replicas that differ, it is the rank with the largest."],
  rate: ["Learning rate", "Of each of the optimizer's groups. Where ranks differ, it has the highest and the lowest."],
  update: ["Update's share of the weights", "An estimate from sampled elements. At level auto, the weights whose turn it is stand for all."],
};
const STROKES = ["fine", "ink", "suspect", "unjudged"];
const courseSteps = summed(data.course?.steps ?? []);
// A curve's null is a step without a record, and its text "inf" one that was not finite.
const curves = Object.entries(data.course?.curves ?? {}).map(([what, lines]) => ({
  what, lines: Object.entries(lines).map(([which, points]) => ({ which, points: points.map((each) => (each === "inf" ? Infinity : each)) })),
})).sort((a, b) => Object.keys(CURVES).indexOf(a.what) - Object.keys(CURVES).indexOf(b.what));

function readAt(lines, at) {
  const known = lines.filter(({ points }) => points[at] !== null);
  return known.map(({ which, points }) => figure(points[at], 4) + (lines.length > 1 ? ` (${which})` : "")).join(", ");
}

function courseAt(step) {
  const at = placeAmong(courseSteps, step);
  const isThere = courseSteps[at] === step || (data.course?.steps_each > 1 && step <= data.map.last_steps.at(-1));
  const among = data.course?.steps_each > 1 ? `, the largest in ${data.course.steps_each} steps` : "";
  return isThere ? curves.map(({ what, lines }) => [CURVES[what][0] + among, readAt(lines, at)]) : [];
}

// Lines over steps, with a mark at each of `shown` findings and a band where a number was not finite.
function timePlot(label, steps, lines, shown, height = 150, together = null) {
  const finite = lines.flatMap(({ points }) => points.filter(Number.isFinite));
  const positive = finite.filter((number) => number > 0).sort((a, b) => a - b);
  const isLog = positive.length === finite.length && positive.at(-1) > 100 * positive[0];
  const scaled = (number) => (Number.isFinite(number) ? (isLog ? Math.log10(number) : number) : null);
  const broken = range(steps.length).filter((at) => lines.some(({ points }) => points[at] === Infinity));
  const draw = (chart) => {
    const { ctx, bbox: { top, height: full, left, width } } = chart;
    const places = (some) => some.map(({ step, look }) => [look, chart.valToPos(step, "x", true)]).filter(([, x]) => Math.abs(x - left - width / 2) <= width / 2 + 1);
    const thickness = clamp(width / steps.length, 2, 12);
    for (const [look, x] of places([...repeats, ...broken.map((at) => ({ step: steps[at], look: "nonfinite" }))])) {
      ctx.fillStyle = colour(look);
      ctx.fillRect(x - thickness / 2, look === "nonfinite" ? top + full - 8 : top - 4, thickness, 8);
    }
    for (const [look, x] of places(shown).reverse()) {
      drawMark(chart, look, x, top);
      ctx.fillRect(x, top, uPlot.pxRatio, full);
    }
  };
  // A point between two gaps would have no line to show it.
  const dots = (points) => range(steps.length).filter((at) => scaled(points[at]) !== null
    && (steps.length < 40 || (scaled(points[at - 1]) === null && scaled(points[at + 1]) === null)));
  const zoomOthers = ({ scales: { x: { min, max } } }) => {
    for (const other of together) if (other.status && (other.scales.x.min !== min || other.scales.x.max !== max)) other.setScale("x", { min, max });
  };
  const here = (at) => shown.find(({ step }) => placeAmong(steps, step) === at);
  const near = (chart, left) => {
    const mark = shown.find(({ step }) => Math.abs(chart.valToPos(step, "x") - left) < 5);
    return mark ? placeAmong(steps, mark.step) : chart.posToIdx(left);
  };
  const digits = (ticks) => range(6).map((at) => at + 2).find((each) => ticks.every((tick) => Math.abs(figure(tick, each) - tick) <= 1e-7 * Math.abs(tick)));
  const { node, point } = plot(`${label}; arrow keys move along the steps, and Enter opens one`, height, {
    scales: { x: { time: false } },
    padding: [10, 18, 0, 0],
    axes: [
      axis({ size: 26, incrs: WHOLE_NUMBERS, values: (_, ticks) => ticks }),
      axis({ size: 62, space: 24, ...isLog && { incrs: [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, ...POWERS] }, values: (_, ticks) => ticks.map((tick) => (isLog ? figure(10 ** tick, 3) : figure(tick, digits(ticks)))) }),
    ],
    series: [{}, ...lines.map(({ points }, at) => ({
      stroke: () => colour(STROKES[at % STROKES.length]), width: 1.5,
      points: { show: true, size: 4, fill: () => colour(STROKES[at % STROKES.length]), filter: () => dots(points) },
    }))],
    hooks: { draw: [draw], ...together && { init: [(chart) => together.push(chart)], setScale: [zoomOthers] } },
  }, [steps, ...lines.map(({ points }) => points.map(scaled))], {
    length: steps.length, start: shown.length ? placeAmong(steps, shown[0].step) : Math.max(lines[0].points.findLastIndex((point) => point !== null), 0), near,
    x: (at) => steps[at],
    say: (at) => `step ${steps[at]}: ${readAt(lines, at) || "not recorded"}`,
    open: (at) => select({ step: here(at)?.step ?? steps[at] }),
  });
  onSelection(node, ({ step }) => step >= steps[0] && step !== null && point(placeAmong(steps, step)));
  return node;
}

const timedMarks = marked.filter(({ step }) => step !== null).slice(0, 50);
// The steps in which something was found again.
const repeats = [...new Map(values.filter(({ look }) => look === "wrong" || look === "suspect").map((value) => [value.step, value])).values()];

function courseView() {
  if (!curves.length || courseSteps.length < 2) return null;
  const looks = new Set([...timedMarks, ...repeats].map(({ look }) => look));
  const together = [];
  const isBroken = curves.some(({ lines }) => lines.some(({ points }) => points.includes(Infinity)));
  return section("course", "The run over time",
    make("p", { class: "legend faint" }, [...looks].map((look) => swatch(look, LOOKS[look][1])), isBroken && swatch("nonfinite", "not finite"),
      data.course.steps_each > 1 && `Each point is the largest of ${data.course.steps_each} steps.`),
    make("div", { class: "side-by-side" }, curves.map(({ what, lines }) => make("div", { id: what },
      make("h3", {}, CURVES[what][0]), timePlot(CURVES[what][0], courseSteps, lines, timedMarks, 150, together), faint(CURVES[what][1])))));
}
