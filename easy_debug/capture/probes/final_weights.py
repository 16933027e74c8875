"""Records the weights after a model's last update. Only the end of the job, or of the model, shows which that was."""

from __future__ import annotations

import copy
import functools
import sys
import weakref
from collections.abc import Callable

import torch

from easy_debug.adapters.interface import Held
from easy_debug.adapters.model import ModelTree
from easy_debug.adapters.registry import local_part
from easy_debug.capture.probes.model_state import ModelState
from easy_debug.capture.probes.module_sites import ModuleSites
from easy_debug.capture.probes.step_records import StepRecords
from easy_debug.capture.recording import lifetime
from easy_debug.capture.recording.drafts import Value
from easy_debug.capture.runtime.guard import guarded
from easy_debug.device.isolation import unobserved
from easy_debug.ranks.job import job
from easy_debug.schema.layouts import Local
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.tensors.torch_tensors import is_ordinary

WHAT = "the weights after the last update"


@unobserved
def _first_elements(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    by_kind: dict[object, list[torch.Tensor]] = {}
    for tensor in tensors:
        if is_ordinary(tensor) and tensor.numel() and tensor.untyped_storage().nbytes():
            by_kind.setdefault((tensor.dtype, tensor.device), []).append(tensor.detach().as_strided((1,), (1,)))
    return [torch.cat(firsts) for firsts in by_kind.values()]


def _may_export() -> bool:
    """After training, the first rank alone may load the best weights or an average, in order to save them."""
    me = job.who()
    return me.rank == 0 and me.world_size != 1


def _witnesses(weights: list[Held]) -> list[torch.Tensor]:
    return _first_elements([local_part(held.tensor)[0] for held in weights])


@unobserved
def _are_equal(before: list[torch.Tensor], after: list[torch.Tensor]) -> bool:
    def bits(witnesses: list[torch.Tensor]) -> list[object]:
        return [(tensor.dtype, tensor.view(torch.uint8).tolist()) for tensor in witnesses]

    return bits(before) == bits(after)


class _Heirs:
    """The model's own tables of children and parameters, for the moment when it ends.

    The model owns this, and the tables are the ones that it changes, so nothing stays alive through us.
    """

    def __init__(self, model: torch.nn.Module, take: Callable[[_Heirs], None]):
        self._tables, self._take = {"_modules": model._modules, "_parameters": model._parameters}, take

    def as_model(self) -> torch.nn.Module:
        model = torch.nn.Module()
        vars(model).update(self._tables)
        return model

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # By then this module's names may have been cleared.
        if not is_finalizing():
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

    def note_update(self, weights: list[Held], has_masters: bool, sites: ModuleSites) -> None:
        self._last = copy.copy(self._records), self._records.new(Role.RESULT)
        # Masters are copied into the weights only later.
        self._witnesses = None if has_masters or not _may_export() else _witnesses(weights)
        root = sites.root and sites.root.module()
        # Where a wrapper holds the weights, the model's own tables would mislead.
        is_needed = root is not None and all(held.tensor is held.parameter for held in weights)
        if is_needed and sites.root and not (self._heirs and self._heirs()):
            heirs = _Heirs(root, self._inherit)
            self._heirs = weakref.ref(heirs)
            sites.root.hooks[0].carry(heirs)

    def record(self, model: torch.nn.Module) -> None:
        if self._last is None:
            return
        (records, template), self._last = self._last, None
        weights = ModelTree(model).parameters()
        is_changed = self._witnesses is not None and not _are_equal(self._witnesses, _witnesses(weights))
        for held in (held for held in weights if held.parameter is None or held.parameter.requires_grad):
            named = self._state.named(held.name, [Value("", held.tensor)], self._state.layout_of(held))
            records.put(template, named._replace(layout=Local()) if is_changed else named)
        lifetime.flush_recorder()

    def model_ended(self) -> None:
        """If it was only a wrapper, what it wrapped still owns the heirs."""
        if heirs := self._heirs and self._heirs():
            self._inherit(heirs)

    def _inherit(self, heirs: _Heirs) -> None:
        """The garbage collector may call this at any point. Torch aborts if it is used once Python is shutting down."""
        session = lifetime.existing()
        if self._model() is None and session is not None and self.is_due and not sys.is_finalizing():
            session.recorder.when_idle(functools.partial(guarded, WHAT, self.record, heirs.as_model()))
