// Rank by rank: where a NaN arrived, and how the logs of collectives end.

function caughtView() {
  if (!data.caught.length || data.map.world_size < 2) return null;
  const cells = ({ ranks, value }) => [ranks, String(values[value].step), valueLine(values[value], placeOf(values[value].tensor)), textOf(values[value], "source")];
  return section("caught", "Where each rank caught it",
    table(["Ranks", "Step", "First in", "Source"], data.caught, cells, 12),
    data.spared && faint(`Nothing that was read of ${nameRanks(data.spared)} holds one.`));
}

function stackOf({ stack }) {
  const frame = ([isOwn, text]) => make("div", { class: isOwn ? "own" : "faint" }, text);
  return stack.length > 0 && make("details", {}, make("summary", {}, "Stack, innermost first"), make("div", { class: "stack mono" }, stack.map(frame)));
}

function collectivesView() {
  if (!data.collectives.length) return null;
  const call = ([step, text, isPending]) => make("div", {}, `step ${step}: ${text}`, isPending && make("span", { class: "faint" }, " (waiting)"));
  const row = (group) => make("div", { class: group.is_at_fault ? "rank at-fault" : "rank" },
    make("h3", {}, group.is_at_fault && [sign("cause"), " "], `${nameRanks(group.ranks)}: ${group.state}`),
    group.source && make("div", {}, sourceLine(group.source, group.code)),
    make("div", { class: "mono calls" }, group.calls.length ? group.calls.map(call) : "no call was logged"), stackOf(group));
  return section("collectives", "Each rank's last collectives", data.collectives.map(row));
}
