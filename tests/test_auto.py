"""Level auto: what each step has, the laws on parameters that take turns, and thinning."""

import contextlib
import errno
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from recording import cli, numbers, record, recording, train
from torch import nn
from training import Loop, said

import easy_debug as ed
from easy_debug import easy_dump
from easy_debug.capture.probes.turns import Turns
from easy_debug.capture.recording import schedule
from easy_debug.capture.recording.background import Background
from easy_debug.capture.recording.drafts import Drafter, Value
from easy_debug.capture.recording.recorder import Recorder
from easy_debug.capture.recording.write_queue import WriteQueue
from easy_debug.config import Settings
from easy_debug.schema.layouts import FlatShard
from easy_debug.schema.levels import Level
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.store.runs import detail
from easy_debug.store.runs.step_reader import StepReader
from easy_debug.store.runs.writer import Writer

AT = 15


class Auto(Loop):
    """It has enough parameters for each to rest most of the time."""

    level, steps = "auto", 24

    def build(self):
        torch.manual_seed(0)
        layers = [part for _ in range(12) for part in (nn.Linear(8, 8), nn.LayerNorm(8))]
        return nn.Sequential(*layers, nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 4))

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), 1e-3)


def levels(run, step, phase):
    return [each.line.get("level", "tensor") for each in ed.open_run(run).records(step=step, phase=phase)]


def test_two_steps_are_whole_each_hundredth_has_all_fingerprints_and_the_others_little(each_device):
    class Resumed(Auto):
        def before(self, step):
            ed.set_step(96 + step)
            self.paths.append(easy_dump(numbers(3), "x"))

    job = Resumed(steps=6, paths=[])
    run, count = job.record(), len(job.weights)
    assert levels(run, 97, "param") == ["tensor"] * count and levels(run, 100, "param") == ["fingerprint"] * count
    assert 0 < len(levels(run, 99, "param")) < count / 3 and not levels(run, 99, "output")
    assert [path is not None for path in job.paths] == [True] * 2 + [False] * 4 and levels(run, 99, "dump")
    report = ed.verify(run, Auto().build(), dtype="float64")
    assert report.ok and "steps 96-97" in str(report) and not any("whole" in each for each in report.warnings)


@pytest.mark.parametrize("limit", ["MOST_WEIGHT_BYTES", "_MOST_STEP_BYTES"])
def test_a_large_model_or_step_is_not_written_whole(monkeypatch, limit):
    monkeypatch.setattr(schedule, limit, 3000)
    run = Auto(steps=3).record()
    assert sum(path.stat().st_size for path in run.glob("step_*")) <= 3000 and ed.check(run).ok
    assert set(levels(run, 1, "param")) == {"fingerprint"}


def test_a_dump_that_has_returned_is_on_disk(gpu):
    model = Auto().build()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with recording("run", level="auto") as run, ed.watch(model, optimizer):
        train(model, optimizer, 4)
        easy_dump(numbers(5), "x")
        assert ed.open_run(run).records(name="x")[0].stats["norm"] == pytest.approx(numbers(5).norm().item())


def test_a_step_waits_for_the_device_once_and_is_written_by_another_thread(gpu, monkeypatch):
    threads, write = set(), Writer.record
    monkeypatch.setattr(Writer, "record", lambda *args: (threads.add(threading.current_thread()), write(*args)))

    class Counted(Auto):
        def before(self, step):
            self.waits.append(gpu.waits)
            self.threads = set(threads)

    job = Counted(steps=9, waits=[])
    assert ed.check(job.record()).ok and job.waits == list(range(9))
    assert [thread.name for thread in job.threads] == ["easy-debug-writer"]


def test_the_queue_is_bounded_and_passes_an_error_on():
    background, go, submitted = Background(), threading.Event(), []

    def submit_many():
        for number in range(20):
            background.wait_for_room()
            background.submit(go.wait)
            submitted.append(number)

    thread = threading.Thread(target=submit_many)
    thread.start()
    thread.join(0.1)
    assert len(submitted) < 10
    go.set()
    thread.join()
    with pytest.raises(ZeroDivisionError):
        background.submit(lambda: 1 / 0)
        background.drain()
    background.stop()


@given(st.integers(1, 500), st.text(max_size=12))
def test_each_name_is_visited_twice_in_a_row_in_each_round(parameters, name):
    turns, visits = Turns(), ""
    turns.fit(parameters)
    for _ in range(34):
        visits += "x" if turns.visits(name) else "."
        turns.advance()
    assert ".x." not in visits and "." * 15 not in visits


class Stale(Auto):
    def clear(self, step):
        if step < AT - 1:
            super().clear(step)


