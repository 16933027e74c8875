"""What a watched model holds between its passes, and what its wrappers say about the other ranks."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch

from easy_debug.adapters import model as parallel
from easy_debug.base.selection import pack_numbers
from easy_debug.capture.recording.recorder import Value
from easy_debug.tensors import torch_tensors as bridge
from easy_debug.tensors.shards import Layout
from easy_debug.tensors.trees import walk

# A record's name, the class of its module, its values, and the layout that holds for it.
Leaves = tuple[str, type | None, list[Value], Layout | None]


def _generators() -> dict[str, torch.Tensor]:
    with bridge.unobserved():
        cuda = torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()
        return {"cpu": torch.get_rng_state(), **({"cuda": torch.cuda.get_rng_state()} if cuda else {})}


class ModelState:
    def __init__(self, model: torch.nn.Module, prefix: str):
        # Weak, so that watching a model does not keep it in memory.
        self.model, self.prefix = weakref.ref(model), prefix
        self.facts: dict[str, Any] = {}
        self._replicas: dict[int, Layout] = {}
        self._kinds: dict[str, type] = {}
        self._generators: dict[str, torch.Tensor] = {}
        self._optimizer: Any = lambda: None
        self._one_of_several = False

    def names(self) -> list[str]:
        model = self.model()
        chains = parallel.named_chains(model) if model is not None else ()
        return [parallel.join(name, key) for name, chain in chains for key, _ in chain[-1]._parameters.items()]

    def look(self) -> None:
        """Find the wrappers, which may have been put on after the watcher was made."""
        model = self.model()
        assert model is not None
        chains = list(parallel.named_chains(model))
        self._kinds = {name: type(chain[-1]) for name, chain in chains}
        wrappers = [module for _, chain in chains for module in chain if parallel.is_ddp(module)]
        outer = parallel.running_ddp()
        if outer is not None and not wrappers and any(module is model for module in outer.modules()):
            wrappers = [outer]
        if wrappers:
            self._replicas = {key: layout for ddp in wrappers for key, layout in parallel.ddp_layouts(ddp)}
        data = parallel.data_ranks(wrappers[0] if wrappers else model)
        self.facts |= {"data": pack_numbers(data)} if data else {}
        tied = parallel.parameters(model)[1]
        aliases = {self._full(name): list(map(self._full, others)) for name, others in tied.items() if name}
        self.facts |= {"aliases": aliases} if aliases else {}

    def _full(self, name: str) -> str:
        return parallel.join(self.prefix, name)

    def note_pipeline(self) -> int | None:
        """Return the number of the micro-batch, if a pipeline stage makes this call."""
        if found := parallel.pipeline_call():
            self.facts["stage"] = found[0]
        return found and found[1]

    def before_forward(self) -> None:
        self._generators = {} if "draws" in self.facts else _generators()

    def after_forward(self) -> bool:
        """Return whether this pass was the first to draw random numbers."""
        before, self._generators = self._generators, {}
        after = _generators() if before else {}
        with bridge.unobserved():
            drawn = [name for name, state in before.items() if not torch.equal(state, after[name])]
        self.facts |= {"draws": drawn[-1]} if drawn else {}
        return bool(drawn)

    def stepping(self, optimizer: Any, one_of_several: bool) -> None:
        self._optimizer, self._one_of_several = weakref.ref(optimizer), one_of_several

    def leaves(self, phase: str) -> Iterator[Leaves]:
        model = self.model()
        if model is None:
            return
        if phase == "rng":
            yield self._full("rng"), None, [(name, state, None) for name, state in _generators().items()], None
        elif phase == "optimizer":
            layout = {"kind": "replicated", "group": self.facts["data"]} if "data" in self.facts else None
            yield self._full("optimizer"), None, list(self._settings()), layout
        else:
            states = (
                parallel.buffers(model) if phase == "buffer" else parallel.parameters(model, phase == "grad")[0]
            )
            owners = (
                {name: id(tensor) for name, tensor, _ in parallel.parameters(model)[0]} if phase == "grad" else {}
            )
            for name, tensor, layout in self._stepped(states, owners) if phase == "grad" else states:
                own = layout if layout and layout["kind"] == "flat" else None
                declared = None if own else layout or self._replicas.get(owners.get(name, id(tensor)))
                yield self._full(name), self._kinds.get(name.rpartition(".")[0]), [("", tensor, own)], declared

    def _stepped(self, gradients: Any, owners: dict[str, int]) -> Iterator[parallel.State]:
        optimizer = self._optimizer()
        own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for name, gradient, layout in gradients:
            if not self._one_of_several or owners.get(name) in own or layout:
                yield name, self.unscaled(gradient), layout

    def unscaled(self, gradient: torch.Tensor) -> torch.Tensor:
        """A fused optimizer is handed gradients that still carry the loss scale."""
        scale = getattr(self._optimizer(), "grad_scale", None)
        return (
            gradient
            if scale is None
            else gradient.detach() / (scale if bridge.is_ordinary(gradient) else float(scale))
        )

    def _settings(self) -> Iterator[Value]:
        groups = [
            {k: v for k, v in group.items() if k not in ("params", "param_names")}
            for group in self._optimizer().param_groups
        ]
        for path, value in walk(groups):
            # Flags such as `fused` choose a kernel, and may differ between correct runs.
            if isinstance(value, (int, float, torch.Tensor)) and not isinstance(value, bool):
                yield ".".join(map(str, path)), value if isinstance(value, torch.Tensor) else float(value), None
