"""What `easy-debug explain` says of the rules."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator

from easy_debug.analysis.engine.check_rule import CheckRule
from easy_debug.analysis.engine.law_rule import LawRule
from easy_debug.analysis.engine.registry import all_rules, rule_named
from easy_debug.analysis.engine.rule import ANY_ROLE, Rule
from easy_debug.schema.roles import Role

_WIDTH = 100


def _commands(rule: type[Rule]) -> str:
    if not issubclass(rule, CheckRule):
        return "compare"
    return "check and compare --across-ranks" if rule.across_ranks else "check"


def _gives(rule: type[Rule]) -> str:
    return rule.gives or ("a warning" if rule.kind is None else "a finding")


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
    gives = _gives(rule) + ("" if rule.kind is None else f"; of kind {rule.kind.value}")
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


_PAGE_HEAD = """# Rules

<!-- scripts/rules writes this page from the rules. Change a rule's file, and run that. -->

Each finding is made by a rule, whose code stands in brackets after the finding's place. A **finding** gives exit status 1.
A **suspicion** may be meant, and a **warning** only informs; neither changes the status. `easy-debug explain CODE` prints a
rule's entry, for a law with a faulty job and its correct twin. [`--ignore CODE`](reference.md#flags-for-rules) silences it.
"""
_PAGE_PARTS: dict[str, Callable[[type[Rule]], bool]] = {
    "Laws of a training step, in `check`": lambda rule: issubclass(rule, LawRule),
    "Ranks against each other, in `check` and `compare --across-ranks`": lambda rule: "across" in _commands(rule),
    "NaNs, collectives and recomputation, in `check`": lambda rule: issubclass(rule, CheckRule),
    "One side against another, in `compare`": lambda rule: True,
}


def rules_page() -> str:
    """Return docs/rules.md. A rule stands in the first part that takes it."""
    rules, lines = list(all_rules().values()), [_PAGE_HEAD]
    for title, takes in _PAGE_PARTS.items():
        lines.append(f"## {title}\n")
        for rule in filter(takes, rules):
            facts = {"Gives": f"{_gives(rule)}.", "Usual causes": rule.causes, "Ignore it if": rule.ignore_if}
            items = "".join(f"- **{label}:** {text}\n" for label, text in facts.items())
            lines.append(f"### {rule.code}\n\n{rule.summary}\n\n{items}")
        rules = [rule for rule in rules if not takes(rule)]
    return "\n".join(lines)
