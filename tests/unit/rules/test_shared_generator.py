from building import build, values

import easy_debug as ed
from easy_debug.schema.events import ModelFacts
from easy_debug.schema.layouts import Axis


def warnings(seed, draws="cpu", **flags):
    def script(process):
        process.event(ModelFacts({Axis.DATA: "0-1"}, draws=draws))
        process.record("rng", "rng", {"cpu": values(8, seed=seed(process.rank))})

    report = ed.check(build(f"run{seed(1)}{draws}", script, world=2, steps=2), **flags)
    assert report.ok
    return report.warnings


def test_equal_generators_are_one_warning_if_the_model_draws_from_them():
    (warning,) = warnings(lambda rank: 0)
    assert warning.startswith("ranks 0-1 have the same generator state (rng) at step 0")
    assert warnings(lambda rank: rank) == warnings(lambda rank: 0, draws=None) == []


def test_the_warning_can_be_silenced():
    assert warnings(lambda rank: 0, ignore="shared-generator") == []
