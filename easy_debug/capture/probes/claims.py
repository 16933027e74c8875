"""Which watched model each of an optimizer's tensors belongs to."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

from easy_debug.adapters import masters
from easy_debug.adapters.holdings import held_parameters
from easy_debug.adapters.interface import Stretch
from easy_debug.adapters.model import ModelTree
from easy_debug.capture.probes.watched_models import WatchedModel, open_watchers


class Claims(NamedTuple):
    # For each model, where the optimizer has its parameters, by their names.
    stretches: dict[WatchedModel, dict[str, Stretch]]
    unclaimed: list[Tensor]


class _Paired(NamedTuple):
    # The ids of what was paired. Values drift and meet, so a pairing is made once and kept while these stay.
    of: Hashable
    pairings: list[masters.Pairing]
    parameters: frozenset[int]


_paired: weakref.WeakKeyDictionary[Any, _Paired] = weakref.WeakKeyDictionary()


def _all_stretches(tree: ModelTree) -> dict[str, Stretch]:
    own = {held.name: held.parameter for held in tree.parameters()}
    plain = {name: Stretch(each, each, is_master=False) for name, each in own.items() if each is not None}
    return plain | dict(tree.stretches)


def _add_masters(optimizer: Any, claims: Claims, candidates: dict[WatchedModel, dict[str, Stretch]]) -> Claims:
    others = {other for watcher in candidates for other in watcher.clock.optimizers}
    taken = {id(held) for other in (optimizer, *others) for held in held_parameters(other)}
    taken.update(
        number for other, paired in _paired.items() if other is not optimizer for number in paired.parameters
    )
    free = [
        (watcher, name, stretch.holder)
        for watcher, stretches in candidates.items()
        for name, stretch in stretches.items()
        if stretch.holder.requires_grad and stretch.holder is stretch.parameter and id(stretch.holder) not in taken
    ]
    parameters = [parameter for _, _, parameter in free]
    key = tuple(map(id, claims.unclaimed)), tuple(map(id, parameters))
    if optimizer not in _paired or _paired[optimizer].of != key:
        pairings = masters.pair(claims.unclaimed, parameters)
        _paired[optimizer] = _Paired(key, pairings, frozenset(id(parameters[each.parameter]) for each in pairings))
    pairings = sorted(_paired[optimizer].pairings, key=lambda pairing: pairing.parameter)
    for master, number, cut in pairings:
        watcher, name, parameter = free[number]
        claims.stretches[watcher][name] = Stretch(parameter, claims.unclaimed[master], cut)
    paired = {pairing.master for pairing in pairings}
    return claims._replace(
        unclaimed=[held for number, held in enumerate(claims.unclaimed) if number not in paired]
    )


def claims_on(optimizer: Any, trees: dict[WatchedModel, ModelTree] | None = None) -> Claims:
    """`trees` are those that the caller has at hand."""
    held = {id(tensor): tensor for tensor in held_parameters(optimizer)}
    trees = {watcher: (trees or {}).get(watcher) or ModelTree(model) for watcher, model in open_watchers()}
    candidates = {watcher: _all_stretches(tree) for watcher, tree in trees.items()}
    known = {number for tree in trees.values() for number in tree.parameter_ids()}
    claims = Claims(
        {
            watcher: {name: stretch for name, stretch in stretches.items() if id(stretch.holder) in held}
            for watcher, stretches in candidates.items()
        },
        [tensor for number, tensor in held.items() if number not in known],
    )
    return _add_masters(optimizer, claims, candidates) if claims.unclaimed else claims
