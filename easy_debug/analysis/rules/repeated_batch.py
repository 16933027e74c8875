from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from easy_debug.analysis.engine.check_rule import Check, Step
from easy_debug.analysis.engine.law_rule import Breach, LawRule
from easy_debug.analysis.findings.finding import Cause
from easy_debug.analysis.findings.training import SeenBefore
from easy_debug.analysis.laws.process_step import Batch, ProcessStep
from easy_debug.schema.leaf import Leaf, Signature
from easy_debug.schema.roles import Role
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.stored_record import StoredRecord

# Batches with fewer possible values than 2 to this power may be equal by chance.
_LEAST_BITS = 40
# So many batches are remembered over all ranks. Past that, nothing shows that a batch is new.
_MOST_BATCHES = 200_000
# A batch that never changes must have come in so many steps.
_LEAST_STEPS = 3


def _bits(leaf: Leaf) -> float:
    stats = leaf.stats
    if leaf.dtype == "bool" or leaf.is_constant:
        return 0.0
    is_whole = isinstance(stats.min, int) and isinstance(stats.max, int)
    return leaf.size * (math.log2(stats.max - stats.min + 1) if is_whole else 8)  # type: ignore[operator]


def _leaves(batch: Batch) -> list[Leaf]:
    return [*batch.inputs.leaves, *(batch.targets.leaves if batch.targets else ())]


def _signatures(process: ProcessStep, batch: Batch) -> Iterator[Signature | None]:
    """At level auto, the first batches are whole, and have another kind of digest than the later ones."""
    for record in filter(None, (batch.inputs, batch.targets)):
        stored, is_mixed = process.stored(record), process.index.facts.auto
        yield from ((is_mixed and stored.portable_signature(leaf)) or leaf.signature for leaf in record.leaves)


@dataclass
class _Stream:
    """The batches of one model on one rank."""

    # The step at which each was first seen.
    seen: dict[int, int] = field(default_factory=dict)
    # The first that came again, and when it had come before.
    repeat: tuple[StoredRecord, int] | None = None
    steps: int = 0


class RepeatedBatch(LawRule):
    code = "repeated-batch"
    roles = frozenset({Role.INPUT})
    cause = Cause.DATA
    noun = "input"
    summary = (
        "A rank trains on a batch again before its data has run out: new batches come later, or it has only one."
    )
    gives = "a suspicion"
    causes = (
        "DataLoader workers that share one seed, an iterable dataset that is not split among them, "
        "next(iter(loader)) in the loop, or a loader that starts again after a resume."
    )
    ignore_if = "The job uses a batch several times, as PPO does, or trains on one batch."
    advice = "check the seeds of the loader's workers, and that the loader is not started again"
    faulty = "class Crops(IterableDataset):\n    random = np.random.default_rng(rank)"
    correct = "def __iter__(self):\n    random = np.random.default_rng([rank, get_worker_info().id])"

    def __init__(self, check: Check):
        super().__init__(check)
        self._streams: dict[Index, dict[str, _Stream]] = {}
        self._most = _MOST_BATCHES // check.run.world_size
        self._seen_by_any: dict[int, int] = {}
        self._is_full = False
        self._breaches: list[Breach] = []

    def observe(self, process: ProcessStep) -> None:
        if not process.follows:
            self._streams.pop(process.index, None)
        streams, met = self._streams.setdefault(process.index, {}), set()
        for batch in process.batches():
            leaves = _leaves(batch)
            stream = streams.setdefault(batch.inputs.name, _Stream())
            self._is_full |= len(stream.seen) >= self._most or len(self._seen_by_any) >= _MOST_BATCHES
            if self._is_full or sum(map(_bits, leaves)) < _LEAST_BITS:
                continue
            self.has_judged = True
            stream.steps += id(stream) not in met
            met.add(id(stream))
            self._take(process, stream, batch, hash(tuple(_signatures(process, batch))))

    def _take(self, process: ProcessStep, stream: _Stream, batch: Batch, key: int) -> None:
        if key not in stream.seen:
            stream.seen[key] = process.number
            # In a new epoch, a rank gets what others had in the last.
            if self._seen_by_any.setdefault(key, process.number) == process.number and stream.repeat:
                self._breaches.append(Breach(stream.repeat[0], [SeenBefore(stream.repeat[1], process.number)]))
                stream.repeat = None
        # Two passes for one update may be meant to see one batch.
        elif stream.seen[key] != process.number and stream.repeat is None:
            stream.repeat = process.stored(batch.inputs), stream.seen[key]

    def why_skipped(self) -> str | None:
        return (
            f"only the first {_MOST_BATCHES:,} batches were looked at" if self._is_full else super().why_skipped()
        )

    def visit(self, step: Step) -> None:
        breaches, self._breaches = self._breaches, []
        self.tell(breaches)

    def _note_cycle(self, streams: list[_Stream]) -> None:
        """A small dataset may be meant, so this is no suspicion. Only its owner knows how many batches there should be."""
        if streams and not (self._is_full or self.options.ignores(self.code)):
            stream = streams[0]
            self.outcome.notes.append(
                f"no batch was new after step {max(stream.seen.values())}: a rank saw {len(stream.seen):,} different ones "
                f"in {stream.steps:,} steps; if there is more data, or it should be shuffled, is set_epoch called?"
            )

    def finish(self) -> None:
        streams = [stream for streams in self._streams.values() for stream in streams.values()]
        self._note_cycle([stream for stream in streams if stream.repeat and len(set(stream.seen.values())) > 1])
        self.tell(
            [
                Breach(stream.repeat[0], [SeenBefore(stream.repeat[1], None)])
                for stream in streams
                if stream.repeat and stream.steps >= _LEAST_STEPS and len(set(stream.seen.values())) == 1
            ]
        )
