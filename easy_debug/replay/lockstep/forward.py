"""The way forward: each module's inputs and outputs are judged, and then overwritten with the job's."""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from easy_debug.analysis.findings.evidence import TypesDiffer
from easy_debug.analysis.findings.finding import Cause, Kind
from easy_debug.analysis.judging.lockstep import Stretch
from easy_debug.analysis.resharding.recipes import SAME, Join, Recipe
from easy_debug.base.text import tensor_type
from easy_debug.capture.probes.filters import tensors_in
from easy_debug.replay import values
from easy_debug.replay.lockstep import draws
from easy_debug.replay.lockstep.backward import Backward, Edge, Excuse, edge_of
from easy_debug.replay.lockstep.containers import replaced
from easy_debug.replay.lockstep.context import PassContext, Setup, signatures
from easy_debug.replay.lockstep.operations import Operations
from easy_debug.replay.recorded import joining, mixing
from easy_debug.replay.recorded.passes import Boundary
from easy_debug.replay.referee import ENCLOSED, Doubt, Spot, Weighing, new_finding
from easy_debug.replay.reference.model import Reference
from easy_debug.schema.leaf import Signature
from easy_debug.schema.roles import Role, place
from easy_debug.tensors import dtypes
from easy_debug.tensors.torch_tensors import dtype_name, is_ordinary

_NOT_RETURNED = Doubt("the reference does not return it")
_UNALIGNED = Doubt("its pieces on the ranks do not make a tensor of the reference's shape", rules_out_pass=True)
_HIDDEN_MASK = Doubt("a dropout after it was given zeros, where its output does not show the mask")
_SWITCHED_OFF = Doubt("in this pass without gradients the job left out modules that it otherwise calls")
_MIXES = Doubt(
    "the job takes in other ranks' shares of the batch here, and each is replayed alone", rules_out_pass=True
)
# Rows in another order are at least so far from the original. Sorted, their projections are at most so far.
_UNRELATED, _SAME_ROWS = 0.3, 0.03


@dataclass
class Frame:
    """A call of a module that the job recorded too."""

    name: str
    module: Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Whether it got other values than the job's did, so that a difference inside it says nothing.
    is_unmatched: bool
    # That of the coarsest dtype that its own code has met.
    noise: float = 0.0
    has_drawn: bool = False
    # The line at which the job made the call.
    source: str | None = None
    # What went wrong in its own code, and the values that this code used.
    failure: Excuse | None = None
    edges: list[Edge | None] = field(default_factory=list)
    # How many of them it had used when a value last differed.
    edges_at_failure: int = 0

    def note_dtypes(self, boundary: Boundary) -> None:
        self.noise = max([self.noise, *(dtypes.noise(leaf.dtype) for leaf in boundary.record.leaves)])


class _Leaf(NamedTuple):
    path: str
    tensor: Tensor
    spot: Spot
    ways: list[Recipe]
    # None if it has been handed these very bits, or if no way fits.
    weighing: Weighing | None = None
    join: Join = SAME


class _Handed(NamedTuple):
    tensor: weakref.ref[Tensor]
    version: int
    bits: list[Signature]
    join: Join