class Lost(Auto):
    def backward(self, step):
        self.loss(step).backward()
        if step >= AT:
            self.optimizer.zero_grad()
        self.loss(step, 1).backward()


class Edited(Auto):
    def before(self, step):
        for weight in self.weights if step == AT else ():
            weight.data.mul_(0.9)


class Reset(Auto):
    def before(self, step):
        if step == AT:
            self.optimizer.state.clear()


class Decayed(Auto):
    def before(self, step):
        for state in self.optimizer.state.values() if step == AT else ():
            state["exp_avg"].mul_(0.5)


class LeftInEval(Auto):
    def before(self, step):
        self.model.train(step < AT)


class Repeats(Auto):
    def batch(self, step, micro=0):
        return super().batch(1 if step == AT else step, micro)


class Spikes(Auto):
    def before(self, step):
        if step == AT:
            self.model[23].register_forward_hook(lambda module, args, output: output * 100, prepend=True)


class Dies(Auto):
    def before(self, step):
        if step == AT:
            self.model[24].register_forward_hook(lambda module, args, output: output * 0, prepend=True)


class Halved(Auto):
    def make_optimizer(self):
        optimizer = super().make_optimizer()
        optimizer.register_step_pre_hook(lambda *_: self.pre())
        optimizer.register_step_post_hook(lambda *_: self.post())
        return optimizer

    def before(self, step):
        self.step = step

    def pre(self):
        self.starts = [weight.detach().clone() for weight in self.weights]

    def post(self):
        for weight, start in zip(self.weights, self.starts) if self.step >= AT else ():
            weight.data.lerp_(start, 0.5)


@pytest.mark.parametrize(
    ("job", "code", "name"),
    [
        (Stale, "stale-gradient", None),
        (Lost, "lost-gradient", None),
        (Edited, "changed-outside-step", None),
        (Reset, "optimizer-state-lost", None),
        (Decayed, "wrong-update", None),
        (Halved, "wrong-update", None),
        (LeftInEval, "trained-in-eval-mode", "25"),
        (Repeats, "repeated-batch", ""),
        (Spikes, "spike", "23"),
        (Dies, "dead-layer", "24"),
    ],
)
def test_a_law_that_breaks_between_two_full_steps_is_found_at_its_step(job, code, name):
    found = {code: (found_name, step) for _, code, found_name, step in said(job(steps=AT + 4).check())}
    assert code in found and found[code][1] == AT and name in (None, found[code][0]), found


class Accumulates(Auto):
    """It numbers the micro-batches as steps, and clips each layer by itself."""

    def before(self, step):
        ed.set_step(step)

    def update(self, step):
        if step % 3 == 2:
            for layer in self.model[:24]:
                nn.utils.clip_grad_norm_(layer.parameters(), 0.01)
            self.optimizer.step()

    def clear(self, step):
        if step % 3 == 2:
            super().clear(step)


@pytest.mark.parametrize("job", [Auto, Accumulates])
def test_a_correct_job_is_quiet_and_the_laws_have_judged_it(each_device, job):
    report = job().check()
    assert report.ok and said(report) == [] and "in 22 steps the parameters were checked in turn" in str(report)
    passed = {check["code"] for check in report.checks if check["status"] == "passed"}
    assert {"stale-gradient", "wrong-update", "changed-outside-step", "spike", "dead-layer"} <= passed


def test_replicas_that_part_between_two_full_steps_are_found_at_their_step():
    class Parts(Auto):
        world = 2

        def batch(self, step, micro=0):
            return numbers(6, 8, seed=step)

        def before(self, step):
            self.optimizer.param_groups[0]["eps"] = 1.0 if self.rank and step == 5 else 1e-8

    report = Parts(steps=8).check(exclude="^optimizer$")
    assert (report.first.code, report.first.phase, report.first.step) == ("replica-mismatch", "param", 6)


def test_compare_takes_what_both_runs_have_and_says_so():
    class Other(Auto):
        def batch(self, step, micro=0):
            return super().batch(step, step == 5)

    run = Auto(steps=8).record()
    for level in ("auto", "fingerprint", "tensor"):
        report = ed.compare_runs(run, Auto(steps=8, level=level).record())
        assert report.ok and "in 6 steps, only the batch, the loss" in str(report) and not report.warnings
        assert level == "fingerprint" or report.verdict == "identical"
    first = ed.compare_runs(Other(steps=8).record(), run).first
    assert (first.phase, first.step) == ("input", 5)


