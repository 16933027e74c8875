"""The order of findings, and what --ignore and explain do for all rules."""

import itertools
import random
import string

import numpy as np
import pytest
from building import build, first, values
from launching import PROJECT
from recording import cli

import easy_debug as ed
from easy_debug.analysis.engine.registry import all_rules
from easy_debug.analysis.findings.evidence import Evidence
from easy_debug.analysis.findings.finding import Finding, Kind
from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.analysis.findings.position import Position
from easy_debug.analysis.findings.rank_and_ignore import MAX_FINDINGS, Ranking
from easy_debug.analysis.options import Options
from easy_debug.report.wording import dispatch
from easy_debug.schema.events import Unrecorded
from easy_debug.schema.layouts import Replicated
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role

RULES = list(all_rules().values())
# Users' scripts name these. A code may be added, and none may change.
RELEASED = """
    collective-mismatch crossed-collectives dtype-mismatch duplicate-batch duplicate-value hang missing-on-rank
    missing-value non-finite rank-failed recompute-mismatch replica-mismatch shape-mismatch shared-generator
    straggler unreceived-send value-mismatch wrong-collective-result
    changed-outside-step clipped-while-scaled dead-layer lost-gradient no-gradient not-optimized optimizer-state-lost
    repeated-batch spike stale-gradient stale-master trained-in-eval-mode uneven-gradient-scale unexplained-gradient
    unreduced-gradient update-rounded-away wrong-update
"""


def test_the_earliest_findings_are_kept_in_whatever_order_they_come():
    outcome, steps = Outcome(), list(range(5 * MAX_FINDINGS))
    ranking = Ranking(Options(), outcome)
    random.Random(0).shuffle(steps)
    for step in steps:
        ranking.add(Finding("a", Kind.VALUE, Position.at(step), Site(Role.DUMP, "x"), step=step))
    ranking.settle({"a": ()})
    assert [finding.step for finding in outcome.findings] == list(range(MAX_FINDINGS))
    assert outcome.total_findings == len(steps)


FAULTS = {
    "non-finite": lambda process: process.record("output", "a", values(4) * (np.nan if process.rank else 1)),
    "replica-mismatch": lambda process: process.record(
        "dump", "b", values(4, seed=process.rank), layout=Replicated()
    ),
    "recompute-mismatch": lambda process: [
        process.record(phase, "c", values(4, seed=len(phase))) for phase in ("output", "recompute")
    ],
}


@pytest.mark.parametrize("codes", list(itertools.permutations(FAULTS)), ids=" ".join)
def test_findings_of_different_rules_come_in_the_order_of_execution(codes):
    run = build("run", lambda process: [FAULTS[code](process) for code in codes], world=2)
    assert tuple(finding.code for finding in ed.check(run).findings) == codes


@pytest.mark.parametrize(("code", "name"), list(zip(FAULTS, "abc")))
def test_filters_and_ignore_treat_every_rule_alike(code, name):
    run = build("run", lambda process: [fault(process) for fault in FAULTS.values()], world=2)
    others = [other for other in FAULTS if other != code]
    for flags in (
        {"exclude": f"^{name}$"},
        {"ignore": code},
        {"ignore": [f"{code}=^{name}$"]},
        {"ignore": {code: name}},
    ):
        assert [finding.code for finding in ed.check(run, **flags).findings] == others
    assert [finding.code for finding in ed.check(run, include=f"^{name}$").findings] == [code]
    assert len(ed.check(run, ignore=f"{code}=other").findings) == 3


def test_a_nan_comes_before_the_disagreement_that_it_is():
    def script(process):
        process.record("dump", "x", values(4) * (np.nan if process.rank else 1), layout=Replicated())

    assert first(ed.check(build("run", script, world=2))) == ("non-finite", "x", 0, [1])


def test_a_run_with_silenced_findings_passes_but_is_never_identical():
    ran = cli("check", build("run", FAULTS["replica-mismatch"], world=2), "--ignore", "replica-mismatch", "--json")
    assert (ran.status, ran.json["verdict"]) == (0, "close")
    assert ran.json["notes"] == ["--ignore silenced 1 finding of replica-mismatch"]


def test_the_code_is_in_the_text_and_the_json():
    run = build("run", FAULTS["non-finite"], world=2)
    assert (
        "[non-finite]" in cli("check", run).out
        and cli("check", run, "--json").json["first"]["code"] == "non-finite"
    )


@pytest.mark.parametrize(
    "words", [("check", "run", "--ignore"), ("compare", "run", "run", "--ignore"), ("explain",)]
)
def test_an_unknown_code_is_refused_with_a_suggestion(words):
    build("run", FAULTS["non-finite"])
    ran = cli(*words, "nonfinite")
    assert ran.status == 2 and "Did you mean 'non-finite'" in ran.err


@pytest.mark.parametrize(("steps", "passes"), [(None, False), ((0, 3), False), ((1, 1), True)])
def test_what_the_job_could_not_record_rules_out_a_pass_in_its_steps(steps, passes):
    def script(process):
        process.record("dump", "x", 1)
        process.event(Unrecorded("the model Net", "a reason", steps))

    run = build("run", script, world=2)
    for report in (ed.check(run, steps=0), ed.compare_ranks(run, steps=0), ed.compare_runs(run, run, steps=0)):
        assert report.ok == passes
    assert ed.check(run).warnings == ["the model Net could not be recorded on ranks 0-1 of run: a reason"]


def test_no_released_code_has_gone():
    assert set(RELEASED.split()) <= set(all_rules())


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.code)
def test_a_rule_has_its_file_its_test_and_its_explanation(rule):
    stem = rule.code.replace("-", "_")
    assert rule.__module__.endswith(f".{stem}") and (PROJECT / f"tests/unit/rules/test_{stem}.py").exists()
    assert {*rule.follows_from, *rule.finishes_after} <= set(all_rules())
    fields = {name for _, name, _, _ in string.Formatter().parse(rule.headline)}
    assert fields <= {"place", "name", "ranks", "step", "where", None}
    explained = " ".join(cli("explain", rule.code).out.split())
    assert all(text in explained for text in (rule.summary, rule.causes, rule.ignore_if))
    assert f"\n  {rule.code} " in cli("explain").out


@pytest.mark.parametrize("kind", Evidence.__subclasses__(), ids=lambda kind: kind.__name__)
def test_every_kind_of_evidence_has_words(kind):
    assert kind in {*dispatch.lines.registry, *dispatch.headline.registry}
