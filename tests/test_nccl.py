"""The log of collectives and its rules, against the model of NCCL."""

import inspect

import pytest
from building import is_quiet
from hypothesis import given, settings
from hypothesis import strategies as st
from nccl_model import Failure, Job
from recording import needs_torch

A, B = (0, 1, "a"), (0, 1, "b")


@pytest.fixture(autouse=True)
def the_torch_that_is_modelled():
    needs_torch("2.13")


def blame(report):
    assert report.first is not None, str(report)
    return report.first.cause, report.first.ranks


def line_with(text, function):
    lines, first = inspect.getsourcelines(function)
    return f"test_nccl.py:{first + next(at for at, line in enumerate(lines) if text in line)}"


def crossing(is_faulty, is_async=False, then=lambda gpu: gpu.item()):
    def script(gpu):
        gpu.all_reduce()
        for group in () if gpu.rank == 2 else (B, A) if is_faulty and gpu.rank else (A, B):
            work = gpu.all_reduce(group, is_async=is_async)
            if is_async:
                gpu.wait(work)
        gpu.all_reduce()
        then(gpu)

    return script


def with_absent(rank, how=lambda gpu: gpu.sleep(1000)):
    def script(gpu):
        for step in range(4):
            if (gpu.rank, step) == (rank, 1):
                how(gpu)
            gpu.compute(0.01)
            gpu.all_reduce()
        gpu.item()

    return script


@pytest.mark.parametrize("is_async", [False, True])
def test_a_cycle_across_groups_is_found_though_the_cpus_ran_on(is_async):
    job = Job(crossing(True, is_async), 3, [A, B], snapshots=[1.0, 3.0])
    assert job.check(at=1.0).findings == []
    assert blame(job.check(at=3.0)) == blame(job.check()) == ("cycle", [0, 1])
    assert is_quiet(Job(crossing(False, is_async), 3, [A, B]).check())


def test_a_cycle_is_found_through_streams_that_wait_for_each_other():
    def script(gpu):
        for group in (B, A) if gpu.rank else (A, B):
            with gpu.side_stream():
                gpu.all_reduce(group)
        gpu.item()

    assert blame(Job(script, 2, [A, B]).check()) == ("cycle", [0, 1])


def test_groups_may_cross_where_nothing_orders_them():
    def script(gpu):
        for work in [gpu.all_reduce(group, is_async=True) for group in ((B, A) if gpu.rank else (A, B))]:
            gpu.wait(work)
        gpu.item()

    assert is_quiet(Job(script, 2, [A, B]).check())


def test_a_script_that_ends_before_its_devices_passes_only_if_they_get_through():
    assert blame(Job(crossing(True, then=lambda gpu: None), 3, [A, B]).check()) == ("cycle", [0, 1])
    assert is_quiet(Job(crossing(False, then=lambda gpu: None), 3, [A, B]).check())

    def slow(gpu):
        gpu.compute(5.0 * gpu.rank)
        gpu.all_reduce()

    report = Job(slow).check()
    assert report.findings == [] and report.verdict == "inconclusive" and "ended before" in report.warnings[0]


def exchange(sends_first):
    def script(gpu):
        for call in (gpu.isend, gpu.irecv) if sends_first(gpu.rank) else (gpu.irecv, gpu.isend):
            call(1 - gpu.rank)
        gpu.sleep(4.0)

    return script


def test_two_ranks_that_both_send_first_are_a_cycle():
    assert blame(Job(exchange(lambda rank: True)).check()) == ("cycle", [0, 1])
    assert is_quiet(Job(exchange(lambda rank: rank == 0)).check())


def test_an_early_receive_holds_up_the_group_only_after_eager_initialisation():
    def script(gpu):
        if gpu.rank == 0:
            gpu.irecv(1)
        gpu.all_reduce()
        if gpu.rank == 1:
            gpu.isend(0)
        gpu.item()

    assert blame(Job(script, is_eager=True).check()) == ("cycle", [0, 1])
    assert is_quiet(Job(script).check())


def test_an_absent_rank_is_named_whether_its_cpu_or_its_device_is_stuck():
    assert blame(Job(with_absent(2), 3).check()) == ("absent", [2])
    report = Job(with_absent(2, lambda gpu: gpu.compute(1000)), 3).check()
    assert blame(report) == ("absent", [2]) and "its device has not come to it" in report.first.message
    assert is_quiet(Job(with_absent(None), 3).check())


def test_a_rank_that_raised_is_named():
    def fail(gpu):
        raise Failure("a bad sample")

    report = Job(with_absent(1, fail), 3).check()
    assert (*blame(report), report.first.source) == ("exception", [1], line_with("raise", fail))


@pytest.mark.parametrize(
    ("odd_call", "cause"),
    [(lambda gpu: gpu.all_reduce(size=2000), "mismatch"), (lambda gpu: gpu.all_reduce(), "crossed_lines")],
)
def test_the_rank_with_the_odd_call_is_named(odd_call, cause):
    def script(gpu):
        for step in range(2):
            odd_call(gpu) if (gpu.rank, step) == (1, 1) else (lambda: gpu.all_reduce())()
        gpu.item()

    assert blame(Job(script, 3).check()) == (cause, [1])