def test_later_losses_are_judged_while_runs_are_identical_and_else_pass_only_within_rounding():
    class Scaled(Auto):
        steps, noise, factor = 8, 0.0, 1.0

        def loss(self, step, micro=0):
            return super().loss(step) * (1 + self.noise) * (self.factor if step >= 5 else 1)

    baseline = Scaled().record()
    first = ed.compare_runs(Scaled(factor=1.02).record(), baseline).first
    assert (first.phase, first.step) == ("loss", 5)
    assert ed.compare_runs(Scaled(noise=3e-7).record(), baseline).verdict == "close"
    for level in ("tensor", "fingerprint"):
        assert ed.compare_runs(Scaled(factor=1.02, level=level).record(), baseline).first.step == 5
    off = Scaled(noise=3e-7, factor=1.02).record()
    report = ed.compare_runs(off, baseline, steps="0-6")
    assert report.verdict == "inconclusive" and "loss is off by 0.02 at step 5" in str(report)
    assert ed.compare_runs(off, baseline, steps="0-6", tolerance={"^loss$": 0.05}).ok
    assert ed.compare_runs(off, baseline, steps="0-6", tolerance={"^loss$": 0.01}).first.step == 5


def test_a_loss_that_could_not_be_judged_hides_no_later_fault(monkeypatch):
    monkeypatch.setattr(schedule, "_FULL_EVERY", 6)

    class Blips(Auto):
        steps, is_wrong = 7, False

        def before(self, step):
            if self.is_wrong and step == 6:
                self.model[3].register_forward_hook(lambda module, args, output: output * 3, prepend=True)

        def loss(self, step, micro=0):
            return super().loss(step) * (1 + 3e-7 * self.is_wrong) + 0.01 * (self.is_wrong and step == 4)

    first = ed.compare_runs(Blips(is_wrong=True).record(), Blips().record()).first
    assert (first.name, first.step) == ("3", 6)


def test_another_batch_is_no_pass_after_rounding():
    class Rounds(Auto):
        steps, noise, factor = 8, 0.0, 1.0

        def batch(self, step, micro=0):
            return super().batch(step, micro) * (self.factor if step == 5 else 1)

        def loss(self, step, micro=0):
            return super().loss(step) * (1 + self.noise)

    first = ed.compare_runs(Rounds(noise=3e-7, factor=1.02).record(), Rounds().record()).first
    assert (first.phase, first.step) == ("input", 5)


def test_weights_that_drift_unseen_are_no_fault_and_no_pass(monkeypatch):
    monkeypatch.setattr(schedule, "_FULL_EVERY", 4)

    class Drifts(Auto):
        steps, noise, moved = 5, 0.0, 0.0

        def loss(self, step, micro=0):
            return super().loss(step) * (1 + self.noise)

        def before(self, step):
            self.weights[0].data.mul_(1 + self.moved * (step == 3))

    baseline = Drifts().record()
    assert ed.compare_runs(Drifts(moved=0.01).record(), baseline).verdict == "different"
    assert ed.compare_runs(Drifts(noise=3e-7).record(), baseline).verdict == "close"
    assert ed.compare_runs(Drifts(noise=3e-7, moved=0.01).record(), baseline).verdict == "inconclusive"


@pytest.fixture
def short(monkeypatch):
    """Three steps last, and six to eight are recent."""
    monkeypatch.setattr(schedule, "LASTING_STEPS", 3)
    monkeypatch.setattr(detail, "STEPS_IN_A_FILE", 2)


def test_old_steps_are_thinned_and_recent_ones_are_judged_as_they_were(short):
    class Late(Stale):
        def clear(self, step):
            if step < 27:
                Auto.clear(self, step)

    short_run, run = Auto(steps=15).record(), Auto(steps=31).record()
    assert len(list(run.glob("detail-*"))) == 4
    growth = sum(path.stat().st_size for path in run.glob("index-*")) - sum(
        path.stat().st_size for path in short_run.glob("index-*")
    )
    assert growth / 16 < 3000
    report = ed.check(run)
    assert (
        report.ok and said(report) == [] and "of steps 3-22 only norms, batches and losses are left" in str(report)
    )
    assert said(Late(steps=31).check())[0][1::2] == ("stale-gradient", 28)
    assert ("suspicion", "spike", "23", AT) in said(Spikes(steps=31).check())
    assert cli("merge", run, "-o", "merged").status == 0 and str(ed.check("merged")) == str(report)
    assert ed.compare_runs(run, short_run, steps="0-14").ok


@pytest.mark.parametrize(
    "harm", [Path.unlink, lambda path: path.write_bytes(path.read_bytes().replace(b"1", b"2"))]
)
def test_a_recent_steps_file_that_is_lost_or_changed_is_no_pass(short, harm):
    run = Auto(steps=6).record()
    harm(min(run.glob("detail-*")))
    assert ed.check(run).verdict == "inconclusive"


