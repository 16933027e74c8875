"""All rules, found by looking into their folder, and what is done with them after the last step."""

from __future__ import annotations

import functools
import graphlib
from collections import Counter
from collections.abc import Sequence

from easy_debug.analysis.engine.rule import Rule
from easy_debug.analysis.findings.outcome import Checked, Outcome, Status
from easy_debug.analysis.findings.rank_and_ignore import Ranking
from easy_debug.analysis.measuring.difference_evidence import INSPECTED
from easy_debug.analysis.options import Options
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.plugins import classes_in
from easy_debug.base.text import suggestion


@functools.cache
def all_rules() -> dict[str, type[Rule]]:
    rules: dict[str, type[Rule]] = {}
    for rule in classes_in("easy_debug.analysis.rules", Rule):
        assert rule.code not in rules, f"two rules have the code {rule.code}"
        rules[rule.code] = rule
    for rule in rules.values():
        unknown = {*rule.follows_from, *rule.finishes_after} - rules.keys()
        assert not unknown, f"{rule.code} refers to rules that do not exist: {unknown}"
    return rules


def rule_named(code: str) -> type[Rule]:
    rules = all_rules()
    if code not in rules:
        raise EasyDebugError(
            f"there is no rule {code!r}.{suggestion(str(code), rules)} `easy-debug explain` lists them."
        )
    return rules[code]


def refuse_unknown_codes(options: Options) -> None:
    for code, _ in options.ignored:
        rule_named(code)


def _checked(rule: Rule, ranking: Ranking) -> Checked:
    if ranking.count(rule.code) or ranking.suspects(rule.code) or (rule.kind is None and rule.has_warned):
        return Checked(rule.code, Status.FAILED)
    reason = rule.why_skipped()
    return Checked(rule.code, Status.SKIPPED if reason else Status.PASSED, reason, rule.can_apply())


def conclude(rules: Sequence[Rule], ranking: Ranking, outcome: Outcome) -> None:
    """Let the rules finish, rank their findings into the outcome, and have the first ones elaborated."""
    by_code = {rule.code: rule for rule in rules}
    for code in graphlib.TopologicalSorter({rule.code: rule.finishes_after for rule in rules}).static_order():
        if code in by_code:
            by_code[code].finish()
    ranking.settle({code: rule.follows_from for code, rule in all_rules().items()})
    outcome.checks = [_checked(rule, ranking) for rule in rules]
    seen: Counter[str] = Counter()
    for finding in outcome.findings:
        seen[finding.code] += 1
        if finding.code in by_code and seen[finding.code] <= INSPECTED:
            by_code[finding.code].elaborate(finding)


def report_filters(options: Options, outcome: Outcome) -> None:
    """Call it when the filters have met all names."""
    outcome.filters = options.in_force
    if message := options.why_no_name_passed():
        outcome.cannot_judge(message)
    if options.excluded_nothing:
        outcome.notes.append(f"{options.flag('exclude')} left nothing out")
