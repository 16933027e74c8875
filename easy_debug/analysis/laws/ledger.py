"""The gradient's ledger: what an optimizer is given must be one factor times the sum of what backward made."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from easy_debug.analysis.findings import training as facts
from easy_debug.analysis.laws import factors
from easy_debug.analysis.laws.account import Account, Entry, Given, Term
from easy_debug.analysis.laws.explanations import Balance, balance
from easy_debug.analysis.laws.process_step import ProcessStep, Turn, plain_leaf
from easy_debug.analysis.options import Options
from easy_debug.base.selection import unpack_numbers
from easy_debug.schema.events import OptimizerFacts
from easy_debug.schema.layouts import Axis, FlatShard, MeshShard, Replicated
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.run import Run
from easy_debug.tensors import samples

# Terms that no optimizer has taken after so many updates of others, or so many steps, are forgotten.
_LONGEST_WAIT, _MOST_STEPS = 16, 256


@dataclass
class _Book:
    """What one process has made and not yet spent."""

    round: int = 0
    terms: dict[str, list[Term]] = field(default_factory=dict)
    given: dict[str, Given] = field(default_factory=dict)
    forgotten: set[str] = field(default_factory=set)
    # At level auto, those that were not looked at in some step since their last gradient.
    unvisited: set[str] = field(default_factory=set)


@dataclass
class Update:
    """One step of one optimizer, on all ranks."""

    turns: list[tuple[ProcessStep, Turn]] = field(default_factory=list)
    entries: dict[str, list[Entry]] = field(default_factory=dict)
    balances: list[Balance] = field(default_factory=list)

    @property
    def loss_scale(self) -> float:
        return self.turns[0][0].loss_scale or 1.0

    @property
    def is_partial(self) -> bool:
        """Whether it has only some of the gradients, so that nothing follows from their total."""
        return any(process.is_partial for process, _ in self.turns)

    @functools.cached_property
    def clusters(self) -> list[list[Balance]]:
        """The gradients, grouped by what the sum of their terms was multiplied by."""
        return factors.clusters(factors.measured(self.balances))


@functools.lru_cache(maxsize=1024)
def _ranks(text: str) -> frozenset[int]:
    return frozenset(unpack_numbers(text))


def _merged(sets: Iterable[frozenset[int]]) -> list[frozenset[int]]:
    """Join those that overlap."""
    owners: dict[int, frozenset[int]] = {}
    for ranks in sorted(sets, key=len, reverse=True):
        touched = {owners[rank] for rank in ranks if rank in owners}
        if len(touched) != 1 or not ranks <= next(iter(touched)):
            joined = ranks.union(*touched)
            owners.update(dict.fromkeys(joined, joined))
    return list(dict.fromkeys(owners.values()))


class Ledger:
    def __init__(self, run: Run, options: Options):
        self._run, self._options = run, options
        self._books: dict[Index, _Book] = {}
        self._open: dict[int, Update] = {}
        self._factors: dict[str, float | None] = {}
        self._held: tuple[int, dict[int, dict[str, None]]] = (-1, {})
        # Those of the step that has ended.
        self.updates: list[Update] = []
        self.judged = self.judged_updates = 0
        # Whether any gradient was judged beside the one before it.
        self.has_seen_two = False
        self.factor = factors.Range()
        # Why a gradient could not be judged, the first time that this happened.
        self.obstacle: str | None = None

    def _names_held(self, optimizer: int) -> dict[str, None]:
        """Over all ranks, since one that holds no part of a gradient still makes a term of it."""
        if not self._open:
            told = [each for index in self._run.indexes for each in index.events(OptimizerFacts)]
            if len(told) != self._held[0]:
                self._held = len(told), {}
                for each in told:
                    names = (name for group in each.groups for name in group)
                    self._held[1].setdefault(each.number, {}).update(dict.fromkeys(names))
        return self._held[1].get(optimizer, {})

    def take(self, process: ProcessStep) -> None:
        if not process.index.events(OptimizerFacts):
            return
        if not process.follows:
            self._books.pop(process.index, None)
        book = self._books.setdefault(process.index, _Book())
        if process.is_partial:
            self._note_unvisited(book, process)
        for turn in process.turns.values():
            for record in turn.terms:
                book.terms.setdefault(record.name, []).append(Term(book.round, record))
            self._spend(book, process, turn)
            book.round += 1
        for record in process.late_terms:
            book.terms.setdefault(record.name, []).append(Term(book.round, record))
        book.round += bool(process.turns and process.late_terms)
        for name, terms in book.terms.items():
            while terms and (
                terms[0].round < book.round - _LONGEST_WAIT or terms[0].record.step < process.number - _MOST_STEPS
            ):
                del terms[0]
                book.forgotten.add(name)

    def _note_unvisited(self, book: _Book, process: ProcessStep) -> None:
        self._names_held(0)
        for names in self._held[1].values():
            book.unvisited |= names.keys() - process.visited

    def _spend(self, book: _Book, process: ProcessStep, turn: Turn) -> None:
        names = self._names_held(turn.optimizer)
        update = self._open.setdefault(turn.optimizer, Update())
        update.turns.append((process, turn))
        # Most of a large model's parameters have nothing to spend.
        for name in (
            filter((process.visited | book.given.keys()).__contains__, names) if process.is_partial else names
        ):
            record, terms = turn.gradients.get(name), book.terms.pop(name, [])
            leaf, previous = plain_leaf(record), book.given.pop(name, None)
            if leaf is not None:
                book.given[name] = Given(process.number, leaf)
            if (record or terms) and not turn.skipped and name not in book.unvisited:
                entry = Entry(process, record, leaf, terms, book.round, previous, name in book.forgotten)
                update.entries.setdefault(name, []).append(entry)
            book.forgotten.discard(name)
            if book.unvisited and name in process.visited:
                book.unvisited.discard(name)

    def end_step(self) -> None:
        self.updates, self._open = list(self._open.values()), {}
        for update in self.updates:
            present = frozenset(process.index.rank for process, _ in update.turns)
            world_size = self._run.attempt_at(update.turns[0][0].number).world_size
            for name, entries in update.entries.items():
                for ranks, is_declared in self._circles(name, entries):
                    circle = entries if len(ranks) == len(present) else [e for e in entries if e.rank in ranks]
                    is_whole = ranks <= present if is_declared else len(present) >= world_size
                    update.balances += self._judge(name, circle, update, is_whole)
            self.judged_updates += bool(update.balances)
            if len(update.clusters) == 1 and not any(each.is_reweighted for each in update.balances):
                self.factor.add(factors.parts_of(update.clusters[0], update.loss_scale))

    def _declared_group(self, name: str, entry: Entry) -> str | None:
        if entry.record is None or not entry.record.leaves:
            return None
        layout = self._options.layout(name, "") or entry.record.layout_of(entry.record.leaves[0])
        if isinstance(layout, MeshShard):
            return layout.ranks
        if isinstance(layout, FlatShard):
            return layout.group or entry.process.index.facts.groups.get(Axis.DATA)
        return layout.group if isinstance(layout, Replicated) else None

    def _circles(self, name: str, entries: list[Entry]) -> list[tuple[frozenset[int], bool]]:
        """Return the sets of ranks that share a gradient, each with whether a layout says so.

        Where none does, ranks that hold the same bits have reduced them.
        """
        groups = {self._declared_group(name, entry) for entry in entries}
        declared = [_ranks(group) for group in groups if group]
        if len(groups) == len(declared) == 1:
            return [(declared[0], True)]
        equal: dict[Hashable, set[int]] = {}
        for entry in entries:
            if entry.leaf is not None:
                equal.setdefault(entry.leaf.signature if entry.leaf.stats.norm else entry.rank, set()).add(
                    entry.rank
                )
        return [(ranks, bool(declared)) for ranks in _merged([*declared, *map(frozenset, equal.values())])]

    def _judge(self, name: str, circle: Sequence[Entry], update: Update, is_whole: bool) -> list[Balance]:
        found = self._balance(name, circle)
        if found is not None and isinstance(found.evidence, facts.Unexplained):
            wider = (self._balance(name, entries) for entries in _wider_circles(name, circle, update))
            found = next((each for each in wider if each and each.factor), found)
        if found is None:
            return []
        # A weight that is tied across stages may have another name there, and so another turn.
        if (
            update.is_partial
            and isinstance(found.evidence, facts.Unexplained)
            and circle[0].process.index.facts.stage is not None
        ):
            return []
        if found.evidence is not None and (not is_whole or any(entry.has_gap for entry in circle)):
            self.obstacle = self.obstacle or "some ranks' or steps' terms of the gradients are not there"
            return []
        self._factors[name] = found.factor
        self.judged += 1
        self.has_seen_two |= found.account.pieces[0].entry.previous is not None
        return [found]

    def _balance(self, name: str, entries: Sequence[Entry]) -> Balance | None:
        leaves = [entry.leaf for entry in entries if entry.leaf]
        terms = [plain_leaf(term.record) for entry in entries for term in entry.terms]
        if not leaves or not terms or len({leaf and samples.whole_shape(leaf) for leaf in (*leaves, *terms)}) > 1:
            return None
        return balance(Account(name, entries), self._factors.get(name))


def _wider_circles(name: str, circle: Sequence[Entry], update: Update) -> Iterator[Sequence[Entry]]:
    """A weight that is tied across stages is summed over more ranks than its layout tells, and under any name."""
    ranks = {entry.rank for entry in circle}
    signatures = {entry.leaf.signature for entry in circle if entry.leaf}
    others = [entry for entries in update.entries.values() for entry in entries if entry.rank not in ranks]
    if twins := [entry for entry in others if entry.leaf and entry.leaf.signature in signatures]:
        yield [*circle, *twins]
    if len(update.entries[name]) > len(circle):
        yield update.entries[name]
