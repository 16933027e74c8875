"""What a first finding must not hide, or blame wrongly."""

import torch
from building import build, values
from training import Loop

import easy_debug as ed


def test_a_flood_of_differences_does_not_hide_the_hang_after_it():
    def step(process):
        for number in range(60):
            process.record("dump", f"w{number}", values(2, seed=process.rank * bool(process.step)))
        is_last = process.step == 39
        process.call("barrier" if is_last and process.rank else "all_reduce", hangs=is_last)

    report = ed.check(build("run", step, world=2, steps=40))
    assert report.first.code == "replica-mismatch" and report.findings[-1].code == "collective-mismatch"
    assert len(report.findings) <= 1000 and "later: ranks 0-1 disagree on the call" in str(report)


def test_epochs_with_the_same_batches_are_said_and_are_no_suspicion():
    cycling = Loop(steps=12, batch=lambda step, micro=0: torch.from_numpy(values(6, 8, seed=step % 4))).check()
    assert cycling.ok and not cycling.suspicions
    assert "no batch was new after step 3: a rank saw 4 different ones in 12 steps" in str(cycling)
    assert "no batch was new" not in str(Loop(steps=12).check())


class Grouped(Loop):
    level, slow = "tensor", 1

    def make_optimizer(self):
        weights = self.weights
        return torch.optim.AdamW(
            [{"params": weights[: self.slow], "lr": 0.003}, {"params": weights[self.slow :]}], 0.01
        )


def test_a_weight_in_another_group_blames_neither_sides_optimizer():
    message = ed.compare_runs(Grouped(slow=3).record(), Grouped().record()).first.message
    assert "is it in another parameter group?" in message and "does not" not in message
