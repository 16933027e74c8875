"""Which of several differences is blamed."""

import numpy as np
import pytest
from building import build, first, values

import easy_debug as ed
from easy_debug.schema.events import ModelFacts


def blocks(partial_in, last_block="Norm"):
    """Each of two ranks holds either the whole gradient or one term of it."""

    def script(process):
        for block in (2, 1, 0):
            whole, term = values(4, 8, seed=block), values(4, 8, seed=9)
            own = (term if process.rank else whole - term) if block in partial_in and process.world > 1 else whole
            process.record(
                "grad_output", f"layers.{block}.norm", own, owner_type=last_block if block == 2 else "Norm"
            )

    return script


@pytest.mark.parametrize("block", [0, 1, 2])
def test_a_sum_that_one_block_lacks_is_named_there(block):
    report = ed.compare_runs(build("source", blocks({block}), world=2), build("baseline", blocks(())))
    assert (
        first(report)[:3] == ("value-mismatch", f"layers.{block}.norm", 0)
        and "a sum over them is missing" in report.first.message
    )


@pytest.mark.parametrize(
    "script", [blocks({0, 1, 2}), blocks({2}, last_block="Experts")], ids=["all blocks", "another build"]
)
def test_a_partial_sum_by_design_is_no_fault(script):
    assert ed.compare_runs(build("source", script, world=2), build("baseline", blocks(()))).verdict == "close"


def test_in_a_compiled_block_a_nan_is_blamed_on_the_gradient_nearest_to_the_loss():
    def script(process):
        process.event(ModelFacts(hidden=[""]))
        for name in ("first", "middle", "last"):
            process.record("param", name, values(4))
        for name in ("first", "last", "middle"):
            process.record("local_grad", name, values(4) * np.float32(1 if name == "last" else np.nan))

    assert first(ed.check(build("run", script)))[:2] == ("non-finite", "middle")


def losses(own_term=0.0, gradient=1.0):
    def script(process):
        process.event(ModelFacts(phases=["loss"]))
        process.record("loss", "loss", np.array(2 + own_term * process.rank, np.float32))
        process.record(
            "grad_output",
            "head",
            values(4, 8) * np.float32(gradient if process.world > 1 else 1) ** np.arange(8, dtype="f4"),
        )

    return script


def test_losses_that_do_not_add_up_across_layouts_are_blamed_only_if_the_gradients_differ():
    baseline = build("baseline", losses())
    report = ed.compare_runs(build("harmless", losses(0.37), world=2), baseline)
    assert report.verdict == "close" and "do not add up" in report.warnings[0]
    assert ed.compare_runs(build("faulty", losses(0.37, 1.2), world=2), baseline).first.phase == "loss"


def test_an_argument_that_only_the_compiled_model_passes_inside_itself_is_not_missing():
    def calling(hidden, **arguments):
        def script(process):
            process.event(ModelFacts(hidden=hidden))
            process.record("input", "block", {"0": values(4)} | arguments)

        return script

    eager = build("eager", calling([]))
    assert ed.compare_runs(build("compiled", calling([""], mask=values(4))), eager).ok
    assert ed.compare_runs(build("masked", calling([], mask=values(4))), eager).first.leaf == "mask"
