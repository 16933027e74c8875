"""A GPU behind the device interface, made of CPU tensors, that is as lazy and as strict as a real one.

- A copy to the host holds garbage until an event behind it on its stream has passed.
- An event passes when it is waited for, or has been asked a few times. One on a stalled stream never does.
- Waiting, asking and reading raise during a graph's capture, from any thread.
- Float32 products round as TF32 does, once the job has allowed that.
- The backward pass runs on another thread.
"""

import contextlib
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

from easy_debug.capture.summaries import tables
from easy_debug.device import accelerator

_ASKED_BEFORE_PASSING = 2


def as_tf32(tensor):
    """Keep ten bits of the mantissa."""
    if tensor.dtype != torch.float32 or tensor.is_meta:
        return tensor
    return ((tensor.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class Stream:
    def __init__(self, gpu):
        self.gpu, self.is_stalled = gpu, False
        self.work, self.done = [], 0

    def run_to(self, point):
        with self.gpu.lock:
            while self.done < point:
                job, self.work[self.done] = self.work[self.done], None
                job()
                self.done += 1


class Event:
    def __init__(self):
        self._asked = 0

    def record(self, stream):
        self._stream, self._point = stream, len(stream.work)

    def query(self):
        self._stream.gpu.refuse_during_capture("asking an event")
        self._asked += 1
        self._stream.gpu.asked += 1
        has_passed = self._asked > _ASKED_BEFORE_PASSING and not self._stream.is_stalled
        if has_passed:
            self._stream.run_to(self._point)
        return has_passed

    def synchronize(self):
        gpu = self._stream.gpu
        gpu.refuse_during_capture("waiting for an event")
        assert not self._stream.is_stalled, "this wait would never end"
        gpu.waits += 1
        self._stream.run_to(self._point)


class FakeGpu:
    """Stands in for `torch.cuda`. All tensors count as its own, but for those that it has copied to the host."""

    Event = Event

    def __init__(self, capability=(9, 0)):
        self.capability, self.lock = capability, threading.RLock()
        self.default_stream, self._current = Stream(self), threading.local()
        self.is_capturing = False
        # How often a thread has waited for an event or asked one, and the bytes of the largest copy from it.
        self.waits = self.asked = self.largest_copy = 0
        # What would have broken a capture or raised, even if the product swallowed the error.
        self.faults = []
        self._on_host = weakref.WeakValueDictionary()
        gpu = self

        class CUDAGraph:
            def capture_begin(self):
                gpu.is_capturing = True

            def capture_end(self):
                gpu.is_capturing = False

        self.CUDAGraph = CUDAGraph

    def fault(self, what):
        self.faults.append(what)
        raise RuntimeError(what)

    def refuse_during_capture(self, what):
        if self.is_capturing:
            self.fault(f"{what} is not permitted while a stream is capturing")

    @contextlib.contextmanager
    def graph(self):
        graph = self.CUDAGraph()
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()

    # What `accelerator` asks of torch.cuda

    def is_initialized(self):
        return False

    def is_current_stream_capturing(self):
        return self.is_capturing

    def get_device_capability(self, device):
        return self.capability

    def current_stream(self, device=None):
        return getattr(self._current, "stream", self.default_stream)

    @contextlib.contextmanager
    def stream(self, stream):
        before, self._current.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._current.stream = before

    # What it asks of tensors

    def holds(self, tensor):
        # Generators' states are the host's.
        is_state = tensor.dtype is torch.uint8 and tensor.shape == _GENERATOR_SHAPE
        return id(tensor) not in self._on_host and not is_state and tensor.layout is torch.strided

    def start_copy_to_host(self, tensor):
        self.refuse_during_capture("pinning memory")
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        host.reshape(-1).view(torch.uint8).fill_(0xA5)
        # The stream reads the tensor before its later work changes it. A meta tensor has ones, and counts nothing.
        then = torch.full_like(host, tensor.is_floating_point()) if tensor.is_meta else tensor.detach().clone()
        self.current_stream().work.append(torch.inference_mode()(lambda: host.copy_(then)))
        self._on_host[id(host)] = host
        self.largest_copy = max(self.largest_copy, host.nbytes)
        return host

    def _multiply(self, original, a, b, out_dtype=None):
        if not sys._getframe(2).f_globals["__name__"].startswith("easy_debug."):
            return original(a, b)
        if out_dtype and self.capability < (8, 0):
            self.fault("out_dtype needs compute capability 8")
        if out_dtype:
            return original(a, b, out_dtype=out_dtype) if a.is_meta else original(a.float(), b.float())
        return original(as_tf32(a), as_tf32(b)) if torch.backends.cuda.matmul.allow_tf32 else original(a, b)

    def _backward_on_another_thread(self, original, *args, **kwargs):
        # A call from within a backward pass stays on autograd's thread, and modes belong to their own.
        if torch._C._current_graph_task_id() != -1 or torch._C._len_torch_dispatch_stack():
            return original(*args, **kwargs)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(original, *args, **kwargs).result()

    @contextlib.contextmanager
    def in_place(self):
        mm, backward = torch.mm, torch.autograd._engine_run_backward
        interface = {
            "_cuda": lambda: self,
            "holds": self.holds,
            "has_streams": self.holds,
            "name_of": lambda tensor: "cuda:0" if self.holds(tensor) else "cpu",
            "start_copy_to_host": self.start_copy_to_host,
        }
        with (
            mock.patch.multiple(accelerator, **interface),
            mock.patch.object(torch, "mm", lambda *args, **kwargs: self._multiply(mm, *args, **kwargs)),
            mock.patch.object(
                torch.autograd,
                "_engine_run_backward",
                lambda *args, **kwargs: self._backward_on_another_thread(backward, *args, **kwargs),
            ),
        ):
            try:
                yield self
            finally:
                tables.kept.clear()


_GENERATOR_SHAPE = torch.get_rng_state().shape
