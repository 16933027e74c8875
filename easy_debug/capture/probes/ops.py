"""`watch_ops`: every operator, forward and backward."""

from __future__ import annotations

import collections
import functools
import sys
import threading
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from easy_debug import config
from easy_debug.adapters import model as parallel
from easy_debug.base.errors import EasyDebugError
from easy_debug.capture.probes.filters import Filters, tensors_in
from easy_debug.capture.probes.watcher import NonfiniteError, Watcher, raise_if_harmful
from easy_debug.capture.recording import environment, session
from easy_debug.capture.recording.recorder import Item, Recorder
from easy_debug.capture.runtime.clock import Clock, uses_loss_scaler
from easy_debug.tensors import torch_tensors as bridge
from easy_debug.tensors.leaves import is_harmful
from easy_debug.tensors.statistics import nonfinite

_MOST_REMEMBERED = 100_000
_UNWRITTEN, _RECEIVED = -1, -2


class _Op(NamedTuple):
    name: str
    is_view: bool
    # Whether its output is memory that nothing has written yet, or that a collective is still writing.
    is_empty: bool
    is_collective: bool
    # Whether it uses only the shape of its inputs, and whether it writes a part of its first.
    by_shape: bool
    scatters: bool


@functools.cache
def _about(op: Any) -> _Op:
    name, short = str(op), op.__name__.partition(".")[0]
    collective = name.startswith(("c10d.", "_c10d_functional"))
    scatters = short.endswith("_") and any(word in short for word in ("index", "scatter", "masked", "put"))
    empty = "empty" in short or short.startswith("resize")
    return _Op(
        name,
        op.is_view or short == "_unsafe_view",
        empty,
        collective,
        short.endswith("_like") or short.startswith("new_"),
        scatters,
    )


def _storage(tensor: torch.Tensor) -> int | None:
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided and not tensor.is_nested else None


class _Mode(TorchDispatchMode):
    def __init__(self, watcher: OpWatcher):
        super().__init__()
        self.watcher = watcher

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise compiled functions would run eagerly, and stay so.
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A DTensor first turns the op into those on its shard, which come here in turn.
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        if not types or types == (torch.Tensor,):
            self.watcher.saw(op, args, kwargs, result)
        return result


