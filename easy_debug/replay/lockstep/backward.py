"""The way back: the gradient of each module's output is judged, and then replaced by the job's."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from easy_debug.analysis.findings.evidence import SiblingsAgree
from easy_debug.analysis.findings.finding import Cause
from easy_debug.analysis.judging.lockstep import Stretch
from easy_debug.analysis.matching.sibling_blocks import siblings_agree
from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.analysis.resharding.recipes import Join, Recipe
from easy_debug.replay import values
from easy_debug.replay.lockstep.context import PassContext, signatures
from easy_debug.replay.recorded import joining
from easy_debug.replay.recorded.passes import Boundary
from easy_debug.replay.referee import ENCLOSED, Doubt, Judgement
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role

# An output of a node of autograd's graph.
Edge = tuple[Any, int]
Excuse = Judgement | Doubt
SEVERAL_PASSES = Doubt("the job took its gradient more than once, perhaps a gradient's gradient")
_ALSO_OUTSIDE = Doubt("a loss outside the model adds to what the model's own backward pass makes of it")


def edge_of(tensor: Tensor) -> Edge | None:
    return None if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


@dataclass
class _Output:
    boundary: Boundary
    path: str
    # How the ranks' pieces of the output itself fitted.
    join: Join
    is_last: bool


class Backward:
    def __init__(self, context: PassContext):
        self._context = context
        # A tensor that nested modules return is the output of each, the innermost first.
        self._outputs: dict[Edge, list[_Output]] = {}
        self._roots: dict[Edge, Tensor] = {}
        self._given: set[Edge] = set()
        self._excuses: dict[Edge, Excuse] = {}

    def watch(self, tensor: Tensor, boundary: Boundary, path: str, join: Join, is_last: bool) -> None:
        """Take an output that has the job's value. `is_last` is for those of the call that is replayed."""
        edge = edge_of(tensor)
        if edge is None or not signatures(boundary.gradients, path):
            return
        if edge not in self._outputs:
            tensor.register_hook(functools.partial(self._on_gradient, edge))
        self._outputs.setdefault(edge, []).append(_Output(boundary, path, join, is_last))
        if any(self._context.step.is_used_outside(stored, path) for stored in boundary.records):
            self._given.add(edge)
        if is_last or edge in self._given:
            self._roots[edge] = tensor

    def _nearest(self, edges: Iterable[Edge]) -> tuple[list[Edge], list[Tensor]]:
        """Go back to the first outputs whose gradients are judged, and to the parameters on the way."""
        waiting, seen = list(edges), set()
        outputs, parameters = [], []
        while waiting:
            edge = waiting.pop()
            if edge[0] is None or edge in seen:
                continue
            seen.add(edge)
            if edge in self._outputs:
                outputs.append(edge)
            elif hasattr(edge[0], "variable"):
                parameters.append(edge[0].variable)
            else:
                waiting += edge[0].next_functions
        return outputs, parameters

    def excuse(self, edges: Iterable[Edge | None], excuse: Excuse) -> None:
        """Code that went wrong on the way forward makes wrong gradients too. That is not a second fault."""
        outputs, parameters = self._nearest(filter(None, edges))
        for edge in outputs:
            self._excuses.setdefault(edge, excuse)
        for parameter in parameters:
            self._context.excuses.setdefault(id(parameter), excuse)

    @functools.cached_property
    def _consumers(self) -> dict[Edge, list[Edge]]:
        consumers: dict[Edge, list[Edge]] = {}
        for edge in self._outputs:
            for earlier in self._nearest(edge[0].next_functions)[0]:
                consumers.setdefault(earlier, []).append(edge)
        return consumers

    def _wholes(self, output: _Output, shape: torch.Size) -> tuple[list[Assembly], bool]:
        """Return the ways in which the pieces may fit, and whether other blocks show that they must be equal."""
        boundary, path = output.boundary, output.path
        site = Site(Role.GRAD_OUTPUT, boundary.name, call=boundary.record.call)
        is_replicated = len(boundary.records) > 1 and siblings_agree(self._context.recorded.side, site, path)
        ways = joining.of_shape(joining.ways_of_call(boundary.gradients, path, is_replicated), shape)
        ways.sort(key=lambda way: way.inner != output.join)
        return sorted(map(Recipe.build_plainly, ways), key=lambda whole: whole.variants), is_replicated

    def _on_gradient(self, edge: Edge, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        outputs, context = self._outputs[edge], self._context
        # Without the record of a loss, nothing says whether one outside the model added to what came from inside.
        may_be_outside = edge in self._given or (outputs[-1].is_last and not context.step.has_loss)
        is_given = (may_be_outside or outputs[-1].is_last) and not gradient.any()
        handed = None
        for output in reversed(outputs):
            stored = next(each for each in output.boundary.gradients if signatures([each], output.path))
            bits = signatures(output.boundary.gradients, output.path)
            spot = context.spot(stored, output.path, Cause.BACKWARD, output.boundary.name)
            if bits == handed:
                if not is_given:
                    context.referee.agree(spot, context.ranks)
                continue
            wholes, is_replicated = self._wholes(output, gradient.shape)
            if not wholes:
                context.referee.leave_out(spot.words, ENCLOSED)
                continue
            whole, variant = wholes[0], 0
            if handed is not None or not is_given:
                weighing = context.referee.judge(spot, wholes, gradient, Stretch(context.noise))
                whole, variant, is_given = weighing.whole, weighing.variant, False
                if finding := weighing.judgement.finding:
                    finding.evidence[-1:-1] = [SiblingsAgree()] * is_replicated
                    self._blame(edge, weighing.judgement, whole, may_be_outside and handed is None)
            gradient, handed = values.loaded(whole, gradient.dtype, gradient.device, variant), bits
        return gradient

    def _blame(self, edge: Edge, judgement: Judgement, whole: Assembly, may_be_outside: bool) -> None:
        if may_be_outside:
            judgement.excuse = _ALSO_OUTSIDE
            return
        is_sum = self._context.recorded.is_differentiated_again
        judgement.excuse = self._excuses.get(edge) or (SEVERAL_PASSES if is_sum else None)
        self._context.note_failure(judgement, whole)
        if judgement.excuse is None:
            # The same code hands gradients to the other values that it used.
            consumers = self._consumers.get(edge, ())
            self.excuse((earlier for node, _ in consumers for earlier in node.next_functions), judgement)

    def run(self) -> None:
        roots, self._roots = list(self._roots.values()), {}
        if roots:
            torch.autograd.backward(roots, [root.new_zeros(()).expand_as(root) for root in roots])

    def close(self) -> None:
        """Its hooks lie on the nodes that it holds, where the garbage collector cannot see them."""
        self._outputs, self._roots, self._given, self._excuses = {}, {}, set(), {}
        vars(self).pop("_consumers", None)
