"""Follows values that are not finite from op to op, so that each knows where it began."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from easy_debug.analysis.findings.evidence import Nonfinite
from easy_debug.base.text import tensor_type
from easy_debug.capture.probes.filters import tensors_in
from easy_debug.capture.probes.op_lineage import about
from easy_debug.capture.recording.environment import model_frame
from easy_debug.capture.runtime import autograd
from easy_debug.device.isolation import unobserved
from easy_debug.schema.roles import Role
from easy_debug.tensors.torch_tensors import dtype_name, is_ordinary


class Place(NamedTuple):
    module: str
    path: str | None = None
    line: int = 0


class Birth(NamedTuple):
    order: int
    role: Role
    place: Place
    counts: Nonfinite
    type_name: str
    # Without an op, it is the tensor `leaf` that the call was given.
    op: str | None = None
    leaf: str = ""
    backward_node: str | None = None
    # Minus infinity that the job put there on purpose is to blame for nothing. What turns it into worse is.
    is_mask: bool = False
    was_masked: bool = False


@unobserved
def counts_of(tensor: Tensor) -> tuple[Nonfinite, bool] | None:
    """Return None if it is finite. Else also say whether all that is not finite is minus infinity."""
    if not (tensor.is_floating_point() and is_ordinary(tensor) and tensor.numel()):
        return None
    values = tensor if tensor.element_size() > 1 else tensor.float()
    low, high = (end.item() for end in torch.aminmax(values))
    if math.isfinite(low) and math.isfinite(high):
        return None
    return Nonfinite(int(values.isnan().sum()), int(values.isinf().sum()), tensor.numel()), high < math.inf


def _is_given_minus_infinity(args: Iterable[Any]) -> bool:
    return any(isinstance(each, float) and each == -math.inf for each in args)


class NanTracer(TorchDispatchMode):
    """`modules` are the names of those that are running, the innermost last."""

    def __init__(self) -> None:
        super().__init__()
        self.modules: list[str] = []
        self._births: Any = WeakIdKeyDictionary()
        self._numbers = itertools.count()
        # By autograd node: where its forward op ran.
        self._forward: dict[int, Place] = {}

    def given(self, tensor: Tensor, role: Role, name: str, leaf: str = "") -> None:
        if found := counts_of(tensor):
            birth = Birth(next(self._numbers), role, Place(name), found[0], _type_name(tensor), None, leaf)
            self._births[tensor.untyped_storage()] = birth._replace(is_mask=found[1])

    def birth_of(self, tensor: Tensor | None) -> Birth | None:
        """Return None if it is finite."""
        if (
            tensor is None
            or not is_ordinary(tensor)
            or (birth := self._births.get(tensor.untyped_storage())) is None
        ):
            return None
        return birth if counts_of(tensor) else None

    def _place(self) -> tuple[Place, str | None]:
        node = autograd.current_node()
        if node is not None and not self.modules:
            return self._forward.get(autograd.node_number(node), Place("")), node.name()
        frame = model_frame(sys._getframe())
        module = self.modules[-1] if self.modules else ""
        place = Place(module, frame.f_code.co_filename, frame.f_lineno) if frame else Place(module)
        self._forward.setdefault(autograd.next_node_number() - 1, place)
        return place, None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, (place, node) = about(op), self._place()
        if operator.is_view or operator.is_empty:
            return op(*args, **(kwargs or {}))
        # Before the op, which may work in place.
        inputs = [] if operator.by_shape else [value.content for value in tensors_in((args, kwargs))]
        fed_by = sorted(filter(None, map(self.birth_of, inputs)), key=lambda birth: (birth.is_mask, birth.order))
        result = op(*args, **(kwargs or {}))
        for value in tensors_in(result):
            if (found := counts_of(value.content)) is None:
                continue
            counts, is_low = found
            is_meant = is_low and (bool(fed_by) or _is_given_minus_infinity(args) or _makes_constant(inputs, op))
            role = Role.GRAD_OUTPUT if node else Role.OUTPUT
            birth = Birth(next(self._numbers), role, place, counts, _type_name(value.content), operator.name)
            birth = birth._replace(backward_node=node, is_mask=is_meant, was_masked=bool(fed_by))
            is_inherited = fed_by and (is_low or not fed_by[0].is_mask)
            self._births[value.content.untyped_storage()] = fed_by[0] if is_inherited else birth
        return result


def _makes_constant(inputs: list[Tensor], op: Any) -> bool:
    """Whether it is how `torch.tensor(-inf)` enters."""
    return not inputs or op is torch.ops.aten.lift_fresh_copy.default


def _type_name(tensor: Tensor) -> str:
    return tensor_type(dtype_name(tensor.dtype), tensor.shape)