def test_a_send_that_nobody_receives_names_both_ends():
    def script(gpu):
        if gpu.rank == 1:
            gpu.wait(gpu.isend(2))
        gpu.all_reduce()
        gpu.item()

    assert blame(Job(script, 3).check()) == ("unmatched", [1, 2])


@pytest.mark.parametrize("is_async", [False, True])
def test_a_wrong_result_is_found_on_the_rank_that_got_it(is_async):
    def job(error):
        def script(gpu):
            work = gpu.all_reduce(size=4, is_async=is_async, error=error * (gpu.rank == 1))
            if is_async:
                gpu.wait(work)

        return Job(script, 3).check()

    assert blame(job(1.0)) == ("wrong_result", [1]) and is_quiet(job(0.0))


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_call_that_timed_out_is_not_taken_for_done(is_old, is_async):
    def script(gpu):
        gpu.sleep(1000 * (gpu.rank == 1))
        work = gpu.all_reduce(is_async=is_async)
        if is_async:
            gpu.wait(work)
        gpu.item()

    assert blame(Job(script, timeout=3.0, is_old=is_old).check()) == ("absent", [1])


@pytest.mark.parametrize("is_old", [False, True])
def test_a_cycle_is_still_found_after_the_abort_has_let_everything_end(is_old):
    assert blame(Job(crossing(True), 3, [A, B], timeout=3.0, is_old=is_old).check()) == ("cycle", [0, 1])
    assert is_quiet(Job(crossing(False), 3, [A, B], timeout=3.0, is_old=is_old).check())


def test_a_rank_that_came_after_the_time_out_rules_out_a_pass():
    report = Job(with_absent(1, lambda gpu: gpu.sleep(4.0)), timeout=3.0, until=20.0).check()
    assert not report.ok and "timed out or was aborted on rank 0" in str(report)


def test_a_call_that_the_job_aborts_is_not_taken_for_done():
    def job(is_late):
        def script(gpu):
            gpu.compute(1000 * (is_late and gpu.rank))
            gpu.all_reduce()
            gpu.sleep(0.01)
            gpu.abort()

        return Job(script).check()

    assert not job(is_late=True).ok and is_quiet(job(is_late=False))


def test_a_call_that_all_ranks_have_refused_holds_up_nothing():
    def script(gpu):
        gpu.refused_call()
        gpu.all_reduce()
        gpu.item()

    assert is_quiet(Job(script).check())


def pipeline(stuck):
    def script(gpu):
        neighbours = [peer for peer in (gpu.rank - 1, gpu.rank + 1) if 0 <= peer < gpu.world]
        for step in range(4):
            gpu.sleep(1000 * ((gpu.rank, step) == (stuck, 1)))
            gpu.wait(gpu.batch(send=neighbours, receive=neighbours))
            gpu.compute(0.01)
        gpu.all_reduce()
        gpu.item()

    return script


@pytest.mark.parametrize("stuck", [0, 2])
def test_the_stuck_stage_of_a_pipeline_is_named_and_not_its_victims(stuck):
    assert blame(Job(pipeline(stuck), 4).check()) == ("absent", [stuck])


def test_a_pipeline_that_flows_is_quiet():
    assert is_quiet(Job(pipeline(None), 4).check())


def test_a_coalesced_collective_ends_with_its_batch_and_not_with_its_own_work():
    def script(gpu):
        gpu.sleep(1000 * gpu.rank)
        gpu.wait(gpu.coalesced_broadcast())
        gpu.item()

    assert blame(Job(script).check()) == ("absent", [1])


def test_tags_are_ignored_and_a_send_too_many_is_not():
    def job(receives):
        def script(gpu):
            for tag in range(receives if gpu.rank else 2):
                gpu.wait(gpu.irecv(0, tag=7) if gpu.rank else gpu.isend(1, tag=tag))
            gpu.item()

        return Job(script).check()

    assert is_quiet(job(receives=2)) and blame(job(receives=1)) == ("unmatched", [0, 1])


def test_a_straggler_is_the_slow_device_and_not_the_cpu_that_waits_for_its_own():
    def job(slow):
        def script(gpu):
            for _ in range(10):
                gpu.compute(0.2 if gpu.rank == slow else 0.1)
                if gpu.rank == 0:
                    gpu.item()
                gpu.all_reduce()
            gpu.item()

        return Job(script, 3).check()

    assert is_quiet(job(slow=None))
    (warning,) = job(slow=2).warnings
    assert warning.startswith("rank 2 is a straggler")


def test_a_reduction_from_autograds_thread_has_the_line_of_backward():
    def script(gpu):
        gpu.sleep(1000 * gpu.rank)
        gpu.backward()
        gpu.item()

    report = Job(script).check()
    assert (*blame(report), report.first.source) == ("absent", [1], line_with("backward", script))


