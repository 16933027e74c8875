"""Checks what came out of each collective against what went in, where a run recorded both."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from easy_debug.analysis.findings.finding import Finding, Outcome
from easy_debug.analysis.judging.judge import JUMP
from easy_debug.analysis.measuring import survey as explain
from easy_debug.analysis.measuring.tasks import Task, run_task
from easy_debug.analysis.resharding import assembly
from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.selection import name_ranks, unpack_numbers
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.recorded import Record
from easy_debug.store.runs.value_files import StoredLeaf
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.leaves import entry_type

# The leaves of one call on each rank, by paths such as `in.0` and `out.1`.
Leaves = dict[int, dict[str, Assembly]]


def _flat(whole: Assembly, part: int = 0, parts: int = 1) -> Assembly:
    """Return a tensor flattened, or one of its equal parts. This needs its values."""
    dense = assembly.load_dense(whole.leaves()[0])
    size = dense.size // parts
    piece: Dense = dense.like(dense.raw.reshape(-1)[part * size : (part + 1) * size])
    return assembly.single(StoredLeaf({"dtype": dense.dtype, "shape": [size]}, None, value=piece), whole.ranks[0])


def _reduced(terms: list[Assembly], how: str) -> Assembly | None:
    weights = [1 / len(terms) if how == "avg" else 1.0] * len(terms)
    return (
        assembly.as_terms(terms, weights, how.replace("avg", "sum"))
        if how in ("sum", "avg", "max", "min")
        else None
    )


def _expectations(
    line: dict[str, Any], leaves: Leaves, rank: int
) -> Iterator[tuple[Assembly, Assembly | None, list[Assembly]]]:
    """Yield each output of a rank, what it should be, and the terms that were added up for that."""
    op, members = line["name"], unpack_numbers(line["members"])
    me = members.index(rank)
    for path, out in leaves[rank].items():
        if not path.startswith("out."):
            continue
        number = int(path[4:])
        if op in ("all_reduce", "all_reduce_coalesced") or (op == "reduce" and rank == line["root"]):
            terms = [leaves[r][f"in.{number}"] for r in members]
            yield out, _reduced(terms, line["reduce"]), terms
        elif op == "reduce_scatter":
            terms = [leaves[r][f"in.{me}"] for r in members]
            yield out, _reduced(terms, line["reduce"]), terms
        elif op == "reduce_scatter_tensor":
            terms = [_flat(leaves[r]["in.0"], me, len(members)) for r in members]
            yield _flat(out), _reduced(terms, line["reduce"]), terms
        elif op in ("broadcast", "scatter", "recv"):
            sender = line["peer"] if op == "recv" else line["root"]
            yield out, leaves[sender][f"in.{me if op == 'scatter' else number}"], []
        elif op in ("all_gather", "gather", "all_to_all"):
            yield out, leaves[members[number]][f"in.{me if op == 'all_to_all' else 0}"], []
        elif op == "all_gather_into_tensor":
            yield from ((_flat(out, n, len(members)), _flat(leaves[r]["in.0"]), []) for n, r in enumerate(members))


class Reductions:
    def __init__(self, outcome: Outcome):
        self._outcome = outcome
        self._calls: dict[Any, dict[int, tuple[Record, dict[str, Assembly]]]] = {}
        self._found: list[tuple[tuple[Any, ...], Finding]] = []

    def take(self, index: Index, lines: list[dict[str, Any]]) -> None:
        for line in lines:
            if line["phase"] == "collective":
                record = Record(line, index)
                channel = (*sorted((index.rank, line.get("peer") or 0)), line["tag"]) if "tag" in line else ()
                sender = index.rank if line["name"] == "send" else line.get("peer")
                by_rank = self._calls.setdefault(
                    (line["group"], line["members"], channel, sender, line["number"]), {}
                )
                leaves = by_rank.setdefault(index.rank, (record, {}))[1]
                leaves.update(
                    {entry["path"]: assembly.single(record.stored(entry), index.rank) for entry in record.leaves}
                )

    def end_step(self, step: int) -> None:
        calls, self._calls = self._calls, {}
        for by_rank in calls.values():
            leaves = {rank: found for rank, (_, found) in by_rank.items()}
            wrong = {
                rank: details for rank, (record, _) in by_rank.items() if (details := self._check(record, leaves))
            }
            if wrong and len(self._found) < 100:
                record = by_rank[min(wrong)][0]
                headline = f"{record.name} gave {name_ranks(wrong)} a wrong result at step {step}"
                finding = Finding("collective", headline, record.name, "", "collective", step, sorted(wrong))
                finding.source, finding.cause = record.source, "wrong_result"
                finding.tensor, finding.rel_error, finding.details = wrong[min(wrong)]
                self._found.append(((step, -2.5), finding))

    def _check(self, record: Record, leaves: Leaves) -> tuple[str, float, list[str]] | None:
        try:
            for out, expected, terms in _expectations(record.line, leaves, record.rank):
                found = (
                    run_task(Task([(out, expected)])).difference
                    if expected and expected.shape == out.shape
                    else None
                )
                if found is None:
                    continue
                self._outcome.compared += 1
                # Terms may cancel, so their own size sets the rounding.
                scale = max([found.norm, *(term.entry.get("stats", {}).get("norm") or 0 for term in terms)])
                allowed = JUMP * dtypes.noise(out.entry["dtype"]) * scale * len(terms) ** 0.5
                exact = found.discrete or not terms
                if found.basis == "values" and exact:
                    is_wrong = found.unequal > 0
                else:
                    is_wrong = (
                        bool(found.outside) if found.discrete else found.distance > max(allowed, 1e-5 * scale)
                    )
                if is_wrong:
                    what = f"the {record.line['reduce']} of the inputs" if terms else "what was sent"
                    details = [f"the output is not {what}: {explain.describe(found, out)}"]
                    if record.line.get("strided"):
                        details.append(
                            "the tensor is not contiguous, which this backend ignores; pass tensor.contiguous()"
                        )
                    return entry_type(out.entry), found.error, details
        except (KeyError, ValueError, EasyDebugError):
            pass  # A rank's part was not recorded, or the calls do not match, which the logs show.
        return None

    def finish(self) -> list[tuple[tuple[Any, ...], Finding]]:
        return self._found
