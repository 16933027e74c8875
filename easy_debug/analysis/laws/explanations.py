"""Finds what a gradient is made of, where it is no multiple of the sum of its terms."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from easy_debug.analysis.findings import training as facts
from easy_debug.analysis.findings.evidence import Evidence
from easy_debug.analysis.laws.account import Account, Entry, Fit
from easy_debug.analysis.laws.sampled import norm
from easy_debug.schema.record import Record
from easy_debug.tensors import samples

# Weights that are so near to each other, or to zero, as a share of the largest, are taken to be so.
_NEAR = 0.05


class Balance(NamedTuple):
    account: Account
    # What the sum of the terms was multiplied by, and its relative uncertainty. None if that does not describe it.
    factor: float | None = None
    uncertainty: float = 0.0
    # What else was done to it, if that may be a fault.
    evidence: Evidence | None = None
    # The size to which its elements were clipped.
    bound: float | None = None
    # Whether its ranks or its passes count unlike each other, in a way that correct jobs use.
    is_reweighted: bool = False


def _of_fit(account: Account, fit: Fit, allowed: float) -> Balance:
    return Balance(account, float(fit.weights[0]), allowed / account.norm) if account.norm else Balance(account)


def _batch_of(entry: Entry, term: Record) -> set[object]:
    before = [batch for batch in entry.process.batches() if batch.seq < term.seq]
    records = (before[-1].inputs, before[-1].targets) if before and term.step == entry.process.number else ()
    return {tuple(leaf.signature for leaf in record.leaves) for record in records if record}


class _Search:
    """Each method tries one explanation, and returns None if that does not fit."""

    def __init__(self, account: Account, is_used: np.ndarray, plain: Fit, last_factor: float | None):
        self._account, self._plain, self._last_factor = account, plain, last_factor
        self._numbers, self._rows = np.flatnonzero(is_used), account.terms[is_used]
        self._ranks, self._passes = account.term_ranks[is_used], account.term_passes[is_used]
        self._sum = self._rows.sum(0)

    def _holds(self, fit: Fit | None) -> bool:
        """More columns always fit somewhat better."""
        if fit is None or fit.residual > fit.loose:
            return False
        return fit.residual * (3 if fit.residual <= fit.allowed else 8) < self._plain.residual

    def _weights(self, columns: dict[int, np.ndarray], where: slice = slice(None)) -> dict[int, float] | None:
        """Return each column's weight as a share of the largest. Those too small to tell are left out."""
        fit = self._account.fit(columns.values(), self._rows, where)
        if fit is None or not self._holds(fit):
            return None
        parts = [abs(weight) * norm(column[where]) for weight, column in zip(fit.weights, columns.values())]
        largest = max((weight for weight, part in zip(fit.weights, parts) if part >= _NEAR * max(parts)), key=abs)
        return {
            key: float(weight / largest)
            for (key, column), weight in zip(columns.items(), fit.weights)
            if abs(largest) * norm(column[where]) > max(fit.allowed, fit.residual)
        }

    def _by(self, labels: np.ndarray) -> dict[int, np.ndarray]:
        return {int(label): self._rows[labels == label].sum(0) for label in np.unique(labels)}

    def earlier_gradient(self) -> Balance | None:
        account = self._account
        given = [piece.entry.previous for piece in account.pieces]
        leaves = [each.leaf for each in given if each]
        if not account.is_pieced or [(leaf.shape, leaf.layout) for leaf in leaves] != [
            (piece.leaf.shape, piece.leaf.layout) for piece in account.pieces
        ]:
            return None
        earlier = samples.values(leaves)
        fit = account.fit([self._sum, earlier], self._rows)
        if fit is None or not self._holds(fit) or min(fit.weights) <= 0:
            return None
        # What was left in place is not averaged as the terms are. If it was only copied, nor was it clipped.
        ratio, ranks = fit.weights[1] / fit.weights[0], len(account.entries)
        whole = [float(each) for each in range(1, ranks + 1) if not ranks % each]
        whole += [1 / self._last_factor] if self._last_factor else []
        is_whole = any(math.isclose(ratio, each, rel_tol=_NEAR) for each in whole)
        share = fit.weights[1] * norm(earlier) / account.norm
        assert given[0] is not None
        return Balance(account, evidence=facts.HoldsEarlier(given[0].step, float(share), is_whole))

    def shards(self) -> Balance | None:
        account = self._account
        if len(account.pieces) < 2:
            return None
        fitted, factors = np.zeros_like(self._sum), {}
        for entry, _, span in account.pieces:
            if squares := self._sum[span].dot(self._sum[span]):
                factors[entry.rank] = float(self._sum[span].dot(account.gradient[span]) / squares)
                fitted[span] = factors[entry.rank] * self._sum[span]
        if len(factors) < 2 or not account.can_tell(len(factors)):
            return None
        fit = account.judged(np.empty(0), max(map(abs, factors.values())), account.gradient - fitted, self._rows)
        # A shard of zeros is what a mask on some rows makes.
        if not self._holds(fit) or min(factors.values()) <= 0:
            return None
        # Replicas that differ are a finding of their own.
        return Balance(account, evidence=None if account.has_replicas_apart else facts.UnevenShards(factors))

    def passes(self) -> Balance | None:
        columns = self._by(self._passes)
        weights = self._weights(columns) if len(columns) > 1 else None
        if weights is None:
            return None
        places = {label: place for place, label in enumerate(columns)}
        lost = [label for label, weight in weights.items() if abs(weight) < _NEAR / len(columns)]
        if any(abs(weight - 1) > _NEAR for label, weight in weights.items() if label not in lost) or not lost:
            uneven = facts.UnevenPasses({places[label]: weight for label, weight in weights.items()})
            return Balance(self._account, evidence=uneven)
        # A pass that only probes a batch, as sharpness-aware and adversarial training make, loses no data.
        kept = set().union(*(self._batch(label) for label in weights if label not in lost))
        wasted = [places[label] for label in lost if kept.isdisjoint(self._batch(label))]
        evidence = facts.LostPasses(wasted, len(columns)) if wasted else None
        return Balance(self._account, evidence=evidence, is_reweighted=not wasted)

    def _batch(self, label: int) -> set[object]:
        return _batch_of(*self._account.term_at(int(self._numbers[self._passes == label][0])))

    def own_rank(self) -> Balance | None:
        account, columns = self._account, {}
        if len(account.entries) < 2 or not account.is_pieced:
            return None
        for label, total in self._by(self._passes).items():
            own = np.zeros_like(total)
            for entry, _, span in account.pieces:
                own[span] = self._rows[(self._passes == label) & (self._ranks == entry.rank)].sum(0)[span]
            columns[2 * label], columns[2 * label + 1] = own, total - own
        weights = self._weights(columns) or {}
        places = {label: place for place, label in enumerate(np.unique(self._passes).tolist())}
        alone = [
            place
            for label, place in places.items()
            if weights.get(2 * label, 0) > _NEAR > abs(weights.get(2 * label + 1, 1))
        ]
        if not alone:
            return None
        holder = account.pieces[0].entry.rank
        return Balance(account, evidence=facts.SomeRanks(holder, [holder], self._group, alone, len(places)))

    @property
    def _group(self) -> list[int]:
        return np.unique(self._ranks).tolist()

    def ranks(self) -> Balance | None:
        account, columns = self._account, self._by(self._ranks)
        where = account.pieces[0].span if account.has_replicas_apart else slice(None)
        weights = self._weights(columns, where) if len(columns) > 1 else None
        if weights is None:
            return None
        lacking = [rank for rank, weight in weights.items() if abs(weight) < _NEAR / len(columns)]
        if not lacking or any(abs(weight - 1) > _NEAR for rank, weight in weights.items() if rank not in lacking):
            # A mean that weighs the ranks, as by their numbers of tokens.
            return Balance(account, is_reweighted=True)
        kept = [rank for rank in columns if rank not in lacking]
        return Balance(account, evidence=facts.SomeRanks(account.pieces[0].entry.rank, kept, self._group, [0], 1))

    def _fits_where(self, is_free: np.ndarray, change: Callable[[np.ndarray], np.ndarray]) -> bool:
        gradient, total = self._account.gradient, self._sum
        squares = total[is_free].dot(total[is_free])
        if not squares:
            return bool(np.all(gradient * total >= 0))
        factor = total[is_free].dot(gradient[is_free]) / squares
        fit = self._account.judged(np.empty(0), abs(factor), gradient - change(factor * total), self._rows)
        return fit.residual <= fit.allowed or self._holds(fit)

    def clipped_by_value(self) -> Balance | None:
        sizes = np.abs(self._account.gradient)
        bound = float(sizes.max())
        fits = self._fits_where(sizes < bound, lambda values: values.clip(-bound, bound))
        return Balance(self._account, bound=bound) if fits else None

    def masked(self) -> Balance | None:
        is_kept = self._account.gradient != 0
        return Balance(self._account) if self._fits_where(is_kept, lambda values: values * is_kept) else None

    def explanations(self) -> Iterator[Balance | None]:
        """Those with the fewest unknowns go first."""
        yield self.clipped_by_value()
        yield self.earlier_gradient()
        yield self.shards()
        yield self.passes()
        yield self.own_rank()
        yield self.ranks()
        yield self.masked()


def balance(account: Account, last_factor: float | None) -> Balance:
    """`last_factor` is that of the parameter's gradient before this one."""
    ages, fits = account.ages(), []
    oldest = max(ages)
    # What was made before another optimizer's step may be kept or thrown away: both are usual.
    for age in range(oldest + 1):
        fit = account.fit_sum(account.terms if age == oldest else account.terms[np.array(ages) <= age])
        if fit.residual <= fit.allowed:
            return _of_fit(account, fit, fit.allowed)
        fits.append(fit)
    search = _Search(account, np.array(ages) == 0, fits[0], last_factor)
    if found := next(filter(None, search.explanations()), None):
        return found
    if near := next((fit for fit in fits if fit.residual <= fit.loose), None):
        return _of_fit(account, near, near.loose)
    entry = account.pieces[0].entry
    lacks_earlier = entry.process.number > 0 and not entry.process.follows
    return Balance(account, evidence=facts.Unexplained(lacks_earlier, fits[0].residual / account.norm))
