from collections import defaultdict
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from easy_debug.analysis.findings import values as module
from easy_debug.analysis.findings.values import State, Value, Values
from easy_debug.report.page.stacks import job_frames
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role

STEPS = st.lists(
    st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from(State), st.floats(0, 1)), max_size=5), max_size=40
)


@given(STEPS)
def test_thinning_loses_no_count_and_keeps_each_tensors_worst_and_first_fault(steps):
    kept, added = Values(), defaultdict(list)
    with mock.patch.object(module, "_MOST_IN_ALL", 10):
        for step, some in enumerate(steps):
            for name, state, error in some:
                added[name].append(kept.add(Value((Site(Role.DUMP, name), ""), step, state, error=error)))
    assert sum(value.count for value in kept) == sum(map(len, added.values())) and not kept.dropped
    assert len(list(kept)) <= 4 * 3 + 3 * 5
    for own in added.values():
        worst = max(own, key=lambda value: (value.state, value.error if value.state < State.UNJUDGED else 0))
        assert worst in list(kept)


def test_names_that_never_come_again_are_counted_and_not_kept_without_end():
    kept = Values()
    with mock.patch.object(module, "_MOST_IN_ALL", 10):
        for step in range(500):
            kept.add(Value((Site(Role.DUMP, f"x{step}"), ""), step, State.EQUAL))
    assert len(list(kept)) <= 12 and len(list(kept)) + kept.dropped == 500


THREADS = """Current thread 0x01 (most recent call first):
  File "/env/site-packages/easy_debug/capture/probes/collective_watchdog.py", line 9 in _save_stacks
  File "/usr/lib/python3.11/threading.py", line 982 in run

Thread 0x02 (most recent call first):
  File "/job/data.py", line 5 in prefetch

Thread 0x03 (most recent call first):
  File "/env/site-packages/easy_debug/capture/probes/collectives.py", line 3 in kernel
  File "/env/site-packages/torch/distributed/distributed_c10d.py", line 4 in all_reduce
  File "/home/me/easy_debug/train.py", line 7 in <module>
  File "/env/site-packages/easy_debug/__main__.py", line 6 in <module>
  File "<frozen runpy>", line 88 in _run_code
"""
RAISED = """Traceback (most recent call last):
  File "/job/train.py", line 7, in <module>
    step()
  File "/job/model.py", line 2, in step
    raise KeyError
KeyError
"""


@pytest.mark.parametrize(
    ("stack", "frames"),
    [
        (
            THREADS,
            [
                (False, "torch/distributed/distributed_c10d.py:4 in all_reduce"),
                (True, "/home/me/easy_debug/train.py:7 in <module>"),
                (False, "Another thread:"),
                (True, "/job/data.py:5 in prefetch"),
            ],
        ),
        (RAISED, [(True, "/job/model.py:2 in step"), (True, "/job/train.py:7 in <module>")]),
        ("", []),
    ],
)
def test_a_stack_has_the_jobs_frames_innermost_first(stack, frames):
    assert job_frames(stack) == frames
