"""Makes the step that went wrong again, in the job's own dtypes, and finds where its NaN begins."""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from easy_debug.analysis.findings.evidence import Nonfinite, Replayed
from easy_debug.analysis.findings.finding import Cause, Finding, Kind
from easy_debug.analysis.findings.position import Position
from easy_debug.analysis.resharding import assembly
from easy_debug.base.errors import EasyDebugError, NoValueError, describe
from easy_debug.capture.probes.filters import tensors_in
from easy_debug.replay import values
from easy_debug.replay.lockstep import arguments
from easy_debug.replay.lockstep.draws import Draws
from easy_debug.replay.lockstep.replaying import NotReplayed, inputs_of
from easy_debug.replay.nan_tracer import Birth, NanTracer, counts_of
from easy_debug.replay.recorded.model_step import ModelStep
from easy_debug.replay.recorded.passes import Pass
from easy_debug.replay.reference.eager import eager
from easy_debug.replay.step_replay import Workbench
from easy_debug.schema.events import StepKept
from easy_debug.schema.levels import Level
from easy_debug.schema.record import Site
from easy_debug.schema.roles import STEP_ORDER, Role
from easy_debug.tensors import dtypes

CODE = "non-finite"
_CAUSES = {
    Role.PARAM: Cause.WEIGHTS,
    Role.BUFFER: Cause.WEIGHTS,
    Role.INPUT: Cause.DATA,
    Role.OUTPUT: Cause.OP,
    Role.GRAD_OUTPUT: Cause.BACKWARD,
}


def _dtype_of_copies(step: ModelStep) -> torch.dtype | None:
    """A wrapper may keep the weights in float32, and hand the modules a copy in the dtype of their outputs."""
    columns = (column for index in step.indexes for column in index.columns if column.role is Role.OUTPUT)
    made = {column.dtype for column in columns if column.name in step.model.modules} & set(dtypes.REAL_FLOATS)
    coarsest = max(made, key=dtypes.noise, default=None)
    recorded = {leaf.dtype for own in step.held[Role.PARAM].values() for leaf in own[0].leaves}
    return (
        None if coarsest is None or step.passes[0].autocast or coarsest in recorded else getattr(torch, coarsest)
    )


def _is_harmful(tensor: Tensor) -> bool:
    found = counts_of(tensor)
    return found is not None and not (found[1] and found[0].inf < tensor.numel())


def _has_fatal_row(scores: Tensor, gradient: Tensor | None) -> bool:
    """A softmax of a row that is all masked is NaN, unless the job leaves that row out."""
    if not scores.dim() or counts_of(scores) is None:
        return False
    rows = scores.amax(-1).isneginf()
    return bool(rows.any() if gradient is None else gradient[rows].isnan().any())


