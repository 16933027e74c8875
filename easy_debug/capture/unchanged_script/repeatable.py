"""`run --repeatable`: changes the job so that two runs of it can be compared. Nothing else of ours changes a job."""

from __future__ import annotations

import functools
import itertools
import os
import random
from collections.abc import Callable
from typing import Any

from easy_debug.capture.runtime.imports import when_imported
from easy_debug.ranks import identity

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
# Keeps the seeds of one rank's generators apart from another's.
_PER_RANK = 1 << 20


def _replace(owner: Any, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, replacement)


def _recurrent_without_dropout(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    module.dropout = 0.0


class _Seeds:
    """Each rank has its own, so that ranks still draw other data. Rank 0 draws as a single process does."""

    def __init__(self) -> None:
        self.first = identity.who().rank * _PER_RANK
        self._later = itertools.count(self.first + 1)

    def next(self) -> int:
        # A DataLoader's workers inherit the count, and it gives each another state of Python's generator.
        return hash((next(self._later), random.getstate()[1])) % 2**32

    def instead_of_none(self, owner: Any, name: str) -> None:
        def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            is_seeded = any(given is not None for given in (*args, *kwargs.values()))
            return original(*args, **kwargs) if is_seeded else original(self.next())

        _replace(owner, name, around)


def _change_numpy(seeds: _Seeds) -> None:
    import numpy.random

    numpy.random.seed(seeds.first % 2**32)
    for name in ("seed", "default_rng"):
        seeds.instead_of_none(numpy.random, name)


def _change_torch(seeds: _Seeds) -> None:
    import torch

    from easy_debug.capture.unchanged_script import without_dropout

    functional = torch.nn.functional
    for name in _DROPOUTS:
        setattr(functional, name, without_dropout.dropout)
    attention = without_dropout.attention if torch.__version__ >= "2.5" else without_dropout.attention_before_gqa
    functional.scaled_dot_product_attention = attention  # type: ignore[assignment]
    _replace(torch.nn.RNNBase, "__init__", _recurrent_without_dropout)
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.manual_seed(seeds.first)
    for owner in (torch, torch.random):
        _replace(owner, "seed", lambda _: torch.manual_seed(seeds.next()).initial_seed())


def make_repeatable() -> None:
    """A seed that the script sets still holds."""
    seeds = _Seeds()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    random.seed(seeds.first)
    seeds.instead_of_none(random, "seed")
    when_imported("numpy", functools.partial(_change_numpy, seeds))
    when_imported("torch", functools.partial(_change_torch, seeds))
