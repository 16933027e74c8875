"""What lining up the tokens took for granted, over all steps, in a line each."""

from __future__ import annotations

from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.analysis.matching import lone_tokens
from easy_debug.analysis.matching.beyond_shapes import BeyondShapes
from easy_debug.base.text import count

# With more than this share of a step's tokens left out, too little was compared to call the runs close.
_MOST_LEFT_OUT = 0.5


class Inferences:
    def __init__(self, outcome: Outcome):
        self._outcome = outcome
        self._tokens = self._rerouted = 0
        self._has_left_padding = False
        self._traits: tuple[dict[str, None], dict[str, None]] = {}, {}

    def take(self, step: int, beyond: BeyondShapes) -> None:
        tokens = beyond.tokens
        self._has_left_padding |= beyond.without_padding.has_left_out
        for stream in tokens.by_token:
            pairs = stream.alignment.pairs
            rerouted = len(pairs) - int(pairs.is_kept.sum())
            self._tokens, self._rerouted = self._tokens + len(pairs), self._rerouted + rerouted
            for known, traits in zip(self._traits, stream.alignment.traits()):
                known.update(dict.fromkeys(traits))
            if rerouted > _MOST_LEFT_OUT * len(pairs):
                self._outcome.cannot_judge(
                    f"at step {step}, most tokens went to other experts somewhere; "
                    "`easy-debug verify` judges each layer by itself"
                )
            if rerouted:
                self._outcome.note_inexact("the routing of tokens", step)
        for text in lone_tokens.harmless(tokens.by_token):
            self._outcome.warn(text)
            self._outcome.note_inexact("the model's input", step)

    def finish(self) -> None:
        """Runs of which something was left out are close at best."""
        if self._has_left_padding:
            self._outcome.notes.append("the slots that a mask marks as padding were left out")
        if self._has_left_padding or any(self._traits):
            self._outcome.note_inexact("the start, as the batches are arranged in other ways")
        if self._tokens:
            nouns = zip(("source", "baseline"), self._traits)
            sides = "; ".join(f"the {noun} is {' and '.join(traits)}" for noun, traits in nouns if traits)
            self._outcome.notes.append(
                f"{count(self._tokens, 'token')} paired by their ids" + (f": {sides}" if sides else "")
            )
        if self._rerouted:
            self._outcome.warn(
                f"{count(self._rerouted, 'token')} went to other experts at near-ties; such a token is left out from there on"
            )
