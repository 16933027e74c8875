"""What is done to single operations of the reference: dtypes are made to fit, and near-ties go the job's way."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from easy_debug.capture.probes.filters import tensors_in
from easy_debug.replay.lockstep.containers import replaced

# Scores within so many noises of the largest may come in either order. A softmax magnifies the rounding of logits.
_NEAR_TIE = 8.0
# Where each has its dim among its positional arguments, and what that is by default.
_CHOOSERS = {"topk": (2, -1), "max": (1, None), "argmax": (1, None), "min": (1, None), "argmin": (1, None)}
# These make other numbers from one state of the generator in another dtype. Dropout's masks are the same.
_DRAWS_BY_DTYPE = frozenset(
    ("rand", "randn", "rand_like", "randn_like", "normal", "normal_", "uniform_", "exponential_", "gumbel_softmax")
)


class TrainsInside(Exception):
    """The reference's call starts a backward pass of its own, and would go on to update and save."""


def _floats(value: Any) -> list[Tensor]:
    return [each.content for each in tensors_in(value) if each.content.is_floating_point()]


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return replaced(value, {id(tensor): tensor.to(dtype) for tensor in _floats(value)})


def _is_in_place(name: str) -> bool:
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _in_dtype(func: Any, args: Any, kwargs: Any, dtype: torch.dtype, wide: torch.dtype) -> Any:
    """Make one operation in a narrower dtype, and widen its result again."""
    narrow_args, narrow_kwargs = _cast((args, kwargs), dtype)
    result = func(*narrow_args, **(narrow_kwargs | {"dtype": dtype} if kwargs.get("dtype") else narrow_kwargs))
    return args[0].copy_(result) if _is_in_place(func.__name__) else _cast(result, wide)


def _again(func: Any, args: Any, kwargs: Any, error: RuntimeError) -> Any:
    """Code that says `.float()` meets weights in float64, and some kernels have no float64 at all."""
    used = [tensor.dtype for tensor in _floats((args, kwargs))]
    if len(set(used)) > 1:
        dtype = used[0] if _is_in_place(func.__name__) else functools.reduce(torch.promote_types, used)
        args, kwargs = _cast((args, kwargs), dtype)
        return func(*args, **kwargs)
    if torch.float64 in used and func.__name__ != "__setitem__":
        return _in_dtype(func, args, kwargs, torch.float32, torch.float64)
    raise error


def _followed(scores: Tensor, dim: int, own: Tensor, theirs: Tensor, noise: float) -> Tensor:
    """Return their choice in the rows where rounding can have made it the better one, and else our own."""
    theirs = theirs.to(own).reshape(own.shape)
    is_valid = ((theirs >= 0) & (theirs < scores.shape[dim])).all(dim, keepdim=True)
    ours, others = (scores.gather(dim, each).sort(dim).values for each in (own, theirs.where(is_valid, own)))
    is_near = (ours - others).abs() <= _NEAR_TIE * noise * ours.abs().amax(dim, keepdim=True)
    return theirs.where(is_valid & is_near.all(dim, keepdim=True), own)


class Operations(TorchFunctionMode):
    def __init__(
        self,
        noise: float,
        dtypes: tuple[torch.dtype, torch.dtype | None],
        choices_of_job: Callable[[int, int], Iterable[Tensor]],
    ):
        """`dtypes` are the job's coarsest and the reference's.

        `choices_of_job` takes a choice's number in the pass and its size, and yields what the job may have chosen.
        """
        super().__init__()
        self._noise, (self._narrow, self._wide), self._choices_of_job = noise, dtypes, choices_of_job
        self.choices: list[Tensor] = []
        # Whether it has drawn in a half dtype, where the job may as well have drawn in float32.
        self.has_guessed_dtype = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "backward":
            raise TrainsInside
        if name in _DRAWS_BY_DTYPE and self._wide not in (None, self._narrow):
            used = [kwargs.get("dtype"), *(tensor.dtype for tensor in _floats((args, kwargs)))]
            if self._wide is not None and next(filter(None, used), None) == self._wide:
                self.has_guessed_dtype |= self._narrow.itemsize < torch.float32.itemsize
                return _in_dtype(func, args, kwargs, self._narrow, self._wide)
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            return _again(func, args, kwargs, error)
        if name in _CHOOSERS and args and args[0].is_floating_point() and args[0].numel():
            position, default = _CHOOSERS[name]
            dim = args[position] if len(args) > position else kwargs.get("dim", default)
            return self._choose(args[0], dim, result) if isinstance(dim, int) else result
        return result

    def _choose(self, scores: Tensor, dim: int, result: Any) -> Any:
        own = result if isinstance(result, Tensor) else result[1]
        chosen = kept = own if own.dim() == scores.dim() else own.unsqueeze(dim)
        for theirs in self._choices_of_job(len(self.choices), own.numel()):
            chosen = _followed(scores.detach(), dim, chosen, theirs, self._noise)
        self.choices.append(chosen)
        if torch.equal(chosen, kept):
            return result
        indices = chosen.reshape(own.shape)
        if isinstance(result, Tensor):
            return indices
        return type(result)((scores.gather(dim, chosen).reshape(own.shape), indices))
