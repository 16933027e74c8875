"""Records that a correct run may lack, or that add nothing to others: which are compared, and why some are not."""

from __future__ import annotations

from easy_debug.analysis.by_value.translation import Translation
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.matching.step_of_one_run import Side, Sides
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import MASTER, Site, is_inside
from easy_debug.schema.roles import Role, StepPart

# Nothing says how their parts add up, and the gradients that they lead to are judged too.
FITTED_BY_TRIAL = (Role.LOSS, Role.LOCAL_GRAD)
_ONE_SIDE = "only one side has it"


def _names_with_gradients(side: Side) -> set[str]:
    return {site.name for records in side.by_rank.values() for site in records if site.role is Role.GRAD}


def _overflowed(side: Side) -> set[tuple[Role, str]]:
    """Return what carries the loss scale, and is not finite on some rank."""
    return {
        (site.role, site.name)
        for records in side.by_rank.values()
        for site, stored in records.items()
        if site.role.carries_loss_scale and any(leaf.stats.nonfinite for leaf in stored.leaves)
    }


def _is_hidden(site: Site, side: Side) -> bool:
    is_in_block = any(is_inside(site.name, block) for block in side.facts.hidden)
    # An output that a compiled block also uses itself, as logits are for the loss, gets that gradient unseen.
    is_in_block |= site.role is Role.GRAD_OUTPUT and site.name in side.facts.hidden
    return site.role.traits.of_call and (is_in_block or site.name in side.facts.unseen)


def _says_nothing(leaf: Leaf) -> bool:
    """A master is kept by some frameworks only, and some make their moments as zeros before the first step."""
    return leaf.path == MASTER or leaf.stats.norm == 0 or leaf.value == "0.0" or not leaf.size


def _is_same_call(pair: Pair) -> bool:
    """Calls of one op are numbered together, so one more call for logging shifts all later ones."""
    stored, other = pair.stored, pair.counterpart
    if stored is None or other is None:
        return False
    return (stored.source_text, stored.record.callers) == (other.source_text, other.record.callers)


def _is_untranslated(pair: Pair, translation: Translation) -> bool:
    """A paired weight, its gradient and the model's own outputs must be on both sides, and must fit."""
    role, name = pair.role, pair.site.name
    if role in (Role.PARAM, Role.GRAD):
        return not translation.has(role, name)
    is_inner = role.traits.of_call and (bool(name) or pair.lacking is not None)
    return is_inner or role.traits.model_state or role in (Role.OPTIMIZER, Role.LOCAL_GRAD)


class Supplements:
    """Of one step."""

    def __init__(self, sides: Sides, are_alike: bool):
        self._sides, self._are_alike = sides, are_alike
        self._with_gradients = _names_with_gradients(sides[0]) | _names_with_gradients(sides[1])
        self._are_skipped = all(side.is_skipped for side in sides)
        # Where an overflow begins depends on a rank's share of the batch, and neither side uses these values.
        self._discarded = _overflowed(sides[0]) | _overflowed(sides[1]) if self._are_skipped else set()

    def is_needless(self, site: Site) -> bool:
        """The terms of a gradient stand in for it only where no optimizer is given it."""
        return site.role.traits.is_term and site.name in self._with_gradients

    def why_left_out(self, pair: Pair) -> str:
        role, (source, baseline) = pair.role, self._sides
        if pair.lacking is not None and (reason := self._why_lacking(pair, self._sides[pair.lacking])):
            return reason
        if baseline.translation and not pair.tasks and _is_untranslated(pair, baseline.translation):
            return "it has no counterpart in the other code base"
        if (role, pair.site.name) in self._discarded:
            return "it overflowed in a step that both loss scalers skipped"
        if role is Role.OPTIMIZER_STATE and source.optimizers != baseline.optimizers:
            return "the optimizers are of different classes"
        if (
            role is Role.COLLECTIVE
            and pair.is_incidental
            and not (self._are_alike and pair.tasks and _is_same_call(pair))
        ):
            return "the runs make different calls"
        is_gap = pair.stored is not None and pair.stored.record.gap is not None
        is_misfit = not is_gap and (pair.trouble or pair.skipped or (pair.shapes and not self._are_alike))
        if is_misfit and (role in FITTED_BY_TRIAL or pair.is_incidental):
            return "its parts could not be put together"
        return ""

    def _why_lacking(self, pair: Pair, lacking: Side) -> str:
        role = pair.role
        if role.traits.extra and role.value not in lacking.facts.phases:
            return "one run did not record this phase"
        is_loss = (
            role is Role.OUTPUT
            and pair.stored
            and any(each.path == pair.leaf and each.size == 1 for each in pair.stored.leaves)
        )
        if lacking.only_infers and (is_loss or role.traits.part in (StepPart.BACKWARD, StepPart.UPDATE)):
            return "only one run trains"
        # A framework that skips an update may never hand the optimizer its tensors.
        if self._are_skipped and role in (Role.GRAD, Role.OPTIMIZER_STATE):
            return "no update used it, as both loss scalers skipped the step"
        # A model may pass its modules other arguments when it is compiled, as transformers does with its masks.
        is_argument = role is Role.INPUT and pair.leaf and any(_is_hidden(pair.site, side) for side in self._sides)
        if is_argument or _is_hidden(pair.site, lacking):
            return "inside torch.compile on one side"
        if role is Role.OPTIMIZER_STATE:
            leaves = [leaf for leaf in (pair.stored.leaves if pair.stored else ()) if pair.leaf in ("", leaf.path)]
            return (
                "only one side has masters, or moments that are still zero"
                if all(map(_says_nothing, leaves))
                else ""
            )
        # What a loss or its terms lead to is missing too, and the last update is another in a shorter run.
        return _ONE_SIDE if pair.is_incidental or role in (Role.LOSS, Role.LOCAL_GRAD, Role.RESULT) else ""