def test_a_long_wait_that_is_over_does_not_make_a_busy_job_stuck():
    def script(gpu):
        gpu.sleep(2.5 * gpu.rank)
        for _ in range(20):
            gpu.all_reduce()
            gpu.compute(0.1 + 0.05 * gpu.rank)
        gpu.item()

    job = Job(script, snapshots=[2.4, 3.0, 3.05, 3.1])
    assert blame(job.check(at=2.4)) == ("absent", [1])
    assert [job.check(at=time).findings for time in (3.0, 3.05, 3.1)] == [[], [], []]


def test_nothing_is_asked_while_a_graph_is_captured():
    def script(gpu):
        gpu.compute(0.1)
        gpu.all_reduce()
        gpu.all_reduce(is_async=True)
        gpu.capture(3.0)
        gpu.item()

    job = Job(script, snapshots=[2.9])
    assert job.broken_captures == 0 and job.check(at=2.9).findings == [] and is_quiet(job.check())


@pytest.mark.parametrize("level", [None, "fingerprint"])
def test_outputs_are_not_kept_while_the_device_is_behind(level):
    kept = []

    def script(gpu):
        gpu.compute(1.0)
        for _ in range(3):
            gpu.functional_all_reduce()
        kept.extend(not output.expired() for output in gpu.job.outputs)
        gpu.item()

    assert Job(script, level=level).check().ok and kept and not any(kept)


WORLD, GROUPS = 3, [A, B, (1, 2)]
seconds = st.sampled_from([0.0, 0.003, 0.04, 0.15])
ranks = st.integers(0, WORLD - 1)
moves = st.one_of(
    st.tuples(st.sampled_from(["sleep", "compute", "item", "wait"]), ranks, seconds),
    st.tuples(st.sampled_from(["blocking", "async", "functional", "side"]), st.sampled_from([None, *GROUPS])),
    st.tuples(st.just("message"), st.permutations(range(WORLD)), st.integers(0, 2)),
    st.tuples(st.just("ring")),
)


def make(gpu, works, kind, *details):
    """All ranks take their parts of one list of moves in its order, so none can wait in vain."""
    if kind == "ring":
        works.append(gpu.batch([(gpu.rank + 1) % WORLD], [(gpu.rank - 1) % WORLD]))
    elif kind == "message":
        (sender, receiver, _), tag = details
        if gpu.rank in (sender, receiver):
            works.append(gpu.isend(receiver, tag) if gpu.rank == sender else gpu.irecv(sender))
    elif len(details) == 2:
        if gpu.rank == details[0]:
            alone = {"item": lambda _: gpu.item(), "wait": lambda _: works and gpu.wait(works.pop())}
            (alone.get(kind) or getattr(gpu, kind))(details[1])
    elif gpu.rank in (details[0] or range(WORLD)):
        collective(gpu, works, kind, details[0])


def collective(gpu, works, kind, group):
    if kind == "functional":
        gpu.functional_all_reduce(group)
    elif kind == "side":
        with gpu.side_stream():
            gpu.all_reduce(group)
    elif kind == "async":
        works.append(gpu.all_reduce(group, is_async=True))
    else:
        gpu.all_reduce(group)


@settings(max_examples=25)
@given(st.lists(moves, min_size=4, max_size=10), st.booleans(), st.booleans(), st.floats(0.1, 3.0))
def test_healthy_schedules_are_quiet_in_flight_and_at_the_end(schedule, is_eager, is_old, time):
    def script(gpu):
        works = []
        # The devices fall further behind their CPUs than a live job may wait.
        gpu.compute(2.5)
        for move in schedule * 3:
            make(gpu, works, *move)
        gpu.all_reduce()
        gpu.item()

    times = [2.45, 2.4 + time / 4]
    job = Job(script, WORLD, GROUPS, until=60.0, snapshots=set(times), is_eager=is_eager, is_old=is_old)
    for report in (job.check(at=time) for time in times):
        assert report.findings == [] and not any("did not complete" in line for line in report.warnings)
    report = job.check()
    assert report.ok and all("straggler" in line for line in report.warnings)


@settings(max_examples=25)
@given(st.lists(moves, max_size=10), ranks, st.integers(0, 10), st.booleans(), st.sampled_from([3.0, 600.0]))
def test_a_rank_that_stops_anywhere_in_a_schedule_is_named(schedule, culprit, at, is_eager, timeout):
    def script(gpu):
        works = []
        for move in [*schedule[:at], ("sleep", culprit, 1000), *schedule[at:]]:
            make(gpu, works, *move)
        gpu.all_reduce()
        gpu.item()

    cause, blamed = blame(Job(script, WORLD, GROUPS, until=9.0, timeout=timeout, is_eager=is_eager).check())
    assert blamed == [culprit] if cause == "absent" else cause == "unmatched" and culprit in blamed
