// uPlot, made to follow the page's width and colours, and to be read by the keyboard.

const FONT = "12px system-ui, sans-serif";

function axis(options) {
  const line = { stroke: () => colour("line"), width: 1 };
  return { stroke: () => colour("faint"), font: FONT, labelFont: FONT, grid: line, ticks: { ...line, size: 4 }, ...options };
}

// With `places`, one of `length` places is current. `near` gives that of a point, `x` its position, `say` its text,
// and `open` selects it.
function plot(label, height, options, columns, places) {
  const frame = make("div", { class: "plot painted", role: "img", "aria-label": label, style: `height:${height}px` });
  const readout = places && make("p", { class: "readout", "aria-live": "polite" });
  const cursor = places ? { y: false, x: false, points: { show: false } } : { show: false };
  const chart = new uPlot({ width: 300, height, legend: { show: false }, cursor, ...options }, columns, frame);
  const observer = new ResizeObserver(() => {
    if (frame.isConnected) chart.setSize({ width: frame.clientWidth, height });
    else observer.disconnect(), chart.destroy();
  });
  observer.observe(frame);
  frame.addEventListener("repaint", () => chart.redraw(true, true));
  return { node: make("div", { class: "zoomable" }, frame, places && zoomOut(chart, columns[0]), readout), point: places && steer(chart, frame, readout, places) };
}

// Dragging zooms in. A double click would zoom out too, but its first click selects.
function zoomOut(chart, xs) {
  const node = button("Zoom out", () => chart.setScale("x", { min: xs[0], max: xs.at(-1) }), { hidden: "" });
  (chart.hooks.draw ??= []).push(({ scales: { x } }) => { node.hidden = x.min <= xs[0] && x.max >= xs.at(-1); });
  return node;
}

function steer(chart, frame, readout, { length, start, near, x, say, open }) {
  const hair = chart.over.appendChild(make("div", { class: "hair" }));
  let current;
  const place = () => {
    const { min, max } = chart.scales.x;
    hair.hidden = x(current) < min || x(current) > max;
    hair.style.left = `${100 * (x(current) - min) / (max - min)}%`;
  };
  const point = (at) => {
    current = at;
    readout.textContent = say(at);
    place();
  };
  const under = ({ clientX, clientY }) => {
    const { left, top } = chart.over.getBoundingClientRect();
    return near(chart, clientX - left, clientY - top);
  };
  (chart.hooks.draw ??= []).push(place);
  chart.over.addEventListener("mousemove", (event) => point(under(event)));
  chart.over.addEventListener("click", (event) => open(under(event)));
  frame.tabIndex = 0;
  frame.setAttribute("role", "application");
  frame.addEventListener("keydown", (event) => {
    const next = moved(event.key, current, length);
    if (event.key === "Enter") open(current);
    else if (next === undefined) return;
    else point(next);
    event.preventDefault();
  });
  point(start);
  return point;
}

const SHAPES = {
  cause: [[0, -7], [7, 0], [0, 7], [-7, 0]],
  wrong: [[0, -4], [4, 3], [-4, 3]],
  suspect: [[-2, -6], [2, -6], [2, 6], [-2, 6]],
};

// Draws the mark of a look at a point of the canvas.
function drawMark({ ctx }, look, x, y) {
  const scale = uPlot.pxRatio;
  ctx.fillStyle = ctx.strokeStyle = colour(isTrouble(look) ? (look === "wrong" ? "cause" : look) : "fine");
  ctx.lineWidth = scale;
  ctx.beginPath();
  if (SHAPES[look]) for (const [right, down] of SHAPES[look]) ctx.lineTo(x + right * scale, y + down * scale);
  else ctx.arc(x, y, (isTrouble(look) ? 3 : 2) * scale, 0, 2 * Math.PI);
  ctx.closePath();
  if (look === "wrong" || look === "excused") ctx.stroke();
  else ctx.fill();
}

const POWERS = [1, 2, 3, 4, 5, 10, 20, 50, 100];
const WHOLE_NUMBERS = range(12).flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));
