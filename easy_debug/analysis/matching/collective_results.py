"""What each output of a collective should be, in terms of its members' inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from easy_debug.analysis.resharding import assembly
from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.base.selection import unpack_numbers
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Record
from easy_debug.store.runs.read_values import StoredLeaf

# The tensors of one call on each rank, by paths such as `in.0` and `out.1`.
Operands = dict[int, dict[str, Assembly]]


class Expectation(NamedTuple):
    output: Assembly
    value: Assembly
    # What was added up for it. Empty for a copy.
    terms: Sequence[Assembly] = ()


def _flat(whole: Assembly, part: int = 0, parts: int = 1) -> Assembly:
    """Return a tensor flattened, or one of its equal parts. This needs its values."""
    dense = assembly.load_dense(whole.leaves()[0])
    size = dense.size // parts
    piece = dense.like(dense.raw.reshape(-1)[part * size : (part + 1) * size])
    return assembly.single(StoredLeaf(Leaf("", dense.dtype, (size,)), None, value=piece), whole.ranks[0])


def _reduced(output: Assembly, terms: list[Assembly], how: str | None) -> list[Expectation]:
    if any(term.shape != terms[0].shape for term in terms):  # The log shows that the calls do not match.
        return []
    if how == "avg":
        return [Expectation(output, assembly.as_terms(terms, [1 / len(terms)] * len(terms)), terms)]
    if how in ("sum", "max", "min"):
        return [Expectation(output, assembly.as_terms(terms, [1.0] * len(terms), how), terms)]
    return []


def _of_output(call: Record, operands: Operands, rank: int, number: int) -> list[Expectation]:
    members, output = unpack_numbers(call.members or ""), operands[rank][f"out.{number}"]
    me = members.index(rank)

    def sent(sender: object, which: int) -> Assembly:
        return operands[sender][f"in.{which}"]  # type: ignore[index]

    match call.name:
        case "all_reduce" | "all_reduce_coalesced" | "reduce":
            return _reduced(output, [sent(member, number) for member in members], call.reduce)
        case "reduce_scatter":
            return _reduced(output, [sent(member, me) for member in members], call.reduce)
        case "reduce_scatter_tensor":
            return _reduced(
                _flat(output), [_flat(sent(member, 0), me, len(members)) for member in members], call.reduce
            )
        case "broadcast" | "recv":
            return [Expectation(output, sent(call.root if call.tag is None else call.peer, number))]
        case "scatter":
            return [Expectation(output, sent(call.root, me))]
        case "all_gather" | "gather" | "all_to_all":
            return [Expectation(output, sent(members[number], me if call.name == "all_to_all" else 0))]
        case "all_gather_into_tensor":
            return [
                Expectation(_flat(output, at, len(members)), _flat(sent(member, 0)))
                for at, member in enumerate(members)
            ]
    return []


def expectations(call: Record, operands: Operands, rank: int) -> Iterator[Expectation]:
    """Yield those of one rank's outputs. Raises KeyError if an input that they need was not recorded."""
    for path in operands[rank]:
        side, _, number = path.partition(".")
        for expected in _of_output(call, operands, rank, int(number)) if side == "out" else ():
            if expected.output.shape == expected.value.shape:
                yield expected
