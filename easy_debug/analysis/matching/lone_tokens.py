"""Says which tokens only one side has: as pairs where that is a fault, and as notes where it is not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from easy_debug.analysis.findings.evidence import Which
from easy_debug.analysis.findings.tokens import Lone
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.matching.step_of_one_run import Sides
from easy_debug.analysis.matching.step_tokens import AlignedStream
from easy_debug.analysis.tokens.pairing import Leftover
from easy_debug.base.text import count
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role


def _pair(step: int, site: Site, stream: AlignedStream, leftover: Leftover, sides: Sides) -> Pair:
    evidence, batch = stream.alignment.evidence(leftover), stream.batch(Which.SOURCE, 0)
    results = [call.result for calls in stream.calls for call in calls if call.result]
    ranks = [evidence.token.rank] if evidence.which is Which.SOURCE else []
    if evidence.kind is Lone.SAMPLED and results:
        pair = Pair.of(step, Site(Role.TOKENS, results[0].record.name, site.lane), "", results[0], ranks=ranks)
        evidence.was_drawn = any(result.record.sampled for result in results)
    else:
        pair = Pair.of(step, site._replace(role=Role.INPUT), batch.path, batch.calls[0].entry, ranks=ranks)
    if sides[evidence.which.other].is_partial and evidence.kind in (Lone.ALONE, Lone.TAIL):
        pair.trouble = f"not judged: only the {evidence.which.noun} has some tokens, and ranks or calls are absent"
    pair.lone = evidence
    return pair


def faults_at(step: int, site: Site, streams: list[AlignedStream], sides: Sides) -> Iterator[Pair]:
    """Other data shows where a model is entered. A token that it chose otherwise shows after all that led to it."""
    for stream in streams if site.role in (Role.INPUT, Role.OUTPUT) and not site.call else ():
        if (site.name, site.lane) == stream.stream:
            faults = stream.alignment.pairing.faults
            faults = [each for each in faults if (each.kind is Lone.SAMPLED) == (site.role is Role.OUTPUT)]
            if faults:
                first = min(faults, key=lambda each: (each.kind.value, each.other_id is None, each.position))
                yield _pair(step, site, stream, first, sides)


def harmless(streams: list[AlignedStream]) -> Iterator[str]:
    leftovers = (each for stream in streams for each in stream.alignment.pairing.leftovers if not each.is_fault)
    for (kind, which), number in Counter((each.kind, each.which) for each in leftovers).items():
        if kind is Lone.REPEATED:
            yield f"the {which.noun} evaluates {count(number, 'sequence')} once more, as a sampler's padding does"
        else:
            yield f"only the {which.noun} feeds the last token of some sequences, which was not compared"
