"""Records the weights after a model's last update. Only the end of the job, or of the model, shows which that was."""

from __future__ import annotations

import copy
import sys
import weakref
from collections.abc import Callable

import torch

from easy_debug.adapters.interface import Held
from easy_debug.adapters.model import ModelTree
from easy_debug.adapters.registry import local_part
from easy_debug.capture.probes.model_state import ModelState
from easy_debug.capture.probes.step_records import StepRecords
from easy_debug.capture.recording import lifetime
from easy_debug.capture.recording.recorder import Value
from easy_debug.capture.runtime.guard import guarded
from easy_debug.device.isolation import unobserved
from easy_debug.schema.layouts import Local
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.tensors.torch_tensors import is_ordinary

WHAT = "the weights after the last update"


def trainable(tree: ModelTree) -> list[Held]:
    return [held for held in tree.parameters() if held.parameter is None or held.parameter.requires_grad]


@unobserved
def _first_elements(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    by_kind: dict[object, list[torch.Tensor]] = {}
    for tensor in tensors:
        if is_ordinary(tensor) and tensor.numel() and tensor.untyped_storage().nbytes():
            by_kind.setdefault((tensor.dtype, tensor.device), []).append(tensor.detach().as_strided((1,), (1,)))
    return [torch.cat(firsts) for firsts in by_kind.values()]


def _witnesses(weights: list[Held]) -> list[torch.Tensor]:
    return _first_elements([local_part(held.tensor)[0] for held in weights])


@unobserved
def _are_equal(before: list[torch.Tensor], after: list[torch.Tensor]) -> bool:
    def bits(witnesses: list[torch.Tensor]) -> list[object]:
        return [(tensor.dtype, tensor.view(torch.uint8).tolist()) for tensor in witnesses]

    return bits(before) == bits(after)


class _Heirs:
    """The model's own parameters, for the moment when it ends. The model owns this, so we keep nothing alive."""

    def __init__(self, weights: list[Held], take: Callable[[_Heirs], None]):
        self.weights, self._take = weights, take

    def __del__(self) -> None:
        self._take(self)


class FinalWeights:
    def __init__(self, records: StepRecords, state: ModelState, model: weakref.ref[torch.nn.Module]):
        self._records, self._state, self._model = records, state, model
        self._heirs: weakref.ref[_Heirs] | None = None
        # Of the last update, if its step was recorded.
        self._last: tuple[StepRecords, Record] | None = None
        self._witnesses: list[torch.Tensor] | None = None

    @property
    def is_due(self) -> bool:
        return self._last is not None and self._last[0].session is lifetime.existing()

    def forget(self) -> None:
        self._last = None

    def note_update(self, weights: list[Held], has_masters: bool) -> object | None:
        """Return what the model is to own."""
        self._last = copy.copy(self._records), self._records.new(Role.RESULT)
        # Masters are copied into the weights only later.
        self._witnesses = None if has_masters else _witnesses(weights)
        # A stand-in is a view, which would keep memory that the job may free.
        heirs = _Heirs(weights, self._inherit) if all(held.tensor is held.parameter for held in weights) else None
        self._heirs = None if heirs is None else weakref.ref(heirs)
        return heirs

    def record(self, weights: list[Held]) -> None:
        if self._last is None:
            return
        (records, template), self._last = self._last, None
        # After training, one rank may load the best weights or an average. The ranks then need not agree.
        is_changed = self._witnesses is not None and not _are_equal(self._witnesses, _witnesses(weights))
        for held in weights:
            named = self._state.named(held.name, [Value("", held.tensor)], self._state.layout_of(held))
            records.put(template, named._replace(layout=Local()) if is_changed else named)
        lifetime.flush_recorder()

    def model_ended(self) -> None:
        """If it was only a wrapper, what it wrapped still owns the heirs."""
        if heirs := self._heirs and self._heirs():
            self._inherit(heirs)

    def _inherit(self, heirs: _Heirs) -> None:
        """The garbage collector may call this at any point. Torch aborts if it is used once Python is shutting down."""
        session, weights = lifetime.existing(), heirs.weights
        if self._model() is None and session is not None and self.is_due and not sys.is_finalizing():
            session.recorder.when_idle(lambda: guarded(WHAT, self.record, weights))
