"""What `easy-debug explain` says of the rules."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from easy_debug.analysis.engine.check_rule import CheckRule
from easy_debug.analysis.engine.law_rule import LawRule
from easy_debug.analysis.engine.registry import all_rules, rule_named
from easy_debug.analysis.engine.rule import ANY_ROLE, Rule
from easy_debug.analysis.findings.finding import Kind
from easy_debug.schema.roles import Role

_WIDTH = 100


def _commands(rule: type[Rule]) -> str:
    if not issubclass(rule, CheckRule):
        return "compare"
    return "check and compare --across-ranks" if rule.across_ranks else "check"


def _beside(label: str, text: str, indent: int) -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent=label.ljust(indent), subsequent_indent=" " * indent, break_on_hyphens=False
    )


def list_rules() -> str:
    rules = all_rules().values()
    indent = max(len(rule.code) for rule in rules) + 4
    lines = []
    for commands in sorted(set(map(_commands, rules))):
        lines.append(f"Rules of {commands}:")
        lines += [_beside(f"  {rule.code}", rule.summary, indent) for rule in rules if _commands(rule) == commands]
        lines.append("")
    return "\n".join(
        [*lines, "`easy-debug explain CODE` says more of one, and `--ignore CODE[=PATTERN]` silences it."]
    )


def _twins(rule: type[LawRule], indent: int) -> Iterator[str]:
    for label, code in (("Faulty", rule.faulty), ("Correct", rule.correct)):
        yield ""
        yield f"  {label}".ljust(indent) + textwrap.indent(code, " " * indent).lstrip()
    yield ""
    yield _beside(
        "  To run both", f"python distributed/gallery.py {rule.code} [--twin], in the project's folder", indent
    )


def explain_rule(code: str) -> str:
    rule = rule_named(code)
    gives = "a warning" if rule.kind is None else f"a finding of kind {rule.kind.value}"
    if issubclass(rule, LawRule):
        gives = f"{rule.gives}; of kind {Kind.TRAINING.value}"
    phases = (
        "any"
        if rule.roles == ANY_ROLE
        else ", ".join(dict.fromkeys(role.phase for role in Role if role in rule.roles))
    )
    rows = {
        "Usual causes": rule.causes,
        "Ignore it if": rule.ignore_if,
        "Gives": f"{gives}, in {_commands(rule)}",
        "Phases": phases,
        "To silence": f"--ignore {code}"
        + ("" if rule.kind is None else f", or --ignore {code}=PATTERN for some names"),
    }
    indent = max(map(len, rows)) + 4
    return "\n".join(
        [
            _beside(f"{code}:", rule.summary, len(code) + 2),
            "",
            *(_beside(f"  {label}", text, indent) for label, text in rows.items()),
            *(_twins(rule, indent) if issubclass(rule, LawRule) else ()),
        ]
    )
