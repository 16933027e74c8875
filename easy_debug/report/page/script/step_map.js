// Steps against ranks.

// The place of the last of some rising numbers that is at most `number`.
const placeAmong = (numbers, number) => Math.max(numbers.findLastIndex((each) => each <= number), 0);
const stepSpan = (first, last) => (first === last ? `step ${first}` : `steps ${first}-${last}`);

function mapView() {
  if (!data.map) return null;
  const { steps, last_steps, world_size, ranks_each } = data.map;
  const rows = Math.ceil(world_size / ranks_each);
  const ends = (row) => [row * ranks_each, Math.min((row + 1) * ranks_each, world_size) - 1];
  const ranks = (row) => nameRanks([...new Set(ends(row))].join("-"));
  const rowsOf = (packed) => range(rows).filter((row) => hasRank(packed, ...ends(row)));
  const has = (step) => step >= steps[0] && step <= last_steps.at(-1);
  const cells = range(rows).map(() => []);
  for (const [row, column, state, at] of data.map.cells) {
    const [look, value] = [data.states[state], values[at]];
    // A value that passed on these ranks may be wrong on others.
    cells[row][column] = { look, value: value && isTrouble(value.look) && !isTrouble(look) ? undefined : value };
  }

  // A cell leads to its first finding. Those that no earlier one explains get a sign.
  const marks = [];
  for (const finding of [...findings, ...suspicions].filter(({ step }) => step !== null && has(step))) {
    const column = placeAmong(steps, finding.step);
    for (const row of rowsOf(finding.ranks)) {
      const cell = (cells[row][column] ??= { look: finding.look });
      if (cell.finding || (finding.look !== "cause" && SEVERITY[cell.look] > SEVERITY[finding.look])) continue;
      Object.assign(cell, { finding, look: finding.look });
      // Neighbouring rows would hide each other's.
      if (marked.includes(finding) && (rows <= 24 || !marks.some(([, , , other]) => other === finding))) marks.push([row, column, finding.look, finding]);
    }
  }
  const say = (row, column) => {
    const cell = cells[row][column];
    const what = !cell ? "nothing was recorded or compared" : cell.finding?.headline ?? (cell.value ? describe(cell.value) : LOOKS[cell.look][1]);
    return `${stepSpan(steps[column], last_steps[column])}, ${ranks(row)}: ${what}`;
  };
  const open = (row, column) => {
    const cell = cells[row][column];
    select(cell?.finding?.address ?? (cell?.value ? addressOf(cell.value) : { step: steps[column] }));
  };
  const { node, point } = grid({
    label: "Steps against ranks; arrow keys move over it, and Enter opens a cell", rows, columns: steps.length, say, open, marks,
    height: Math.min(rows * 24, 320), widest: 56, across: "step", rowLabel: ranks, columnLabel: (column) => steps[column],
    paint: (row, column) => cells[row][column] && colour(cells[row][column].look),
  });
  onSelection(node, ({ step, ranks: packed }) => packed && has(step) && point(rowsOf(packed)[0] ?? 0, placeAmong(steps, step)));
  const looks = new Set(cells.flat().map((cell) => cell.look));
  return section("map", "Steps against ranks",
    make("p", { class: "legend faint" }, Object.keys(LOOKS).reverse().filter((look) => looks.has(look)).map((look) => swatch(look, LOOKS[look][1])),
      cells.flat().length < rows * steps.length && swatch("paper", "no record")),
    node, (steps[0] !== last_steps[0] || ranks_each > 1) && faint("Each cell has the worst of its steps and ranks."));
}
