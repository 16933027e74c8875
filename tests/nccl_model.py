"""A model of `ProcessGroupNCCL` and its GPUs, on a clock of its own.

A script is a function of a `Rank`. It is first run alone, for all ranks and again and again, until it is known when
each kernel starts and ends. Then each rank runs it once more through torch.distributed, under `watch_collectives`.
Only torch.cuda, the backend, the clock and the watchdog's timer are stood in for.

What it takes from torch's source:

- The CPU never waits for a call. `wait()` only puts the current stream behind it.
- A blocking call runs on the current stream and has no work. Others run behind it, on their communicator's stream.
- A communicator runs its kernels in order. A group has one, and one more for each pair's single sends and receives.
- While coalescing, a send or a receive has no work, and a collective has one that is complete at once.
- Tags are ignored.
- A time-out counts from the launch. Torch's watchdog then marks the group and the work's future, and a little
  later aborts the group, which lets its kernels end.
- A work holds its outputs.
"""

import contextlib
import math
import shutil
import sys
import threading
import warnings
from collections import Counter
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from recording import recording
from torch.multiprocessing.reductions import StorageWeakRef

import easy_debug as ed
from easy_debug.analysis.matching import collectives as matching
from easy_debug.capture.probes import collective_watchdog, pending_calls, queued_calls
from easy_debug.capture.recording import environment, lifetime
from easy_debug.device import accelerator
from easy_debug.ranks import identity

NEVER = math.inf
# Seconds that a launch takes on the CPU, and a kernel once all have come to it.
LAUNCH, KERNEL = 0.0001, 0.001
# Between two looks of torch's watchdog, and from a time-out to the abort.
TORCHS_LOOK, GRACE = 0.1, 0.5
LARGE = 1000


class Killed(BaseException):
    pass


class Failure(Exception):
    """What a script may raise."""


class Stream:
    # When all that was put into it has run.
    tail = 0.0


class Kernel:
    def __init__(self, end, fails=NEVER):
        self.end, self.fails = end, fails


class Work(dist.Work):
    """`wait` is not overridden, since the watcher patches that of `dist.Work`."""

    def __init__(self, rank, kernel, outputs=()):
        super().__init__()
        self.rank, self.kernel, self.outputs = rank, kernel, outputs

    def is_completed(self):
        return self.rank.has_passed(self.kernel.end)

    def get_future_result(self):
        rank, kernel = self.rank, self.kernel
        if rank.job.is_old:
            raise AttributeError("get_future_result")
        told = kernel.fails if kernel.fails < NEVER else kernel.end + TORCHS_LOOK
        return SimpleNamespace(done=lambda: rank.now >= told, value=lambda: int(kernel.fails < NEVER))


class WorkOfCpp(Work):
    """Its wait does not pass through Python."""

    def wait(self, timeout=None):
        return True


