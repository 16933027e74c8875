"""`watch`: hooks on every module of a model."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from easy_debug import config
from easy_debug.adapters import model as parallel
from easy_debug.analysis.findings.finding import place
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.selection import parse_pattern
from easy_debug.base.text import count, some
from easy_debug.capture.probes.filters import Filters, parse_phases, tensors_in, type_name
from easy_debug.capture.probes.model_state import ModelState
from easy_debug.capture.probes.watcher import NonfiniteError, Watcher, raise_if_harmful
from easy_debug.capture.recording import environment, session
from easy_debug.capture.recording.recorder import Item, Recorder, Value
from easy_debug.capture.runtime import module_hooks as hooks
from easy_debug.capture.runtime.clock import Clock, plain_optimizer, uses_loss_scaler
from easy_debug.tensors.shards import Layout, parse_layout

PHASES = ("param", "buffer", "rng", "input", "output", "recompute", "grad_output", "grad", "optimizer")
_ACTIVATIONS = ("input", "output", "recompute", "grad_output")
_NOT_COMPILED = (
    "torch.compile hides {} from watch(), so the inputs, outputs and gradients of the modules in there are not "
    "recorded. To record them, run once with TORCHDYNAMO_DISABLE=1, or call easy_dump in the compiled code."
)
# In the order in which they were made.
_open: weakref.WeakKeyDictionary[ModelWatcher, None] = weakref.WeakKeyDictionary()


@dataclass
class _Site:
    name: str
    module: weakref.ref[Any]
    kind: type
    is_root: bool
    type_name: str
    calls: dict[str, int] = field(default_factory=dict)
    # Calls that made no graph, as under reentrant checkpointing: autograd's count then, and their fields.
    without_graph: list[tuple[int, dict[str, Any]]] = field(default_factory=list)


class ModelWatcher(Watcher):
    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: list[Any],
        filters: Filters,
        phases: frozenset[str],
        layouts: Any,
        name: str | None,
    ):
        super().__init__()
        self._filters, self._phases, self._layouts = filters, phases, layouts
        self._state = ModelState(model, _free_prefix(model) if name is None else name)
        self.clock = Clock(self._on_gradients)
        self.clock.optimizers.update(optimizers)
        self._step: int | None = None
        self._session: session.Session | None = None
        self._level = "tensor"
        self._muted = self._closed = self._has_trained = False
        # Whether the state has been recorded in this step, for evaluation and for training.
        self._states: set[bool] = set()
        self._lane: dict[str, Any] = {}
        self._passes = {False: 0, True: 0}
        self._hooks = hooks.Hooks()
        self._tensor_handles: list[Any] = []
        self._sites: list[_Site] = []
        self._hidden: list[str] = []
        self._told: tuple[Any, dict[str, Any]] = (None, {})
        self._noted: set[Any] = set()
        self._hook(model)
        _open[self] = None

    def _hook(self, model: torch.nn.Module) -> None:
        hooked: set[int] = set()
        for name, chain in parallel.named_chains(model, self._state.prefix):
            opaque = next(
                (m for m in chain if parallel.is_compiled(m) or isinstance(m, torch.jit.ScriptModule)), None
            )
            module = chain[-1] if opaque is None else opaque
            if id(module) in hooked or any(name.startswith(f"{outer}.") or not outer for outer in self._hidden):
                continue
            hooked.add(id(module))
            self._hidden += [name] * (opaque is not None)
            site = _Site(name, weakref.ref(module), type(chain[-1]), chain[0] is model, type_name(type(chain[-1])))
            if isinstance(module, torch.jit.ScriptModule):
                continue
            self._sites.append(site)
            if site.is_root:
                self._hooks.before(module, functools.partial(self._on_model, site), first=True)
            self._hooks.before(module, functools.partial(self._on_input, site))
            self._hooks.after(module, functools.partial(self._on_output, site))

    def catch_up(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """Take a call that had begun when the hooks were made."""
        for site in self._sites:
            if site.module() is module:
                if site.is_root:
                    self._on_model(site, args, kwargs)
                self._on_input(site, args, kwargs)

    def close(self) -> None:
        if not self._closed and hooks.was_traced():
            self._tell_facts()
        self._hooks.remove()
        for handle in self._tensor_handles:
            handle.remove()
        self._closed, self._session, self._tensor_handles = True, None, []
        self.clock.close()
        _open.pop(self, None)
        super().close()

    def _is_on(self, step: int, evaluates: bool | None = None) -> bool:
        """Whether to record now. The first call in a step begins it."""
        if step != self._step or (self._session is not None and self._session is not session.existing()):
            self._step, self._session = step, None if self._closed else self._filters.open(step)
            self._lane, self._passes, self._states, self._tensor_handles = {}, {False: 0, True: 0}, set(), []
            if self._session is not None:
                self._level = self._filters.level or self._session.settings.level
                for site in self._sites:
                    site.calls, site.without_graph = {}, []
                self._hooks.keep_places()
        if self._session is None or self._paused or self._muted:
            return False
        # The job may still change its weights between a validation and the training that follows.
        evaluates = "eval" in self._lane if evaluates is None else evaluates
        if evaluates not in self._states and not (evaluates and self._has_trained):
            self._states.add(evaluates)
            self._has_trained |= not evaluates
            self._guarded("the model's state", self._record_state, {"eval": True} if evaluates else {})
        return True

    def _guarded(self, what: str, action: Any, *arguments: Any) -> None:
        assert self._session
        try:
            action(*arguments)
        except NonfiniteError:
            raise
        except Exception as error:
            cause = session.failed(self._session.settings, what, error)
            recorder = self._session.part(Recorder)
            recorder.put(Item(self._step or 0, "dump", what, {"gap": cause}, self._level))

    def _source(self) -> str | None:
        return self._session.source(environment.user_frame(sys._getframe(2))) if self._session else None

    def _put(
        self,
        phase: str,
        name: str,
        kind: type | None,
        values: list[Value],
        fields: dict[str, Any],
        step: int | None = None,
    ) -> None:
        now, wants, step = self._session, self._filters.wants, self._step if step is None else step
        values = [value for value in values if wants((name,), value[0], kind, getattr(value[1], "dtype", None))]
        if not values or now is None or step is None:
            return
        if declared := next((layout for pattern, layout in self._layouts if pattern.search(name)), None):
            fields["layout"] = declared
        recorder = now.part(Recorder)
        exact = phase not in _ACTIVATIONS or "root" in fields or "layout" in fields
        item = recorder.capture(Item(step, phase, name, fields, self._level), values, exact)
        raises = self._filters.raises and (
            phase in ("output", "param") or (phase in ("grad", "grad_output") and not uses_loss_scaler())
        )
        recorder.put(item, now=raises)
        if raises:
            raise_if_harmful(item.leaves, phase, name, step, now.me.rank, fields.get("source"))

    def _put_state(self, phase: str, **fields: Any) -> None:
        if phase in self._phases:
            fields["source"] = self._source()
            for name, kind, values, layout in self._state.leaves(phase):
                self._put(phase, name, kind, values, fields | ({"layout": layout} if layout else {}))

    def _record_state(self, lane: dict[str, Any]) -> None:
        self._state.look()
        self._tell_facts()
        for phase in ("param", "buffer", "rng"):
            self._put_state(phase, **lane)

    def _tell_facts(self) -> None:
        now = self._session or (self._filters.open(self.clock.now()) if hooks.was_traced() else None)
        facts = self._state.facts | ({"ranks": self._filters.ranks.text} if self._filters.ranks else {})
        hidden = some([name or "the model" for name in self._hidden]) or (
            "the model" if hooks.was_traced() else ""
        )
        if now is None or self._told == (now.writer.id, facts | {"hidden": hidden}):
            return
        if hidden and self._told[1].get("hidden") != hidden and self._phases.intersection(_ACTIVATIONS):
            session.warn_once(("compiled", hidden), _NOT_COMPILED.format(hidden))
            now.part(Recorder).event("note", text=_NOT_COMPILED.format(hidden))
        self._told = (now.writer.id, facts | {"hidden": hidden})
        now.part(Recorder).event("watch", **facts)

    def _on_model(self, site: _Site, args: Any, kwargs: Any) -> None:
        if parallel.is_recomputing():
            return
        self._muted = parallel.is_pipeline_warm_up() or torch.jit.is_tracing()
        if self._muted:
            return
        chunk = self._state.note_pipeline()
        module: Any = site.module()
        trains_elsewhere = bool(self.clock.optimizers or self.clock.follows)
        is_eval = trains_elsewhere and not (torch.is_grad_enabled() or module.training)
        if self._is_on(self.clock.forward(continues=bool(chunk)), is_eval):
            self._lane = {"micro": self._passes[is_eval], **({"eval": True} if is_eval else {})}
            self._passes[is_eval] += 1
            for other in self._sites:
                other.calls = {}
            self._state.before_forward()

    def _fields(self, site: _Site, phase: str) -> dict[str, Any]:
        call = site.calls[phase] = site.calls.get(phase, -1) + 1
        fields = {**self._lane, "call": call, "type": site.type_name, "source": self._source()}
        return fields | {"arithmetic": coarse} if (coarse := environment.coarse_arithmetic()) else fields

    def _on_input(self, site: _Site, args: Any, kwargs: Any) -> None:
        if self._is_on(self.clock.now()) and "input" in self._phases and not parallel.is_recomputing():
            self._guarded(place("input", site.name), self._record_input, site, args, kwargs)

    def _record_input(self, site: _Site, args: Any, kwargs: Any) -> None:
        fields = self._fields(site, "input")
        if site.is_root:
            fields["root"] = "train" if torch.is_grad_enabled() else "eval"
        values: list[Value] = [
            (path, tensor, None) for part in (args, kwargs) for path, tensor in tensors_in(part)
        ]
        self._put("input", site.name, site.kind, values, fields)

    def _on_output(self, site: _Site, args: Any, output: Any) -> None:
        if self._is_on(self.clock.now()):
            self._guarded(place("output", site.name), self._record_output, site, output)

    def _record_output(self, site: _Site, output: Any) -> None:
        again = parallel.is_recomputing()
        phase = "recompute" if again else "output"
        fields, tensors = self._fields(site, phase), list(tensors_in(output))
        if phase in self._phases:
            self._put(
                phase, site.name, site.kind, [(path, tensor, None) for path, tensor in tensors], dict(fields)
            )
        if site.is_root and not again and self._state.after_forward():
            self._tell_facts()
        if "grad_output" not in self._phases:
            return
        if again:
            # Only a reentrant checkpoint differentiates the second pass. Its node was made just before the first.
            node = parallel.current_node_number()
            first = next((at for at, (number, _) in enumerate(site.without_graph) if number > node), None)
            if first is None:
                return
            fields = site.without_graph.pop(first)[1]
        elif not torch.is_grad_enabled() and "eval" not in fields and len(site.without_graph) < 4096:
            site.without_graph.append((parallel.next_node_number(), fields))
        for path, tensor in tensors:
            if tensor.grad_fn is not None and self._filters.wants((site.name,), path, site.kind, tensor.dtype):
                self._hook_gradient(site, path, tensor, fields)

    def _hook_gradient(self, site: _Site, path: str, tensor: torch.Tensor, fields: dict[str, Any]) -> None:
        step, shape, fired = self._step, tensor.shape, []

        def record(gradient: Any) -> None:
            if gradient is not None and self._session is not None and not self._paused:
                self._guarded(
                    place("grad_output", site.name),
                    self._put,
                    "grad_output",
                    site.name,
                    site.kind,
                    [(path, gradient, None)],
                    dict(fields),
                    step,
                )

        def on_view(gradient: Any) -> None:
            fired.append(True)
            record(gradient)

        def on_base(gradient: Any) -> None:
            if not fired and gradient is not None:
                record(gradient.reshape(shape))
            fired.clear()

        self._tensor_handles.append(tensor.register_hook(on_view))
        # A view that is later changed in place loses its hook, and its base then gets the same gradient.
        base: Any = tensor._base if type(tensor) is torch.Tensor else None
        whole = base is not None and base.grad_fn is not None and base.numel() == tensor.numel()
        if whole and base.is_contiguous() and tensor.is_contiguous():
            self._tensor_handles.append(base.register_hook(on_base))

    def _on_gradients(self, optimizer: Any, skipped: bool) -> None:
        if self._is_on(self.clock.now()):
            self._guarded("the gradients", self._record_gradients, optimizer, skipped)

    def _record_gradients(self, optimizer: Any, skipped: bool) -> None:
        self._state.stepping(optimizer, len(self.clock.optimizers) > 1)
        self._tell_facts()
        self._put_state("grad", **({"skipped": True} if skipped else {}))
        self._record_strays(optimizer, skipped)
        self._put_state("optimizer", type=type(optimizer).__name__)

    def _record_strays(self, optimizer: Any, skipped: bool) -> None:
        """Record the few parameters that the optimizer has and no watched model does, such as a temperature."""
        if self is not next(watcher for watcher in list(_open) if optimizer in watcher.clock.optimizers):
            return
        known = set().union(*map(parallel.parameter_ids, watched_models()))
        strays = [p for group in optimizer.param_groups for p in group["params"] if id(p) not in known]
        if any(parameter.dim() > 1 for parameter in strays):
            self._note(
                f"the optimizer has {count(len(strays), 'parameter')} outside the watched models, not recorded"
            )
            return
        for phase in sorted(self._phases & {"param", "grad"}, reverse=True):
            for number, parameter in enumerate(strays):
                fields = {"source": self._source(), **({"skipped": True} if skipped else {})}
                if (tensor := parameter if phase == "param" else parameter.grad) is not None:
                    tensor = self._state.unscaled(tensor) if phase == "grad" else tensor
                    self._put(phase, f"optimizer.outside.{number}", None, [("", tensor, None)], fields)

    def _note(self, text: str) -> None:
        if self._session is not None and (self._session.writer.id, text) not in self._noted:
            self._noted.add((self._session.writer.id, text))
            self._session.part(Recorder).event("note", text=text)


def watched_models() -> list[torch.nn.Module]:
    return [model for watcher in _open if (model := watcher._state.model()) is not None]


def _free_prefix(model: torch.nn.Module) -> str:
    """Return "", unless another watched model has parameters of the same names."""
    names = set(ModelState(model, "").names())
    taken = [watcher._state for watcher in _open if watcher._state.model() is not None]
    if not any(
        names.intersection(state.names()) for state in taken if not state.prefix and state.model() is not model
    ):
        return ""
    return next(
        f"model{n}" for n in range(2, len(taken) + 3) if all(state.prefix != f"model{n}" for state in taken)
    )


def watch(
    model: Any,
    optimizer: Any = None,
    *,
    level: str | None = None,
    phases: Any = None,
    steps: Any = None,
    ranks: Any = None,
    include: Any = None,
    exclude: Any = None,
    include_type: Any = None,
    exclude_type: Any = None,
    include_dtype: Any = None,
    exclude_dtype: Any = None,
    layouts: Mapping[str, Any] | None = None,
    on_nonfinite: str = "record",
) -> Watcher:
    """Record a model's parameters, activations and gradients, if ENABLE_EASY_DUMP is on.

    `model` may be a list of models, or a dict whose keys go before their names. `optimizer` may be a list.
    """
    models: list[tuple[Any, Any]] = [(None, model)]
    if isinstance(model, (dict, list, tuple)):
        models = list(model.items()) if isinstance(model, dict) else [(None, one) for one in model]
    for _, one in models:
        if not isinstance(one, torch.nn.Module):
            raise EasyDebugError(f"watch() takes a torch.nn.Module, not a {type(one).__name__}")
    given = optimizer if isinstance(optimizer, (list, tuple)) else [] if optimizer is None else [optimizer]
    optimizers = list(map(plain_optimizer, given))
    chosen = parse_phases(phases, PHASES)
    rules: list[tuple[Any, Layout]] = [
        (parse_pattern(name), parse_layout(its)) for name, its in (layouts or {}).items()
    ]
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
    if not config.enabled():
        return Watcher()
    return Watcher([ModelWatcher(one, optimizers, filters, chosen, rules, name) for name, one in models])
