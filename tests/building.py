"""Builds runs from NumPy arrays, record by record, through the real writer. No job runs."""

import numpy as np

from easy_debug.capture.recording.drafts import Value
from easy_debug.capture.recording.recorder import Recorder
from easy_debug.config import Settings
from easy_debug.schema.collectives import Call, Ended, Ending, Waiting
from easy_debug.schema.events import End
from easy_debug.schema.file_names import rank_folder
from easy_debug.schema.header import Header
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.store.runs.collective_log import CollectiveLog
from easy_debug.store.runs.writer import Writer
from easy_debug.tensors.dense import Dense


def values(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


class Process:
    """One rank's writer. Its records and calls are of the step `step`."""

    def __init__(self, run, rank, world):
        self.rank, self.world, self.step = rank, world, 0
        self.writer = Writer(f"{run}/{rank_folder(rank)}", Header(run_id=run, rank=rank, world_size=world))
        self._recorder, self._log, self._calls, self._numbers = Recorder(self.writer, Settings()), None, 0, {}
        self._is_killed = False

    def record(self, phase, name, value, placed=None, descent=None, **fields):
        """`value` is an array, a number, or a dict of them. `placed` is the layout that a shard itself tells."""
        record = Record(step=self.step, role=Role(phase), name=name, leaves=[], **fields)
        leaves = []
        for path, content in value.items() if isinstance(value, dict) else [("", value)]:
            if isinstance(content, np.ndarray):
                content = Dense(content, is_tensor=True)
                content.layout = placed
            leaves.append(Value(path, content, None, descent))
        self._recorder.put(self._recorder.capture(record, leaves))

    def event(self, event):
        self.writer.event(event)

    def open_log(self):
        self._log = self._log or CollectiveLog(self.writer)

    def call(
        self, op="all_reduce", line="a.py:1", *, group="0", members=None, waited=0.001, hangs=False, **fields
    ):
        self.open_log()
        channel = group, "tag" in fields and (op, fields.get("peer"))
        number = self._numbers[channel] = self._numbers.get(channel, -1) + 1
        members = members or f"0-{self.world - 1}"
        place = {"id": self._calls, "step": self.step, "time": self._calls / 10, "source": line, "stack": (line,)}
        self._log.append(Call(op=op, group=group, members=members, number=number, **place, **fields))
        self._log.append(Waiting(self._calls, 8.0, 8.0) if hangs else Ended(self._calls, Ending.DONE, waited))
        self._calls += 1
        self._is_killed |= hangs

    def kill(self):
        self._is_killed = True

    def fail(self, exception, source):
        self.writer.end(End(self.step, exception, source))

    def close(self):
        if self._log:
            self._log.close()
        self.writer.ended |= self._is_killed  # Then it writes no end.
        self.writer.close()


def build(name, script, world=1, steps=1):
    """Call `script(process)` for each rank and step, and return the run's folder."""
    for rank in range(world):
        process = Process(name, rank, world)
        for process.step in range(steps):
            script(process)
        process.close()
    return name


def first(report):
    """Return the first finding's code, name, step and ranks."""
    assert report.first is not None, str(report)
    return report.first.code, report.first.name, report.first.step, report.first.ranks


def is_quiet(report):
    return report.ok and report.warnings == []