class Rank:
    """What a script calls. Groups are tuples of ranks, and two with the same ranks differ by a name at the end."""

    def __init__(self, job, rank):
        self.job, self.rank, self.world = job, rank, job.world
        self.now = 0.0
        self.stream = Stream()
        self.arrivals, self.failures = {}, {}
        self._numbers, self._communicators = Counter(), {}

    def sleep(self, seconds):
        self._go_to(self.now + seconds)

    def compute(self, seconds):
        self.stream.tail = max(self.stream.tail, self.now) + seconds

    def item(self):
        self._go_to(max(self.now, self.stream.tail))

    @contextlib.contextmanager
    def side_stream(self):
        """As FSDP uses one: it waits for the current stream and is waited for, by events that c10d does not see."""
        main, self.stream = self.stream, Stream()
        self.stream.tail = main.tail
        yield
        main.tail, self.stream = max(main.tail, self.stream.tail), main

    def all_reduce(self, group=None, size=LARGE, is_async=False, error=0.0):
        return self._enqueue(group, [("collective",)], not is_async)

    def functional_all_reduce(self, group=None):
        self._join(self._enqueue(group, [("collective",)]))

    def backward(self, group=None):
        """DDP's: autograd's thread launches a reduction, and C++ waits for it."""
        self.functional_all_reduce(group)

    def isend(self, peer, tag=0):
        return self._enqueue(None, [(self.rank, peer)], pair=peer)

    def irecv(self, peer, tag=0):
        return self._enqueue(None, [(peer, self.rank)], pair=peer)

    def batch(self, send=(), receive=()):
        return self._enqueue(None, [*((self.rank, to) for to in send), *((peer, self.rank) for peer in receive)])

    def coalesced_broadcast(self):
        return self._enqueue(None, [("collective",)])

    def wait(self, work):
        self._join(work)

    def abort(self):
        """The job aborts its default group. Only a script's last call is modelled so."""

    def refused_call(self):
        """The backend raises before it launches anything, and the job goes on."""

    def capture(self, seconds):
        """Capture a CUDA graph that has a collective."""
        self.sleep(seconds)

    def _join(self, kernel):
        self.stream.tail = max(self.stream.tail, kernel.end)

    def _go_to(self, time):
        self.now = time
        if time >= self.job.until:
            raise Killed

    def _enqueue(self, group, routes, is_blocking=False, pair=None):
        job, group = self.job, group or self.job.everyone
        communicator = group, None if pair is None or job.is_eager else frozenset((self.rank, pair))
        start = max(self.now, self.stream.tail, self._communicators.get(communicator, 0.0))
        end = start
        for route in routes:
            meeting = communicator, route, self._numbers[communicator, route]
            self._numbers[communicator, route] += 1
            self.arrivals[meeting] = start
            members = ranks_of(group) if route == ("collective",) else route
            end = max(end, *(job.arrival(member, meeting) for member in members if member != self.rank))
        end += KERNEL
        if end > self.now + job.timeout:
            self.failures.setdefault(group, self.now + job.timeout)
        fails = self.failures.get(group, NEVER)
        kernel = Kernel(min(end, max(start, fails + GRACE)), fails if fails < end else NEVER)
        self._communicators[communicator] = kernel.end
        if is_blocking:
            self._join(kernel)
        self.now += LAUNCH
        return kernel


def ranks_of(group):
    return [rank for rank in group if isinstance(rank, int)]