def _paired(boundary: Boundary, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the reference's tensors by the job's paths. A tuple on one side may be a named one on the other."""
    paths = [leaf.path for leaf in boundary.record.leaves if leaf.is_tensor]
    if len(paths) == len(tensors) and tensors.keys().isdisjoint(paths):
        return dict(zip(paths, tensors.values()))
    return {path: tensors[path] for path in paths if path in tensors}


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _runs_any(frame: Frame, lines: set[str]) -> bool:
    return bool(lines) and (frame.source in lines or not lines.isdisjoint(mixing.lines_of(frame.module.forward)))


def _has_other_rows(leaf: _Leaf, is_routed: bool) -> bool:
    """An expert may get other ranks' tokens, and tokens may be sorted by their expert in more than one way."""
    weighing, own = leaf.weighing, leaf.tensor.detach()
    if weighing is None or own.dim() < 2 or not weighing.failed or weighing.judgement.ruling.error < _UNRELATED:
        return False
    if is_routed:
        return True
    direction = torch.randn(own.shape[-1], generator=torch.Generator().manual_seed(0)).to(own.device)
    theirs = values.loaded(weighing.whole, torch.float32, own.device)
    a, b = ((rows @ direction).flatten().sort().values for rows in (theirs, own.float()))
    return bool(torch.dist(a, b) <= min(_SAME_ROWS, weighing.judgement.ruling.limit) * b.norm())


class Forward:
    def __init__(self, context: PassContext, reference: Reference, backward: Backward, setup: Setup):
        self._context, self._backward, self._setup = context, backward, setup
        self._waiting: dict[tuple[Role, str], deque[Boundary]] = {}
        for boundary in context.recorded.boundaries:
            self._waiting.setdefault((boundary.role, boundary.name), deque()).append(boundary)
        self.frames: list[Frame] = []
        self.draws = draws.Draws(reference.device)
        self.operations = Operations(
            context.noise, (getattr(torch, context.recorded.dtype), setup.dtype), self._choices_of_job
        )
        setup.made_choices[context.recorded.entry] = self.operations.choices
        self._lasting = {_memory(tensor) for tensor in reference.lasting_tensors() if is_ordinary(tensor)}
        self._handed: dict[int, _Handed] = {}
        self._is_widened = setup.dtype not in (None, getattr(torch, context.recorded.dtype))
        self._least_noise = context.recorded.hidden_noise(reference.uses_cudnn)
        self.has_compared = False

    def is_recorded(self, name: str) -> bool:
        return (Role.INPUT, name) in self._waiting or (Role.OUTPUT, name) in self._waiting

    def note_left_out(self) -> None:
        """The reference calls a module that the job called in other passes and not in this one."""
        self.frames[-1].failure = self.frames[-1].failure or _SWITCHED_OFF

    def _next(self, role: Role, name: str) -> Boundary | None:
        waiting = self._waiting.get((role, name))
        return waiting.popleft() if waiting else None

    def _choices_of_job(self, number: int, size: int) -> Iterator[Tensor]:
        earlier = self._setup.choices.get(self._context.recorded.entry, [])
        yield from (each for each in earlier[number : number + 1] if each.numel() == size)
        for boundary in list(self._waiting.get((Role.OUTPUT, self.frames[-1].name), ()))[:1]:
            for leaf in boundary.record.leaves:
                if leaf.dtype.startswith("int") and leaf.size == size:
                    ways = joining.of_shape(joining.ways_of_call(boundary.records, leaf.path), leaf.shape)
                    yield from (values.loaded(way.build_plainly(), torch.long, "cpu") for way in ways[:1])

    # Judging

    def _weigh(self, boundary: Boundary, tensors: dict[str, Tensor], frame: Frame, cause: Cause) -> list[_Leaf]:
        """`frame` is the call whose own code made the tensors."""
        context, leaves = self._context, []
        for path, tensor in _paired(boundary, tensors).items():
            spot = context.spot(boundary.records[0], path, cause, frame.name)
            if not (is_ordinary(tensor) and tensor.numel()):
                continue
            ways = joining.of_shape(joining.ways_of_call(boundary.records, path), tensor.shape)
            join = self._join_if_handed(tensor, signatures(boundary.records, path))
            if join or not ways:
                leaves.append(_Leaf(path, tensor, spot, ways, None, join or SAME))
                continue
            stretch, cut = Stretch(max(frame.noise, self._least_noise)), context.cuts.get(spot.stored.record.name)
            weighing = context.referee.weigh(spot, list(map(Recipe.build_plainly, ways)), tensor, stretch)
            # A wrong value is nearest under some way by chance. Its module needs it cut as its weight is.
            as_weight = [way for way in ways if (way.inner.how, way.inner.blocks) == cut]
            if weighing.failed and as_weight and all(way is not ways[weighing.fit] for way in as_weight):
                ways = as_weight
                weighing = context.referee.weigh(spot, list(map(Recipe.build_plainly, ways)), tensor, stretch)
            leaves.append(_Leaf(path, tensor, spot, ways, weighing, ways[weighing.fit].inner))
        return leaves

    def _join_if_handed(self, tensor: Tensor, bits: list[Signature]) -> Join | None:
        """An output is mostly the next module's input, and need not be read again."""
        handed = self._handed.get(id(tensor))
        if handed is None or (handed.version, handed.bits) != (tensor._version, bits):
            return None
        return handed.join if handed.tensor() is tensor else None

    def _hand_over(self, leaf: _Leaf, weighing: Weighing, boundary: Boundary) -> Tensor:
        """A wrong value goes only to the module that the job gave it to."""
        tensor = leaf.tensor
        if self._setup.dtype is None and tensor.is_floating_point():
            tensor = tensor.to(values.dtype_of(weighing.whole))
        if weighing.judgement.difference.unequal:
            is_expanded = any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride()))
            if weighing.failed or is_expanded or _memory(tensor) in self._lasting:
                tensor = tensor.resolve_conj().clone()
            values.fill(tensor, weighing.whole, weighing.variant)
        bits = signatures(boundary.records, leaf.path)
        self._handed[id(tensor)] = _Handed(weakref.ref(tensor), tensor._version, bits, leaf.join)
        return tensor

    def _settle(self, leaf: _Leaf, boundary: Boundary, frame: Frame, is_unmatched: bool) -> Tensor | None:
        """Return the tensor that now has the job's value, if one has."""
        context, weighing = self._context, leaf.weighing
        if not leaf.ways or (weighing and weighing.failed and is_unmatched):
            context.referee.leave_out(boundary.record.name, ENCLOSED)
            return None
        self.has_compared = True
        if weighing is None:
            context.referee.agree(leaf.spot, context.ranks)
            return leaf.tensor
        context.referee.keep(weighing, leaf.tensor)
        if weighing.failed:
            weighing.judgement.excuse = frame.failure or (
                _MIXES if _runs_any(frame, context.step.mixing) else None
            )
            if frame.has_drawn:
                self.draws.suspect(weighing.judgement)
            context.note_failure(weighing.judgement, weighing.whole)
            frame.failure = frame.failure or weighing.judgement
            frame.edges.append(edge_of(leaf.tensor))
            frame.edges_at_failure = len(frame.edges)
        return self._hand_over(leaf, weighing, boundary)

    def _note_draws(self) -> None:
        if self.draws.has_drawn() and self.frames:
            self.frames[-1].has_drawn = True
        # On an accelerator, dropout's masks too depend on the dtype and on the kernel for attention.
        if self.operations.has_guessed_dtype or (self._is_widened and self.draws.device.type != "cpu"):
            self.draws.is_followed = False

    def _arrive_at(self, boundary: Boundary | None, frame: Frame) -> None:
        if boundary is None:
            return
        if frame.module.training == boundary.record.eval_mode:
            frame.module.train(not boundary.record.eval_mode)
        frame.note_dtypes(boundary)
        if boundary.generators or boundary is self._context.recorded.entry:
            origin = boundary.records[0].origin
            # Ranks that share a call each draw for their own part, and compiled code draws in its own way.
            self.draws.follow(boundary.generators, len(boundary.records) == 1 and not origin.facts.hidden)

    # Calls

    def begin(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Take the call that is replayed, whose arguments are the job's."""
        name = self._context.recorded.entry.name
        self._push(Frame(name, module, args, kwargs, is_unmatched=False), self._next(Role.INPUT, name))

    def _push(self, frame: Frame, boundary: Boundary | None) -> None:
        frame.edges = [edge_of(value.content) for value in tensors_in((frame.args, frame.kwargs))]
        frame.source = boundary.record.source if boundary else None
        self._arrive_at(boundary, frame)
        self.frames.append(frame)
        if type(frame.module) in draws.MASKING:
            frame.module.inplace = False  # type: ignore[assignment]
        if self._setup.on_call:
            self._setup.on_call(frame.name, frame.module, frame.args, frame.kwargs)

    def enter(self, name: str, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._note_draws()
        outer, boundary = self.frames[-1], self._next(Role.INPUT, name)
        is_unmatched = outer.is_unmatched or name in self._context.step.spread_modules
        if boundary is not None:
            tensors = {value.path: value.content for value in (*tensors_in(args), *tensors_in(kwargs))}
            leaves = self._weigh(boundary, tensors, outer, Cause.BETWEEN_MODULES)
            # A mask in another form leaves the values as they are. The first argument is what is computed on.
            routing = self._context.step.routing
            is_routed = boundary.record.source in routing or _runs_any(outer, routing)
            is_unmatched |= any(not leaf.ways or _has_other_rows(leaf, is_routed) for leaf in leaves[:1])
            settled = {id(leaf.tensor): self._settle(leaf, boundary, outer, is_unmatched) for leaf in leaves}
            args, kwargs = replaced((args, kwargs), {key: new for key, new in settled.items() if new is not None})
        self._push(Frame(name, module, args, kwargs, is_unmatched), boundary)
        return args, kwargs

    def _with_jobs_mask(self, frame: Frame, boundary: Boundary, output: Tensor) -> Tensor:
        ways = joining.of_shape(joining.ways_of_call(boundary.records, ""), output.shape)
        given = next(tensors_in((frame.args, frame.kwargs))).content
        masked = draws.with_jobs_mask(frame.module, given, output, list(map(Recipe.build_plainly, ways)))
        # Whichever mask it is, a difference that remains is no matter of chance.
        frame.has_drawn = False
        if masked is None:
            self.draws.agree()
            return output
        self.draws.have_parted()
        if not given.all():
            self._backward.excuse([edge_of(given)], _HIDDEN_MASK)
        return masked

    def leave(self, name: str, output: Any) -> Any:
        self._note_draws()
        while self.frames[-1].name != name:  # A call that raised, and whose caller went on.
            self.frames.pop()
        frame, boundary = self.frames[-1], self._next(Role.OUTPUT, name)
        inner_edges = len(frame.edges)
        if boundary is not None:
            if draws.is_masking(frame.module) and not frame.is_unmatched:
                output = self._with_jobs_mask(frame, boundary, output)
            output = self._judge_outputs(frame, boundary, output)
        self.frames.pop()
        edges = [edge_of(value.content) for value in tensors_in(output)]
        if frame.failure:
            excused = frame.edges[: frame.edges_at_failure]
            if frame.edges_at_failure > inner_edges:  # One output differs, so none is sound.
                made_here = (edge[0].next_functions for edge in edges if edge and edge not in frame.edges)
                excused += [*edges, *itertools.chain.from_iterable(made_here)]
            self._backward.excuse(excused, frame.failure)
        for outer in self.frames[-1:]:
            outer.edges += edges
            outer.noise = max(outer.noise, frame.noise)
            outer.has_drawn |= frame.has_drawn and (boundary is None or frame.is_unmatched)
        return output

    def _judge_outputs(self, frame: Frame, boundary: Boundary, output: Any) -> Any:
        is_last = len(self.frames) == 1
        tensors = {value.path: value.content for value in tensors_in(output)}
        settled = {}
        for leaf in self._weigh(boundary, tensors, frame, Cause.MODULE):
            if is_last and not leaf.ways:
                self._report_misfit(leaf, boundary)
            elif (tensor := self._settle(leaf, boundary, frame, frame.is_unmatched)) is not None:
                settled[id(leaf.tensor)] = tensor
                self._backward.watch(tensor, boundary, leaf.path, leaf.join, is_last)
        frame.note_dtypes(boundary)
        if is_last:
            self._report_not_returned(boundary, _paired(boundary, tensors))
        return replaced(output, settled)

    def _report_not_returned(self, boundary: Boundary, paired: dict[str, Tensor]) -> None:
        for path in (each.path for each in boundary.record.leaves if each.path not in paired):
            words = place(Role.OUTPUT, boundary.record.name, path)
            self._context.referee.leave_out(words, _NOT_RETURNED._replace(rules_out_pass=not paired))

    def _report_misfit(self, leaf: _Leaf, boundary: Boundary) -> None:
        """No enclosing module is left to judge it."""
        context, ways = self._context, joining.ways_of_call(boundary.records, leaf.path)
        if not (ways and all(way.is_certain for way in ways)):
            context.referee.leave_out(leaf.spot.words, _UNALIGNED)
            return
        finding = new_finding("shape-mismatch", Kind.SHAPE, leaf.spot, context.ranks)
        theirs = tensor_type(ways[0].build_plainly().leaf.dtype, ways[0].shape)
        finding.evidence.append(TypesDiffer(theirs, tensor_type(dtype_name(leaf.tensor.dtype), leaf.tensor.shape)))
        context.explains_rest = context.explains_rest or context.referee.fault(leaf.spot, context.ranks, finding)