class OpWatcher(Watcher):
    def __init__(self, filters: Filters, keep_last: int | None):
        super().__init__()
        self._filters, self._clock = filters, Clock()
        self._ring: collections.deque[Item] | None = collections.deque(maxlen=keep_last) if keep_last else None
        self._step: int | None = None
        self._session: session.Session | None = None
        self._number = 0
        self._calls: dict[str, int] = {}
        # By storage: a reference that keeps its address from being used again, and the op that last wrote it.
        self._makers: dict[int, tuple[StorageWeakRef, int]] = {}
        self._prune_at = 1000
        # By autograd node: where its forward op ran.
        self._origins: dict[int, tuple[str | None, str | None]] = {}
        self._names: dict[int, str] = {}
        self._inside = threading.local()
        self._spilled = False
        hooks = torch.nn.modules.module
        self._handles = [
            hooks.register_module_forward_pre_hook(self._enter),
            hooks.register_module_forward_hook(self._leave, always_call=True),
        ]
        session.flush_hooks.append(self._spill)
        self._mode: _Mode | None = _Mode(self)
        self._mode.__enter__()

    def _stack(self) -> list[str]:
        return vars(self._inside).setdefault("stack", [])

    def _enter(self, module: torch.nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling():
            if (
                not self._stack()
                and not parallel.is_recomputing()
                and (module._modules or id(module) not in self._names)
            ):
                self._names |= {id(part): name for name, chain in parallel.named_chains(module) for part in chain}
            self._stack().append(self._names.get(id(module), type(module).__name__))

    def _leave(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and self._stack():
            self._stack().pop()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None:
            self._spill(error)
        self.close()

    def close(self) -> None:
        if self._mode is not None:
            self._mode.__exit__(None, None, None)
            for handle in self._handles:
                handle.remove()
            if self._spill in session.flush_hooks:
                session.flush_hooks.remove(self._spill)
            self._clock.close()
            self._mode, self._makers, self._origins = None, {}, {}
        super().close()

    def _spill(self, error: BaseException | None = None) -> None:
        while self._ring and self._session:
            self._session.part(Recorder).put(self._ring.popleft())

    def saw(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        step = self._clock.now()
        if step != self._step or (self._session is not None and self._session is not session.existing()):
            self._step, self._session, self._calls, self._spilled = step, self._filters.open(step), {}, False
        if self._session is None or self._paused:
            return
        try:
            self._record(self._session, step, _about(op), args, kwargs, result)
        except NonfiniteError:
            raise
        except Exception as error:
            cause = session.failed(self._session.settings, f"the op {op}", error)
            self._session.part(Recorder).put(Item(step, "op", str(op), {"gap": cause, "inputs": []}, "stats"))

    def _place(self, now: session.Session) -> dict[str, Any]:
        stack, node = self._stack(), torch._C._current_autograd_node()
        if node is not None and not stack and not torch.is_grad_enabled():
            source, module = self._origins.get(node._sequence_nr(), (None, None))
            return {"backward": node.name(), "source": source, "module": module}
        source, module = now.source(environment.user_frame(sys._getframe(4))), stack[-1] if stack else None
        if len(self._origins) > _MOST_REMEMBERED:
            self._origins = dict(list(self._origins.items())[_MOST_REMEMBERED // 2 :])
        self._origins.setdefault(parallel.next_node_number() - 1, (source, module))
        return {"source": source, "module": module}

    def _wrote(self, tensor: torch.Tensor, number: int) -> None:
        if (address := _storage(tensor)) is not None:
            known = self._makers.get(address)
            self._makers[address] = (known[0] if known else StorageWeakRef(tensor.untyped_storage()), number)
        if len(self._makers) > self._prune_at:
            self._makers = {key: maker for key, maker in self._makers.items() if not maker[0].expired()}
            self._prune_at = 2 * len(self._makers) + 1000

    def _maker(self, tensor: torch.Tensor) -> int | None:
        maker = self._makers.get(_storage(tensor) or 0)
        return maker and maker[1]

    def _record(self, now: session.Session, step: int, op: _Op, args: Any, kwargs: Any, result: Any) -> None:
        inputs = [tensor for _, tensor in tensors_in((args, kwargs))]
        # An in-place op on a list of tensors returns nothing.
        outputs = list(tensors_in(args[0] if result is None and args and "_foreach" in op.name else result))
        if any(tensor.is_meta or type(tensor).__name__ == "FakeTensor" for _, tensor in outputs):
            return
        makers = list(map(self._maker, inputs))
        number, self._number = self._number, self._number + 1
        unwritten = op.is_empty or (bool(makers) and makers[0] == _UNWRITTEN and (op.is_view or op.scatters))
        for tensor in (
            [*inputs[:1], *(t for _, t in outputs)]
            if op.is_collective
            else ()
            if op.is_view
            else (t for _, t in outputs)
        ):
            self._wrote(tensor, _RECEIVED if op.is_collective else _UNWRITTEN if unwritten else number)
        fields = self._place(now)
        names = (op.name, fields["module"]) if fields["module"] else (op.name,)
        wanted = [
            (path, tensor) for path, tensor in outputs if self._filters.wants(names, "", op.name, tensor.dtype)
        ]
        if not wanted and (outputs or not self._filters.wants(names, "", op.name)):
            return
        fields["call"] = self._calls[op.name] = self._calls.get(op.name, -1) + 1
        fields["number"] = number
        fields["inputs"] = described = [
            {"dtype": bridge.dtype_name(tensor.dtype), "shape": [] if tensor.is_nested else list(tensor.shape)}
            | (
                {}
                if maker is None or maker == _UNWRITTEN or op.by_shape
                else {"received": True}
                if maker < 0
                else {"op": maker}
            )
            for tensor, maker in zip(inputs, makers)
        ]
        fields["device"] = str((wanted[0][1] if wanted else inputs[0]).device) if wanted or inputs else "cpu"
        recorder, item = (
            now.part(Recorder),
            Item(step, "op", op.name, fields, self._filters.level or now.settings.level),
        )
        # A view's values are those of the op that made its base.
        if op.is_view or unwritten or op.is_collective:
            fields["view"] = [f"{bridge.dtype_name(t.dtype)}{list(t.shape)}" for _, t in wanted if not t.is_nested]
        else:
            recorder.capture(item, [(path, tensor, None) for path, tensor in wanted], exact=False)
        if self._ring is not None or item.pending or item.copies:
            recorder.detach(item)
        harmful = any(map(is_harmful, item.leaves))
        if any(nonfinite(entry.get("stats", {})) for entry in item.leaves):
            _mark_nonfinite(described, inputs, [tensor for _, tensor in outputs])
        if self._ring is None:
            recorder.put(item)
        else:
            self._ring.append(item)
            # Once a step: after the first, nearly every op has one.
            if harmful and not self._spilled:
                self._spilled = True
                self._spill()
        if harmful and self._filters.raises and not ("backward" in fields and uses_loss_scaler()):
            self._spill()
            raise_if_harmful(item.leaves, "op", op.name, step, now.me.rank, fields["source"])


def _mark_nonfinite(
    described: list[dict[str, Any]], inputs: list[torch.Tensor], outputs: list[torch.Tensor]
) -> None:
    with bridge.unobserved():
        for its, tensor in zip(described, inputs):
            # What an in-place op was given is gone.
            if (
                tensor.is_floating_point()
                and bridge.is_ordinary(tensor)
                and not any(tensor is out for out in outputs)
            ):
                wide = tensor if tensor.element_size() > 1 else tensor.float()
                its["nonfinite"] = bool((wide.isnan() | wide.isposinf()).any()) or (
                    "op" in its and bool(wide.isinf().any())
                )
            elif "received" in its:
                its["nonfinite"] = True


def watch_ops(
    *,
    level: str | None = "stats",
    keep_last: int | None = None,
    steps: Any = None,
    ranks: Any = None,
    include: Any = None,
    exclude: Any = None,
    include_type: Any = None,
    exclude_type: Any = None,
    include_dtype: Any = None,
    exclude_dtype: Any = None,
    on_nonfinite: str = "record",
) -> Watcher:
    """Record each operator of this thread and of its backward passes, if ENABLE_EASY_DUMP is on.

    With `keep_last`, only the last so many are written: on `flush()`, an exception or a non-finite value.
    """
    if keep_last is not None and (type(keep_last) is not int or keep_last < 1):
        raise EasyDebugError(f"keep_last={keep_last!r} is not a number of ops; give 1 or more")
    filters = Filters(
        level,
        steps,
        ranks,
        include,
        exclude,
        include_type,
        exclude_type,
        include_dtype,
        exclude_dtype,
        on_nonfinite,
    )
    return OpWatcher(filters, keep_last) if config.enabled() else Watcher()
