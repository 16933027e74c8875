"""Saves what it takes to look at a faulty module by itself: its weights, its inputs and both outputs."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from typing import Any

import torch

from easy_debug.analysis.findings.evidence import SavedTo
from easy_debug.capture.probes.filters import tensors_in
from easy_debug.replay import values
from easy_debug.replay.referee import Judgement, Weighing

_LONGEST_NAME = 100
_SCRIPT = """\
from pathlib import Path

import torch

case = torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)
job, reference = case["job"], case["reference"]
print(case["value"], "at step", case["step"], "in", case["module"] or "the model")
print("relative error", float((job.to(reference.dtype) - reference).norm() / (1.0 * reference).norm()))

# To call the module, take it from your model:
#     module = model.get_submodule(case["module"]).to(reference.dtype).train(case["training"])
#     module.load_state_dict(case["weights"])
#     output = module(*case["args"], **case["kwargs"])
"""


def _plain(value: Any) -> Any:
    """Return a copy that `torch.load` takes without running code. A view would be saved with all of its memory."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True).contiguous().as_subclass(torch.Tensor)
    if isinstance(value, (tuple, list)):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if isinstance(value, dict) or next(tensors_in(value), None):
        items = value.items() if hasattr(value, "items") else vars(value).items()
        return {str(key): _plain(item) for key, item in items}
    return value if type(value) in (bool, int, float, str, torch.dtype, torch.device) else None


class Reproducers:
    """Is shown a replay in which these faults come again."""

    def __init__(self, folder: str, faults: Collection[Judgement]):
        self._folder = folder
        self._wanted = {(id(each.spot.stored.record), each.spot.leaf): each for each in faults}
        self._modules = {each.spot.module for each in faults}
        self._calls: dict[str, tuple[torch.nn.Module, Any, Any]] = {}

    def on_call(self, name: str, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if name in self._modules:  # It may change its inputs in place.
            self._calls[name] = module, _plain(args), _plain(kwargs)

    def see(self, weighing: Weighing, own: torch.Tensor) -> None:
        spot = weighing.judgement.spot
        fault = self._wanted.pop((id(spot.stored.record), spot.leaf), None)
        if fault is None or fault.finding is None or spot.module not in self._calls:
            return
        module, args, kwargs = self._calls[spot.module]
        case = {
            "module": spot.module,
            "value": spot.words,
            "step": spot.stored.record.step,
            "training": module.training,
            "weights": _plain(module.state_dict()),
            "args": args,
            "kwargs": kwargs,
            "job": values.loaded(weighing.whole, values.dtype_of(weighing.whole), "cpu", weighing.variant),
            "reference": _plain(own),
        }
        name = re.sub(r"[^A-Za-z0-9_]+", "_", f"step_{case['step']}_{spot.words}")[:_LONGEST_NAME]
        path = os.path.join(self._folder, name)
        os.makedirs(self._folder, exist_ok=True)
        torch.save(case, f"{path}.pt")
        with open(f"{path}.py", "w", encoding="utf-8") as file:
            file.write(_SCRIPT)
        fault.finding.evidence.append(SavedTo(f"{path}.py"))
