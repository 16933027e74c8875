"""Tokens, and the experts that they were sent to."""

from __future__ import annotations

from easy_debug.analysis.findings import tokens as facts
from easy_debug.analysis.findings.tokens import Aspect, Lone, Token
from easy_debug.base.text import count
from easy_debug.report.wording.dispatch import Subject, headline, lines

_ASPECTS = {
    Aspect.VISIBLE: "the masks were compared by how many tokens each token may look at",
    Aspect.LABELS: "these are the labels, compared token by token",
    Aspect.CHOICES: "the router's choices were compared as a set for each token",
    Aspect.ROUTED_ROWS: "the expert's rows were paired by their inputs",
}


def _where(token: Token, subject: Subject, noun: str = "source") -> str:
    parts = [f"rank {token.rank}"] * subject.has_many_ranks + [f"call {token.call}"] * bool(token.call)
    return f"in the {noun}: {', '.join([*parts, f'row {token.row}', f'column {token.column}'])}"


@lines.register
def _worst_token(evidence: facts.WorstToken, subject: Subject) -> list[str]:
    token = evidence.token
    among = "" if evidence.rows is None else f" of {evidence.rows:,}"
    if evidence.is_pooled:
        return [
            f"the worst row{among} is that of sequence {token.sequence}, up to position {token.position} ({_where(token, subject)})"
        ]
    which = "" if token.id is None else f", id {token.id}"
    return [
        f"the worst token{among} is at position {token.position} of sequence {token.sequence}{which} ({_where(token, subject)})"
    ]


@headline.register
def _lone_headline(evidence: facts.LoneTokens, subject: Subject) -> str:
    kind, noun, token = evidence.kind, evidence.which.noun, evidence.token
    step = f" at step {subject.finding.step}"
    if kind is Lone.ALONE:
        return f"only the {noun} was given its sequence {token.sequence}{step}"
    if kind is Lone.REPEATED:
        return (
            f"the {noun} trains on sequence {token.sequence} once more than the {evidence.which.other.noun}{step}"
        )
    if kind is Lone.TAIL or evidence.other_id is None:
        return f"only the {noun} has sequence {token.sequence} from position {token.position} on{step}"
    verb = "chose" if kind is Lone.SAMPLED else "was given"
    return f"the {noun} {verb} another token at position {token.position} of sequence {token.sequence}{step}"


@lines.register
def _lone_tokens(evidence: facts.LoneTokens, subject: Subject) -> list[str]:
    token = evidence.token
    what = f"{count(evidence.count, 'token')}, the first with id {token.id}"
    if evidence.other_id is not None:
        what = f"id {token.id} against {evidence.other_id}"
    more = f"; the same in {count(evidence.more, 'other sequence')}" if evidence.more else ""
    after = ["the tokens before it were compared, and those after it were not"] * bool(token.position)
    return [f"{what} ({_where(token, subject, evidence.which.noun)}){more}", *after]


@lines.register
def _compared_as(evidence: facts.ComparedAs, subject: Subject) -> list[str]:
    return [_ASPECTS[evidence.aspect]]


@lines.register
def _led_to_difference(evidence: facts.LedToDifference, subject: Subject) -> list[str]:
    return ["it only describes the batch, but what is computed with it differs too"]


@lines.register
def _rerouted(evidence: facts.Rerouted, subject: Subject) -> list[str]:
    how = (
        "at near-ties, which is more than rounding explains"
        if evidence.are_near_ties
        else "though their scores were not tied"
    )
    return [f"{evidence.count:,} of {count(evidence.total, 'token')} went to other experts {how}"]


@lines.register
def _draws_randomly(evidence: facts.DrawsRandomly, subject: Subject) -> list[str]:
    return [
        "dropout or sampling may be why: record both runs with `easy-debug run --repeatable`, "
        "or judge one alone with `easy-debug verify`"
    ]