def test_a_step_that_one_rank_has_thinned_is_thinned_on_all(short):
    def job(rank):
        Auto(steps=14 if rank else 11)._train(0)

    run = record("run", job, world=2, level="auto")
    report = ed.check(run, steps="0-10")
    assert report.ok and "of steps 3-6 only" in str(report)


def test_a_killed_jobs_lost_file_is_not_taken_for_thinned(short):
    run = Auto(steps=6).record()
    (index,) = run.glob("index-*")
    index.write_bytes(b"".join(index.read_bytes().splitlines(True)[:-1]))
    min(run.glob("detail-*")).unlink()
    assert any("is missing" in each for each in ed.check(run).warnings)


def test_a_file_that_a_live_job_thins_while_it_is_read_is_no_damage(short):
    class Read(Auto):
        def before(self, step):
            if step == 10:
                ed.flush()
                self.early = ed.open_run(str(Path("logs", f"run{Loop.runs}")))

    job = Read(steps=16)
    job.record()
    writers = list(StepReader(job.early, [3]).read(3))
    assert all(record.thinned for record in writers[0][1]) and not writers[0][0].damage


def test_a_step_whose_records_find_the_disk_full_is_no_pass_even_among_several(short, monkeypatch):
    extend = Writer._extend

    def fail_once(self, name, parts):
        if self._detail.step == 4:
            raise OSError(errno.ENOSPC, "No space left on device")
        return extend(self, name, parts)

    monkeypatch.setattr(Writer, "_extend", fail_once)
    monkeypatch.setattr(WriteQueue, "write_behind", lambda self: None)
    with pytest.warns(match="No space"):
        run = record("run", Auto(steps=7)._train, level="auto")
    assert ed.check(run, steps=4).verdict == "inconclusive" and ed.check(run, steps=5).ok


def test_records_whose_writing_the_user_broke_off_are_no_pass(monkeypatch):
    class Interrupted(Auto):
        def between(self, step):
            with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
                patch.setattr(WriteQueue, "_write_here", mock.Mock(side_effect=KeyboardInterrupt))
                if step == 3:
                    ed.flush()

    assert "their writing was broken off" in str(Interrupted(steps=6).check())


def test_a_finaliser_may_dump_on_the_writing_thread_while_the_job_waits_for_it(monkeypatch):
    write = Recorder.write_batch

    def as_a_finaliser_would(self, drafts):
        if self.queue.is_own_thread and drafts[0].record.step == 3:
            time.sleep(0.1)
            easy_dump(numbers(3), "x", training_step=3)
        write(self, drafts)

    monkeypatch.setattr(Recorder, "write_batch", as_a_finaliser_would)
    assert len(ed.open_run(Auto(steps=4).record()).records(name="x")) == 1


def test_a_dump_is_sketched_anew_however_like_the_last_one_it_looks():
    value = torch.ones(200, 200)
    value[0, 1] = 2
    with recording("run", level="fingerprint") as run:
        easy_dump(value, "x")
        value.data[0, 1:3] = torch.tensor([1, 2])
        easy_dump(value, "x")
    assert len({each.line["leaves"][0]["sketch"] for each in ed.open_run(run).records(name="x")}) == 2


def test_gradients_that_the_job_throws_away_for_a_nan_are_still_found_once_thinned(short):
    class Skips(Auto):
        def backward(self, step):
            if step == 6:
                with self.model[24].register_full_backward_hook(lambda module, back, _: (back[0] * torch.nan,)):
                    self.loss(step, 1).backward()
                self.optimizer.zero_grad()
            super().backward(step)

    report = Skips(steps=20).check()
    assert "of steps 3-12 only" in str(report) and (report.first.code, report.first.step) == ("non-finite", 6)


def test_moments_have_one_kind_of_digest_whichever_way_they_are_summarised():
    def digest_of(offset):
        moment = Value("exp_avg", numbers(8), FlatShard(shape=(4, 8), offset=offset))
        record = Record(step=0, role=Role.OPTIMIZER_STATE, name="w", level=Level.FINGERPRINT, leaves=[])
        return Drafter().draft(record, [moment], True, Settings()).record.leaves[0].digest

    # The second begins in the middle of a row.
    assert digest_of(0) == digest_of(3) is not None


def test_an_activation_that_could_not_be_recorded_rules_out_a_pass(monkeypatch):
    add = Drafter._add

    def fail(self, draft, value, exact):
        if draft.record.role is Role.GRAD_OUTPUT and draft.record.name == "1":
            raise RuntimeError("no such kernel")
        add(self, draft, value, exact)

    monkeypatch.setattr(Drafter, "_add", fail)
    with pytest.warns(match="no such kernel"):
        report = ed.check(record("run", Loop()._train, level="fingerprint"))
    assert report.verdict == "inconclusive" and "grad_output of 1 was not recorded" in str(report)
