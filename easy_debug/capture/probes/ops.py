"""Watches every operator, forward and backward."""

from __future__ import annotations

import collections
import itertools
import sys
import threading
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from easy_debug.adapters import registry
from easy_debug.adapters.model import ModelTree
from easy_debug.base.text import tensor_type
from easy_debug.capture.probes.filters import Filters, tensors_in
from easy_debug.capture.probes.op_lineage import Lineage, Operator, about, mark_nonfinite
from easy_debug.capture.probes.watcher import Watcher, raise_if_harmful
from easy_debug.capture.recording import environment, lifetime
from easy_debug.capture.recording.drafts import Draft, Value
from easy_debug.capture.recording.session import Session
from easy_debug.capture.runtime import autograd, hooks
from easy_debug.capture.runtime.attachments import Attachments
from easy_debug.capture.runtime.clock import Clock
from easy_debug.capture.runtime.guard import absorb
from easy_debug.capture.runtime.updates import updates
from easy_debug.device.graph_capture import captures
from easy_debug.schema.levels import Level
from easy_debug.schema.record import Record, SourceLine
from easy_debug.schema.roles import Role
from easy_debug.tensors.torch_tensors import dtype_name, has_no_values

_MOST_REMEMBERED = 100_000


class _Mode(TorchDispatchMode):
    def __init__(self, watcher: OpWatcher):
        super().__init__()
        self.watcher = watcher

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise compiled functions would run eagerly, and stay so.
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Such a subclass first turns the op into those on its plain tensors, which come here in turn.
        if any(map(registry.is_dispatching_class, types)):
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        if not types or types == (torch.Tensor,):
            try:
                self.watcher.saw(op, args, kwargs, result)
            except Exception as error:
                absorb(f"the op {op}", error)
        return result


class OpWatcher(Watcher):
    def __init__(self, filters: Filters, keep_last: int | None):
        super().__init__()
        self._filters, self._clock = filters, Clock()
        self._ring: collections.deque[Draft] | None = collections.deque(maxlen=keep_last) if keep_last else None
        self._step: int | None = None
        self._session: Session | None = None
        self._is_closed = self._has_spilled = False
        self._numbers = itertools.count()
        self._lineage = Lineage()
        # By autograd node: the line and the module of its forward op.
        self._forward_places: dict[int, tuple[SourceLine, str | None]] = {}
        self._module_names: dict[int, str] = {}
        self._thread = threading.local()
        self._attachments = Attachments()
        self._attachments.keep(hooks.before_any_module("the module of an op", self._enter))
        self._attachments.keep(hooks.after_any_module("the module of an op", self._leave))
        self._attachments.listen(lifetime.flushing, "the last ops", self._spill)
        self._attachments.enter(_Mode(self))

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None:
            self._spill()
        self.close()

    def close(self) -> None:
        self._is_closed = True
        self._attachments.close()
        self._clock.close()
        self._lineage, self._forward_places = Lineage(), {}
        super().close()

    def _modules(self) -> list[str]:
        """Return the names of the modules that this thread is inside, the innermost last."""
        return vars(self._thread).setdefault("modules", [])

    def _enter(self, module: torch.nn.Module, args: Any) -> None:
        is_outermost = not self._modules() and not autograd.is_recomputing()
        if is_outermost and (module._modules or id(module) not in self._module_names):
            self._module_names |= {id(part): name for name, chain in ModelTree(module).nodes for part in chain}
        self._modules().append(self._module_names.get(id(module), type(module).__name__))

    def _leave(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        if self._modules():
            self._modules().pop()

    def _spill(self) -> None:
        while self._ring and self._session:
            self._session.recorder.put(self._ring.popleft())

    def saw(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if self._is_closed or captures.is_under_way:
            return
        step = self._clock.now()
        if step != self._step or (self._session is not None and self._session is not lifetime.existing()):
            self._step, self._session, self._has_spilled = step, self._filters.open(step), False
        if self._session is None or self._paused:
            return
        operator = about(op)
        # An in-place op on a list of tensors returns nothing.
        outputs = list(tensors_in(args[0] if result is None and args and operator.is_foreach else result))
        if not any(has_no_values(output.content) for output in outputs):
            inputs = [value.content for value in tensors_in((args, kwargs))]
            self._record(self._session, step, operator, inputs, outputs)

    def _locate(self, record: Record, session: Session) -> None:
        """Add the line and the module. Those of a backward op are its forward op's."""
        modules, node = self._modules(), autograd.current_node()
        if node is not None and not modules and not torch.is_grad_enabled():
            record.backward = node.name()
            source, record.module = self._forward_places.get(autograd.node_number(node), (SourceLine(), None))
        else:
            source = session.source(environment.user_frame(sys._getframe(4)))
            record.module = modules[-1] if modules else None
            if len(self._forward_places) > _MOST_REMEMBERED:
                self._forward_places = dict(list(self._forward_places.items())[_MOST_REMEMBERED // 2 :])
            self._forward_places.setdefault(autograd.next_node_number() - 1, (source, record.module))
        record.source, record.source_variant = source

    def _wanted(self, record: Record, outputs: list[Value]) -> list[Value] | None:
        """Return the outputs to record, or None if the op is not wanted."""
        names = (record.name, record.module) if record.module else (record.name,)
        if not outputs:
            return [] if self._filters.wants(names, "", record.name) else None
        return [
            output for output in outputs if self._filters.wants(names, "", record.name, output.content.dtype)
        ] or None

    def _record(
        self, session: Session, step: int, op: Operator, inputs: list[torch.Tensor], outputs: list[Value]
    ) -> None:
        number, level = next(self._numbers), self._filters.level or session.settings.level
        level = Level.STATS if level is Level.AUTO else level
        record = Record(step=step, role=Role.OP, name=op.name, number=number, level=level, leaves=[])
        tensors = [output.content for output in outputs]
        record.inputs = described = self._lineage.describe(op, inputs)
        has_values = self._lineage.note(op, number, inputs, tensors)
        self._locate(record, session)
        wanted = self._wanted(record, outputs)
        if wanted is None:
            return
        shown = [output.content for output in wanted]
        record.device = next((str(tensor.device) for tensor in (*shown, *inputs)), "cpu")
        if not has_values:
            record.view = [
                tensor_type(dtype_name(tensor.dtype), tensor.shape) for tensor in shown if not tensor.is_nested
            ]
        draft = session.recorder.capture(record, wanted if has_values else [], exact=False)
        if self._ring is not None or not draft.is_complete:
            session.recorder.detach(draft)
        if any(leaf.stats.nonfinite for leaf in record.leaves):
            mark_nonfinite(described, inputs, tensors)
        self._put(session, draft)

    def _put(self, session: Session, draft: Draft) -> None:
        if self._ring is None:
            session.recorder.put(draft)
        else:
            self._ring.append(draft)
        if not any(leaf.is_harmful for leaf in draft.record.leaves):
            return
        raises = self._filters.raises and not (draft.record.backward and updates.loss_is_scaled)
        # Once a step: after the first, nearly every op has one.
        if raises or not self._has_spilled:
            self._has_spilled = True
            self._spill()
        if raises:
            raise_if_harmful(draft.record, session.me.rank)
