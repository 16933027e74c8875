// A map of cells with axes. The canvas has one pixel a cell, and CSS stretches it, so the text keeps its size.

const LINE_HEIGHT = 16;

// `paint`, `say` and `open` are given a row and a column. `marks` are [row, column, look], and `borders` shares of
// the rows and of the columns.
function grid({ label, rows, columns, height, widest, rowLabel, columnLabel, across, paint, say, open, marks = [], borders = [[], []] }) {
  const percent = (at, length) => `${100 * at / length}%`;
  const canvas = make("canvas", { class: "painted", width: columns, height: rows });
  const repaint = () => {
    const context = canvas.getContext("2d");
    for (const row of range(rows)) for (const column of range(columns)) {
      context.fillStyle = paint(row, column) ?? colour("paper");
      context.fillRect(column, row, 1, 1);
    }
  };
  canvas.addEventListener("repaint", repaint);
  repaint();

  const cursor = make("div", { class: "cursor", hidden: "", style: `width:${percent(1, columns)};height:${percent(1, rows)}` });
  const isRuled = height / rows >= 10 && columns <= 48;
  const cells = make("div", { class: "cells", tabindex: 0, role: "application", "aria-label": label, style: `height:${height}px` },
    canvas,
    isRuled && make("div", { class: "ruled", style: `background-size:${percent(1, columns)} ${percent(1, rows)}` }),
    borders[0].map((share) => make("div", { class: "border", style: `top:${100 * share}%;width:100%` })),
    borders[1].map((share) => make("div", { class: "border", style: `left:${100 * share}%;height:100%` })),
    marks.map(([row, column, look]) => make("div", { class: "mark", style: `top:${percent(row + 0.5, rows)};left:${percent(column + 0.5, columns)}` }, sign(look))),
    cursor);
  const readout = make("p", { class: "readout", "aria-live": "polite" });

  let current = marks[0]?.slice(0, 2) ?? [0, 0];
  const point = (row, column) => {
    current = [row, column];
    cursor.hidden = false;
    Object.assign(cursor.style, { top: percent(row, rows), left: percent(column, columns) });
    readout.textContent = say(row, column);
  };
  const under = ({ clientX, clientY }) => {
    const { left, top, width } = cells.getBoundingClientRect();
    return [clamp(Math.floor((clientY - top) / height * rows), 0, rows - 1), clamp(Math.floor((clientX - left) / width * columns), 0, columns - 1)];
  };
  // A mark may be wider than its cell.
  const marked = (event) => marks[[...cells.querySelectorAll(".mark")].indexOf(event.target.closest(".mark"))]?.slice(0, 2);
  cells.addEventListener("mousemove", (event) => point(...marked(event) ?? under(event)));
  cells.addEventListener("click", (event) => open?.(...marked(event) ?? under(event)));
  cells.addEventListener("focus", () => point(...current));
  cells.addEventListener("keydown", (event) => {
    const [row, column] = current;
    const [down, next] = [{ ArrowUp: -1, ArrowDown: 1 }[event.key], moved(event.key, column, columns)];
    if (event.key === "Enter") open?.(row, column);
    else if (down || next !== undefined) point(clamp(row + (down ?? 0), 0, rows - 1), next ?? column);
    else return;
    event.preventDefault();
  });

  const every = (length, stride) => range(Math.ceil(length / stride)).map((at) => at * stride);
  const rowLabels = every(rows, Math.ceil(LINE_HEIGHT * rows / height)).map((row) => [row, rowLabel(row)]);
  const longest = Math.min(Math.max(across.length, ...rowLabels.map(([, text]) => text.length)), 26);
  const columnStride = Math.ceil(columns / (widest ? 12 : 6)) * (widest && columns > 12 && String(columnLabel(columns - 1)).length > 3 ? 2 : 1);
  const width = widest ? `minmax(0,${widest * columns}px)` : "minmax(0,1fr)";
  const node = make("div", {}, make("div", { class: "grid", style: `grid-template-columns:${longest + 1}ch ${width}` },
    make("div", { class: "rows" }, rowLabels.map(([row, text]) => make("span", { style: `top:${percent(row + 0.5, rows)}`, title: text }, text.length > longest ? `…${text.slice(1 - longest)}` : text))),
    cells,
    make("span", { class: "across" }, across),
    make("div", { class: "columns" }, every(columns, columnStride).map((column) => make("span", { style: `left:${percent(column + 0.5, columns)}` }, String(columnLabel(column)))))),
  readout);
  return { node, point };
}

const swatch = (name, text) => make("span", { class: "badge" }, make("span", { class: "swatch", style: `background:var(--${name})` }), ` ${text}`);
const shades = (from, ends, to) => make("span", { class: "badge" }, `${from} `,
  make("span", { class: "swatch wide", style: `background:linear-gradient(to right,${ends.map((name) => `var(--${name})`)})` }), ` ${to}`);