class KeptReplay:
    def __init__(self, step: ModelStep, bench: Workbench):
        self._step, self._bench, self._reference = step, bench, bench.reference
        # Each with the pass in which it was found.
        self._births: list[tuple[Birth, Pass]] = []
        # The passes whose outputs were finite, and were handed a gradient that was not.
        self._poisoned: list[Pass] = []
        # Those that started from random gradients.
        self._guessed: set[Pass] = set()
        events = ((index, event) for index in step.indexes for event in index.events(StepKept))
        self._kept = {index.rank: event for index, event in events if event.step == step.number}

    def _ranks_that_saw(self, role: Role) -> set[int]:
        return {rank for rank, event in self._kept.items() if role in event.not_finite}

    def _saw_nan_loss(self, ranks: Iterable[int]) -> bool:
        return any(not self._kept[rank].has_infinite_loss for rank in self._ranks_that_saw(Role.LOSS) & set(ranks))

    @contextlib.contextmanager
    def _naming_modules(self, tracer: NanTracer) -> Iterator[None]:
        def enter(name: str, *_: Any) -> None:
            tracer.modules.append(name)

        def leave(*_: Any) -> None:
            tracer.modules.pop()

        with contextlib.ExitStack() as stack:
            for name, module in self._reference.modules.items():
                stack.enter_context(module.register_forward_pre_hook(functools.partial(enter, name), prepend=True))
                stack.enter_context(module.register_forward_hook(leave))
            yield

    def _forward(self, each: Pass, tracer: NanTracer) -> Any:
        reference, entry = self._reference, each.entry
        if entry.record.gap or entry.name not in reference.modules:
            raise NoValueError(f"its input is not there: {entry.record.gap or 'the reference has no such module'}")
        tensors = inputs_of(entry, None, reference.device)
        for name, weight in reference.weights.items():
            tracer.given(weight, Role.PARAM, name)
        for name, buffer in reference.buffers.items():
            tracer.given(buffer.value, Role.BUFFER, name)
        for path, tensor in tensors.items():
            tracer.given(tensor, Role.INPUT, entry.name, path)
        args, kwargs = arguments.rebuilt(entry.record, tensors, reference.device)
        call = reference.method_of(entry.name, args, kwargs) or reference.modules[entry.name]
        Draws(reference.device).follow(entry.generators, is_possible=True)
        self._set_modes(each)
        autocast = torch.autocast(reference.device.type, getattr(torch, each.autocast)) if each.autocast else None
        with (
            autocast or contextlib.nullcontext(),
            torch.set_grad_enabled(each.entry.record.root != "eval"),
            tracer,
        ):
            return call(*args, **kwargs)

    def _set_modes(self, each: Pass) -> None:
        in_eval_mode = set(map(self._step.model.local_name, each.entry.record.eval_modules))
        for name, module in self._reference.modules.items():
            module.training = name not in in_eval_mode

    def _gradients(self, each: Pass, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the job's own for the outputs. Where it could not hold those, any numbers reach most faults."""
        found = {}
        # Random gradients would hide that the job's own were to blame.
        may_guess = (self._ranks_that_saw(Role.GRAD_OUTPUT) | self._ranks_that_saw(Role.LOSS)).isdisjoint(
            each.ranks
        )
        for stored in each.exit.gradients if each.exit else ():
            for leaf in (leaf for leaf in stored.leaves if leaf.path in outputs):
                output = outputs[leaf.path]
                if leaf.shape == tuple(output.shape) and stored.record.level is Level.TENSOR:
                    whole = assembly.single(stored.stored(leaf), stored.rank)
                    found[leaf.path] = values.loaded(whole, output.dtype, output.device)
                elif may_guess and leaf.path not in found:
                    self._guessed.add(each)
                    found[leaf.path] = torch.randn_like(output) / output.numel()
        return found

    def _go_back(self, each: Pass, outputs: dict[str, Tensor], tracer: NanTracer) -> list[Birth | None]:
        """One output may feed another inside the model, and so get its NaN from the model's own backward pass."""
        gradients = self._gradients(
            each, {path: output for path, output in outputs.items() if output.requires_grad}
        )
        finite = {path: gradient for path, gradient in gradients.items() if not counts_of(gradient)}
        if finite:
            with tracer:
                torch.autograd.backward([outputs[path] for path in finite], list(finite.values()))
        self._poisoned += [each] if len(finite) < len(gradients) else []
        return [tracer.birth_of(weight.grad) for weight in self._reference.weights.values()]

    def _replay(self, each: Pass) -> None:
        tracer = NanTracer()
        self._reference.clear_gradients()
        with eager(allows_autocast=True):
            with self._naming_modules(tracer):
                outputs = {value.path: value.content for value in tensors_in(self._forward(each, tracer))}
            spoilt = list(filter(_is_harmful, outputs.values()))
            if self._saw_nan_loss(each.ranks):
                given = self._gradients(each, outputs)
                spoilt += (output for path, output in outputs.items() if _has_fatal_row(output, given.get(path)))
            births = list(map(tracer.birth_of, spoilt))
            if not any(births):
                births = self._go_back(each, outputs, tracer)
        if any(births):
            self._births.append((min(filter(None, births), key=lambda birth: birth.order), each))

    def run(self) -> Finding | None:
        """Raise an EasyDebugError that says why, if the step cannot be made again."""
        step, bench, copied = self._step, self._bench, _dtype_of_copies(self._step)
        share = None
        try:
            for each in step.passes:
                if each.share != share:
                    bench.weights.load(step, lambda _, own: copied or own, each.ranks)
                    bench.buffers.take(step, each.ranks)
                share = each.share
                self._replay(each)
        except arguments.Unrecorded as lack:
            raise EasyDebugError(f"the model was given {lack}, which a run does not hold") from None
        except NotReplayed as failure:
            raise EasyDebugError(failure.doubt.reason) from None
        except EasyDebugError:
            raise
        except Exception as error:
            raise EasyDebugError(f"the reference failed on the job's arguments ({describe(error)})") from error
        finally:
            self._reference.clear_gradients()
        return self._in_model() if self._births else self._in_loss()

    def _in_model(self) -> Finding:
        birth, first = min(
            self._births, key=lambda found: (found[1].number, STEP_ORDER[found[0].role], found[0].order)
        )
        alike = (each for other, each in self._births if (other.place, other.op) == (birth.place, birth.op))
        prefix, (module, path, line) = self._step.model.prefix, birth.place
        site = Site(birth.role, ".".join(filter(None, (prefix, module))))
        finding = self._finding(site, {rank for each in alike for rank in each.ranks}, birth.counts)
        finding.leaf, finding.type_name, finding.cause = birth.leaf, birth.type_name, _CAUSES[birth.role]
        if birth.role is Role.INPUT and not first.entry.record.is_model_input:
            finding.cause = Cause.BETWEEN_MODULES
        if path is None:
            finding.source, finding.source_text = first.entry.record.source, first.entry.records[0].source_text
        else:
            finding.source = f"{os.path.basename(path)}:{line}"
            finding.source_text = linecache.getline(path, line).strip()
        finding.evidence.append(Replayed(birth.op, birth.backward_node, birth.was_masked, first in self._guessed))
        return finding

    def _in_loss(self) -> Finding | None:
        """Blame the code outside the model only if the job itself saw finite outputs, as the replay does."""
        step, suspects = self._step, {rank for each in self._poisoned for rank in each.ranks}
        if self._ranks_that_saw(Role.OUTPUT):
            return None
        in_loss = self._ranks_that_saw(Role.LOSS)
        suspects |= self._ranks_that_saw(Role.GRAD_OUTPUT)
        if not (in_loss or suspects):
            return None
        site = Site(Role.LOSS, "loss") if in_loss else Site(Role.GRAD_OUTPUT, step.model.prefix)
        is_nan = not in_loss or self._saw_nan_loss(in_loss)
        finding = self._finding(site, in_loss or suspects, Nonfinite(int(is_nan), int(not is_nan), None))
        index = step.indexes[0]
        finding.source = next((column.source for column in index.columns if column.role is Role.LOSS), None)
        finding.source_text = index.source_text(finding.source)
        finding.cause = Cause.LOSS if in_loss else Cause.BACKWARD
        finding.evidence.append(Replayed())
        return finding

    def _finding(self, site: Site, ranks: set[int], counts: Nonfinite) -> Finding:
        step = self._step.number
        return Finding(
            CODE, Kind.NONFINITE, Position.at(step), site, step=step, ranks=sorted(ranks), evidence=[counts]
        )
