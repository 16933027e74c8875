"""Random numbers: the reference follows the job's generator, or else the masks that its dropouts left."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from easy_debug.analysis.resharding import assembly
from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.device import accelerator
from easy_debug.replay import values
from easy_debug.replay.referee import Doubt, Judgement
from easy_debug.store.runs.stored_record import StoredRecord

UNFOLLOWED = Doubt("it draws random numbers, and neither the job's generator nor a mask could be followed")
# These multiply by a mask. So many leading dims have one draw for each element; None stands for all.
MASKING: dict[type, int | None] = {nn.Dropout: None, nn.Dropout1d: 2, nn.Dropout2d: 2, nn.Dropout3d: 2}
# The share of elements that a mask drops may be so many standard deviations off.
_DEVIATIONS = 6.0


def other_generators() -> object:
    """Return where Python's and NumPy's are. A run does not record those."""
    _, key, position, *_ = np.random.get_state()
    return random.getstate(), key[0], position


def is_masking(module: nn.Module) -> bool:
    return type(module) in MASKING and module.training and 0 < module.p < 1  # type: ignore[operator]


def _is_plausible(is_kept: Tensor, is_known: Tensor, module: nn.Module) -> bool:
    """Any output of zeros would fit some mask."""
    if (dims := MASKING[type(module)]) is not None and is_kept.dim() > dims:
        is_kept, is_known = (each.flatten(dims).any(-1) for each in (is_kept, is_known))
    draws, rate = int(is_known.sum()), float(module.p)  # type: ignore[arg-type]
    dropped = int((is_known & ~is_kept).sum())
    return abs(dropped - draws * rate) <= _DEVIATIONS * math.sqrt(draws * rate * (1 - rate)) + 1


def with_jobs_mask(module: nn.Module, given: Tensor, output: Tensor, wholes: Sequence[Assembly]) -> Tensor | None:
    """Return a dropout's output under the mask that the job's shows. None if it is the same, or is no such mask."""
    is_known, trials = given != 0, []
    for whole in wholes:
        theirs = values.loaded(whole, output.dtype, output.device)
        is_kept = (theirs != 0) | ~is_known
        if torch.equal(is_kept, (output != 0) | ~is_known):
            return None
        masked = given * is_kept / (1 - module.p)  # type: ignore[operator]
        if _is_plausible(is_kept, is_known, module):
            trials.append((float(torch.dist(masked.detach(), theirs)), masked))
    return min(trials, key=lambda trial: trial[0])[1] if trials else None


class Draws:
    """Whether the reference's generator is where the job's was."""

    def __init__(self, device: torch.device):
        self.device = device
        self._state, self._others = self._now(), other_generators()
        self.is_followed = False
        # What differed after a draw, since a mask last showed that the generators agree.
        self._suspects: list[Judgement] = []

    def _now(self) -> Tensor:
        return accelerator.generator_state(self.device)

    def follow(self, generators: StoredRecord | None, is_possible: bool) -> None:
        """Take the state with which the job began a pass, or a stage of it."""
        self._suspects = []
        leaves = [leaf for leaf in (generators.leaves if generators else ()) if leaf.path == self.device.type]
        self.is_followed = is_possible and bool(leaves)
        if generators and leaves:
            state = assembly.single(generators.stored(leaves[0]), generators.rank)
            accelerator.set_generator_state(self.device, values.loaded(state, torch.uint8, "cpu"))
        self._state = self._now()

    def has_drawn(self) -> bool:
        """Since it was last asked."""
        before, self._state = self._state, self._now()
        others, self._others = self._others, other_generators()
        self.is_followed &= others == self._others
        return others != self._others or not torch.equal(before, self._state)

    def suspect(self, judgement: Judgement) -> None:
        """Take a difference in code that drew random numbers."""
        self._suspects.append(judgement)
        if not self.is_followed:
            self.have_parted()

    def agree(self) -> None:
        self._suspects = []

    def have_parted(self) -> None:
        for judgement in self._suspects:
            judgement.excuse = judgement.excuse or UNFOLLOWED
        self._suspects, self.is_followed = [], False