class WatchedRank(Rank):
    """Makes the same calls through torch.distributed, and has the watchdog look when its timer says."""

    def __init__(self, job, rank):
        super().__init__(job, rank)
        self.watcher = self.folder = None
        self._next_look, self._snapshots = 0.2, sorted(job.snapshots)
        self._groups, self._on_call, self._end_batch = {}, None, None
        self._is_capturing = self._was_aborted = False
        # The work of the call that is being made, and what stands for an empty pointer to one.
        self._boxed, self._no_work = None, Work(self, Kernel(0.0))

    def has_passed(self, time):
        if self._is_capturing:
            self.job.broken_captures += 1
        return self.now >= time or self._was_aborted

    def _go_to(self, time):
        self._run_clock(min(time, self.job.until))
        super()._go_to(time)

    def _run_clock(self, time):
        while (due := min(self._next_look, *self._snapshots[:1], NEVER)) <= time:
            self.now = max(self.now, due)
            if due == self._next_look:
                self._next_look = self.now + self.watcher._watchdog.look(threading.Event())
            else:
                self.copy_to(f"{self.job.name}-at-{self._snapshots.pop(0)}")
        self.now = max(self.now, time)

    def copy_to(self, name):
        folder = f"rank_{self.rank:05d}"
        shutil.copytree(self.folder / folder, Path("logs", name, folder))

    def _group(self, group):
        return self._groups[group] if group else dist.group.WORLD

    def _call(self, on_call, function, *args, **kwargs):
        self._on_call = on_call
        try:
            return function(*args, **kwargs)
        finally:
            self._on_call = self._boxed = None

    def _kernel(self, tensors, *args):
        """What c10d's ops come to."""
        self._boxed = self._on_call(tensors) or self._no_work
        return self._boxed.boxed()

    def all_reduce(self, group=None, size=LARGE, is_async=False, error=0.0):
        def run(tensors):
            tensors[0].mul_(len(ranks_of(group or self.job.everyone))).add_(error)
            kernel = Rank.all_reduce(self, group, is_async=is_async)
            return Work(self, kernel, tensors) if is_async else None

        return self._call(run, dist.all_reduce, torch.ones(size), group=self._group(group), async_op=is_async)

    def _reduce_in_cpp(self, group):
        def run(tensors):
            kernel = self._enqueue(group, [("collective",)])
            self._join(kernel)
            self.job.outputs.append(StorageWeakRef(tensors[0].untyped_storage()))
            return WorkOfCpp(self, kernel, tensors)

        return run

    def functional_all_reduce(self, group=None):
        ops, name = torch.ops._c10d_functional, self._group(group).group_name
        self._call(
            self._reduce_in_cpp(group), lambda: ops.wait_tensor(ops.all_reduce(torch.ones(LARGE), "sum", name))
        )

    def backward(self, group=None):
        def in_autograds_thread(gradient):
            thread = threading.Thread(target=self._group(group).allreduce, args=[[torch.ones(LARGE)]])
            thread.start()
            thread.join()

        weight = torch.ones((), requires_grad=True)
        weight.register_hook(in_autograds_thread)
        self._call(self._reduce_in_cpp(group), (2 * weight).backward)

    def isend(self, peer, tag=0):
        run = lambda tensors: Work(self, Rank.isend(self, peer), tensors)  # noqa: E731
        return self._call(run, dist.isend, torch.ones(LARGE), peer, tag=tag)

    def irecv(self, peer, tag=0):
        run = lambda tensors: Work(self, Rank.irecv(self, peer), tensors)  # noqa: E731
        return self._call(run, dist.irecv, torch.ones(LARGE), peer, tag=tag)

    def batch(self, send=(), receive=()):
        ops = [dist.P2POp(dist.isend, torch.ones(LARGE), peer) for peer in send]
        ops += [dist.P2POp(dist.irecv, torch.ones(LARGE), peer) for peer in receive]
        self._end_batch = lambda: Work(self, Rank.batch(self, send, receive))
        (work,) = self._call(lambda tensors: None, dist.batch_isend_irecv, ops)
        return work

    def coalesced_broadcast(self):
        self._end_batch = lambda: Work(self, Rank.coalesced_broadcast(self))
        with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
            complete = Work(self, Kernel(0.0))
            self._call(lambda tensors: complete, dist.broadcast, torch.ones(LARGE), 0, async_op=True)
        return manager.works[-1]

    def wait(self, work):
        work.wait()

    def abort(self):
        dist.group.WORLD.abort()
        self._was_aborted = True

    def refused_call(self):
        def refuse(tensors):
            raise ValueError("Tensors must be contiguous")

        with contextlib.suppress(ValueError):
            self._call(refuse, dist.all_reduce, torch.ones(LARGE))

    def capture(self, seconds):
        graph = accelerator.graph_class()()
        graph.capture_begin()
        self._is_capturing = True
        self._call(lambda tensors: None, dist.all_reduce, torch.ones(LARGE))
        self.sleep(seconds)
        self._is_capturing = False
        graph.capture_end()

    def _cuda(self):
        rank = self

        class Event:
            def record(self, stream=None):
                self.time = max(rank.now, (stream or Stream()).tail)

            def query(self):
                return rank.has_passed(self.time)

            def synchronize(self): ...

        class Graph:
            def capture_begin(self): ...

            def capture_end(self): ...

        # The script never calls `set_device`, so the current device is another one, which is idle.
        return SimpleNamespace(
            Event=Event,
            CUDAGraph=Graph,
            current_stream=lambda device=None: Stream() if device is None else self.stream,
            stream=contextlib.nullcontext,
            is_current_stream_capturing=lambda: self._is_capturing,
        )

    def _backend(self, process_group, device):
        group = next((key for key, each in self._groups.items() if each is process_group), self.job.everyone)
        options = SimpleNamespace(_timeout=timedelta(seconds=self.job.timeout))
        backend = SimpleNamespace(name=lambda: "nccl", supports_coalescing=True, options=options)
        if not self.job.is_old:
            backend.get_error = lambda: int(self.now >= self.failures.get(group, NEVER))
        return backend

    def _stand_ins(self):
        cuda, unbox = self._cuda(), dist.Work.unbox
        clock = clock_at(lambda: self.now, sleep=self._sleep_at_exit)
        yield accelerator, "_cuda", lambda: cuda
        yield accelerator, "holds", lambda tensor: True
        yield accelerator, "has_streams", lambda tensor: True
        yield dist.Work, "wait", lambda work: self._join(work.kernel) if isinstance(work, Work) else None
        yield dist.Work, "unbox", lambda boxed: None if unbox(boxed) is self._no_work else unbox(boxed)
        yield dist.ProcessGroup, "_get_backend", lambda group, device: self._backend(group, device)
        yield dist.ProcessGroup, "abort", lambda group: None
        yield dist.ProcessGroup, "_start_coalescing", lambda group, device: None
        yield dist.ProcessGroup, "_end_coalescing", lambda group, device: self._end_batch()
        yield dist.ProcessGroup, "bound_device_id", torch.device("cpu") if self.job.is_eager else None
        yield lifetime, "_failure", None
        yield collective_watchdog.Watchdog, "_start", lambda watchdog: None
        for module in (collective_watchdog, pending_calls, queued_calls):
            yield module, "time", clock

    def _sleep_at_exit(self, seconds):
        self.now += seconds

    @contextlib.contextmanager
    def process(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(forgetting_the_group())
            dist.init_process_group("fake", store=dist.HashStore(), rank=self.rank, world_size=self.world)
            stack.callback(dist.destroy_process_group)
            self._groups = {group: dist.new_group(ranks_of(group)) for group in self.job.groups}
            library = torch.library.Library("c10d", "IMPL")
            stack.callback(library._destroy)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                for name in ("allreduce_", "broadcast_"):
                    library.impl(name, lambda tensors, *args: (tensors, self._kernel(tensors)), "CPU")
                for name in ("send", "recv_"):
                    library.impl(name, self._kernel, "CPU")
            for owner, name, value in self._stand_ins():
                stack.enter_context(mock.patch.object(owner, name, value))
            # The model's frames stand for torch's.
            stack.enter_context(mock.patch.dict(environment._is_users, {__file__: False}))
            self.folder = stack.enter_context(recording(self.job.name, self.rank, self.world, strict=1))
            self.watcher = stack.enter_context(ed.watch_collectives(level=self.job.level))
            yield


@contextlib.contextmanager
def forgetting_the_group():
    """A process keeps its rank, and torch its hook for exceptions, after the group is gone."""
    with mock.patch.object(identity, "_last_group", None), mock.patch.object(sys, "excepthook", sys.excepthook):
        yield


def clock_at(now, sleep=None):
    return SimpleNamespace(monotonic=now, time=now, time_ns=lambda: int(now() * 1e9), sleep=sleep)


class Job:
    """It is killed after `until` seconds. `is_old` stands for a torch that tells of no errors."""

    count = 0

    def __init__(self, script, world=2, groups=(), *, until=6.0, timeout=600.0, snapshots=(), **options):
        Job.count += 1
        self.name, self.world, self.groups, self.everyone = f"job{Job.count}", world, groups, tuple(range(world))
        self.until, self.timeout, self.snapshots = until, timeout, snapshots
        self.is_old, self.is_eager, self.level = (options.get(name) for name in ("is_old", "is_eager", "level"))
        self.broken_captures, self.outputs = 0, []
        self._arrivals = [{} for _ in range(world)]
        # Times only ever move earlier, from never. Those of a deadlock stay there.
        while (arrivals := [self._plan(script, rank) for rank in range(world)]) != self._arrivals:
            self._arrivals = arrivals
        for rank in range(world):
            self._watch(script, rank)

    def arrival(self, rank, meeting):
        return self._arrivals[rank].get(meeting, NEVER)

    def _plan(self, script, rank):
        planned = Rank(self, rank)
        with contextlib.suppress(Killed, Failure):
            script(planned)
        return planned.arrivals

    def _watch(self, script, rank):
        watched, error = WatchedRank(self, rank), None
        with watched.process():
            try:
                script(watched)
            except (Killed, Failure) as caught:
                error = caught
            if not isinstance(error, Killed):
                lifetime.finish(error)
            for name in ("end", *(f"at-{time}" for time in watched._snapshots)):
                watched.copy_to(f"{self.name}-{name}")

    def check(self, at=None):
        """Return the report on the dead job, or on the live one at the time of a snapshot."""
        with mock.patch.object(matching, "time", clock_at(lambda: NEVER if at is None else at)):
            return ed.check(f"logs/{self.name}-{'end' if at is None else f'at-{at}'}")
