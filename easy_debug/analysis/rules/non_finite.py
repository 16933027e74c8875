"""Finds where a NaN or an infinity began."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from easy_debug.analysis.findings.finding import Finding, Outcome, place
from easy_debug.analysis.timeline.completeness import code_at
from easy_debug.analysis.timeline.order import Key, execution_order, keyed
from easy_debug.analysis.timeline.topology import topology
from easy_debug.base.selection import Selection, name_numbers, name_ranks
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.recorded import Record
from easy_debug.store.runs.run import Run, StepReader
from easy_debug.tensors.leaves import NONFINITE_WORDS, Entry, entry_type, is_harmful, is_mask, leaf_stats
from easy_debug.tensors.statistics import nonfinite

_BACKWARD = ("grad_output", "grad")


def _suspects(record: Record) -> list[Entry]:
    return [entry for entry in record.leaves if nonfinite(leaf_stats(entry)) and not is_mask(entry)]


@dataclass
class _Origin:
    key: Key
    record: Record
    entry: Entry
    cause: str
    sentence: str


def _op_origin(records: dict[Key, Record], skipped: bool) -> _Origin | None:
    """Follow non-finite values from op to op. Those that a later op masks away did no harm."""
    tainted: dict[int, _Origin | None] = {}
    loose: dict[int, _Origin] = {}
    for key, record in records.items():
        line = record.line
        if key.phase != "op" or (skipped and line.get("backward")):
            continue
        fed = [its["op"] for its in line["inputs"] if its.get("op") in tainted and its.get("nonfinite", True)]
        suspects = _suspects(record)
        if "view" in line or not (
            suspects
            or any(leaf_stats(e) and e["dtype"][0] in "fbc" and e["dtype"] != "bool" for e in record.leaves)
        ):
            continue
        for number in fed:
            loose.pop(number, None)
        if not suspects:
            continue
        came_in = [its for its in line["inputs"] if its.get("nonfinite") and its.get("op") not in tainted]
        if any(its.get("received") for its in came_in) and not fed:
            origin = None
        elif fed:
            origin = tainted[min(fed)]
        elif came_in:
            origin = _Origin(key, record, suspects[0], "data", "it came in with an input that no recorded op made")
        else:
            origin = _Origin(key, record, suspects[0], "op", "this op's inputs were finite, and its output is not")
        tainted[line["number"]] = origin
        if origin and any(map(is_harmful, suspects)):
            loose[line["number"]] = origin
    return min(loose.values(), key=lambda origin: origin.record.line["seq"], default=None)


def _module_origin(records: dict[Key, Record], skipped: bool, habitual: set[Any]) -> _Origin | None:
    def unusual(record: Record) -> list[Entry]:
        return [
            e
            for e in _suspects(record)
            if (record.phase, record.name, e["path"]) not in habitual or is_harmful(e) and record.phase == "output"
        ]

    before: list[tuple[Key, Record]] = []
    for key, record in records.items():
        harmful = list(filter(is_harmful, record.leaves))
        blamed = key.phase in ("output", "param", "dump") or (key.phase in _BACKWARD and not skipped)
        if harmful and blamed and not (skipped and key.phase == "dump"):
            break
        before.append((key, record))
    else:
        return None
    entry = harmful[0]
    # Go back through what fed it, for as long as that was not finite either.
    while key.phase in ("output", "input", "dump"):
        if key.phase == "output":
            feeds = [
                (k, r)
                for k, r in before
                if k == key._replace(phase="input")
                or (k.phase == "buffer" and k.name.rpartition(".")[0] == key.name)
            ]
            feeds += [(k, r) for k, r in before[-1:] if k.phase == "output" and k.name.startswith(key.name)]
        else:
            feeds = [(k, r) for k, r in before if k.phase in ("input", "output", "dump") and k.micro == key.micro]
        earlier = next(((k, r) for k, r in feeds if unusual(r)), None)
        if earlier is None:
            break
        key, record = earlier
        entry, before = unusual(record)[0], before[: before.index(earlier)]
    last = next(
        (place(k.phase, k.name) for k, _ in reversed(before) if k.phase in ("output", "grad_output", "dump")), None
    )
    cause, sentence = {
        "output": ("module", "this module's inputs were finite, and its output is not"),
        "param": (
            "weights",
            "the parameter was not finite when the step began: look at the update before, or the checkpoint",
        ),
        "buffer": ("weights", "the buffer was not finite when the step began"),
        "input": ("between_modules", f"it appeared between {last or 'the start of the model'} and this call"),
        "grad_output": ("backward", f"it appeared in the backward pass after {last}; watch_ops() names the op"),
        "grad": ("gradient", "the gradients of all outputs were finite"),
    }.get(
        key.phase, ("", f"the last finite record was {last}" if last else "nothing finite was recorded before it")
    )
    if key.phase == "input" and record.line.get("root"):
        cause, sentence = "data", "it came in with the model's input"
    return _Origin(key, record, entry, cause, sentence)


class Nonfinite:
    def __init__(self, run: Run, outcome: Outcome, attempt: int | None):
        self._run, self._outcome, self._attempt = run, outcome, attempt
        self._skipped = {e["step"] for index in run.indexes for e in index.events if e["event"] == "skipped"}
        self._ranks: set[int] = set()
        self._slots: set[Any] = set()
        # Leaves that held infinities in a step that came to no harm.
        self._habitual: set[Any] = set()
        self._found: Finding | None = None
        self._overflow: Finding | None = None
        self._looked = 0

    def take(self, index: Index, lines: list[dict[str, Any]]) -> None:
        for line in lines:
            self._looked += len(line["leaves"])
            for entry in line["leaves"]:
                if "nan" in entry.get("stats", ()) or (
                    entry.get("value") in NONFINITE_WORDS and entry["dtype"] == "float"
                ):
                    self._slots.add((line["phase"], line["name"], entry["path"]))
                    if is_harmful(entry):
                        self._ranks.add(index.rank)

    def end_step(self, step: int) -> None:
        found = self._origin(step) if self._ranks and not self._found else None
        if found is None:
            self._habitual |= self._slots
            if self._overflow and step not in self._skipped:
                self._outcome.warn(
                    f"{self._overflow.headline}, in {self._overflow.place}; the loss scaler skipped that step"
                )
                self._overflow = None
        elif step in self._skipped:
            self._overflow = self._overflow or found
        else:
            self._found = self._overflow or found
        self._ranks, self._slots = set(), set()

    def _origin(self, step: int) -> Finding | None:
        by_rank = keyed(StepReader(self._run, [step], Selection.of(self._ranks), self._attempt).read(step))
        skipped = step in self._skipped
        origins = {rank: _op_origin(records, skipped) for rank, records in by_rank.items()}
        if not any(origins.values()):
            origins = {rank: _module_origin(records, skipped, self._habitual) for rank, records in by_rank.items()}
        stages = topology(by_rank).stages
        order = {
            at: n for n, at in enumerate(execution_order({r: list(keys) for r, keys in by_rank.items()}, stages))
        }
        places = {rank: order[stages.get(rank, 0), origin.key] for rank, origin in origins.items() if origin}
        if not places:
            return None
        ranks = sorted(rank for rank, at in places.items() if at == min(places.values()))
        origin = origins[ranks[0]]
        assert origin
        return self._finding(origin, ranks, sorted(self._ranks - set(ranks)))

    def _finding(self, origin: _Origin, ranks: list[int], others: list[int]) -> Finding:
        record, entry, stats = origin.record, origin.entry, leaf_stats(origin.entry)
        where = f" on {name_ranks(ranks)}" if self._run.world_size > 1 else ""
        headline = f"{'a NaN' if stats.get('nan') else 'an infinity'} begins{where} at step {record.step}"
        finding = Finding("nonfinite", headline, record.name, entry["path"], record.phase, record.step, ranks)
        finding.source, finding.tensor, finding.cause = record.source, entry_type(entry), origin.cause or None
        finding.code = code_at(record.index, record.source)
        if "shape" in entry and not stats.get("rough"):
            size = math.prod(entry["shape"])
            finding.details.append(
                f"{stats.get('nan', 0):,} NaN and {stats.get('inf', 0):,} infinite among {size:,} elements"
            )
        finding.details.append(origin.sentence)
        line = record.line
        if line.get("backward"):
            finding.details.append(
                f"in the backward pass, in {line['backward']}; the source line is that of its forward op"
            )
        if record.phase == "op" and line.get("module"):
            finding.details.append(f"inside the module {line['module']}")
        if others:
            finding.details.append(f"{name_ranks(others)} caught it later")
        return finding

    def finish(self) -> list[tuple[tuple[Any, ...], Finding]]:
        self._outcome.inspected = self._looked
        scales = [e["scale"] for index in self._run.indexes[:1] for e in index.events if e["event"] == "scaler"]
        if self._skipped:
            self._outcome.notes.append(f"the loss scaler skipped {name_numbers('step', self._skipped)}")
        if scales and scales[-1] < 1:
            self._outcome.warn(
                f"the loss scale has fallen to {scales[-1]:g}: the gradients overflow whatever the scale"
            )
        if (
            self._overflow
            and not self._found
            and sum(step >= (self._overflow.step or 0) for step in self._skipped) < 2
        ):
            self._outcome.warn(
                f"{self._overflow.headline}, in {self._overflow.place}; the loss scaler skipped that step"
            )
            self._overflow = None
        found = self._found or self._overflow
        return [((found.step, math.inf), found)] if found else []
