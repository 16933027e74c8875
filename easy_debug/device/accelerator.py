"""Every call that we make to `torch.cuda`. Call these through the module, so that a test can stand in for a GPU."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, Protocol

from easy_debug.base.errors import EasyDebugError


class Marker(Protocol):
    """A point in a stream of work."""

    def query(self) -> bool:
        """Whether the device has passed it."""


def _torch() -> Any:
    return sys.modules["torch"]


def _cuda() -> Any:
    return sys.modules["torch"].cuda


def holds(tensor: Any) -> bool:
    """Whether reading the tensor would wait for a device."""
    return not tensor.is_cpu


def has_streams(tensor: Any) -> bool:
    return tensor.is_cuda


def is_capturing(tensor: Any) -> bool:
    """Whether work on the tensor goes into a CUDA graph, during which nothing may be read or queried."""
    return has_streams(tensor) and _cuda().is_current_stream_capturing()


def refuse_during_capture(tensor: Any) -> None:
    if is_capturing(tensor):
        raise EasyDebugError("a value cannot be read during CUDA graph capture")


def start_copy_to_host(tensor: Any) -> Any:
    """Return a CPU tensor that holds garbage until `synchronize` has been called."""
    host = _torch().empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return host.copy_(tensor.detach(), non_blocking=tensor.is_cuda)


def upload(array: Any, device: Any) -> Any:
    """Only a copy from pinned memory does not wait for the device."""
    host = _torch().from_numpy(array)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)


def synchronize(device: Any) -> None:
    """Wait for all streams of a device."""
    if device.type == "cuda":
        _torch().cuda.synchronize(device)


def stream_of(tensor: Any) -> Any:
    """Return the stream that this thread's work on the tensor goes to, or None where there are no streams.

    It is the current one of the tensor's own device, which need not be the current device.
    """
    return _cuda().current_stream(tensor.device) if has_streams(tensor) else None


def mark(stream: Any) -> Marker:
    event = _cuda().Event()
    event.record(stream)
    return event


def graph_class() -> Any:
    return _cuda().CUDAGraph


def generator_states() -> dict[str, Any]:
    """Return the state of the current device's generator, by the device's kind, if it can be read now."""
    cuda = _torch().cuda
    if not cuda.is_initialized() or cuda.is_current_stream_capturing():
        return {}
    return {"cuda": cuda.get_rng_state()}


def generator_state(device: Any) -> Any:
    return _torch().cuda.get_rng_state(device) if device.type == "cuda" else _torch().get_rng_state()


def set_generator_state(device: Any, state: Any) -> None:
    if device.type == "cuda":
        _torch().cuda.set_rng_state(state, device)
    else:
        _torch().set_rng_state(state)


@contextlib.contextmanager
def on_device(device: Any) -> Iterator[None]:
    """Make a device the thread's current one, and leave its generator as it was."""
    if device.type != "cuda":
        yield
        return
    with _torch().cuda.device(device), _torch().random.fork_rng([device]):
        yield


def devices_in_use() -> list[int]:
    cuda = _torch().cuda
    return [cuda.current_device()] if cuda.is_initialized() else []


def multiplies_halves_into_float32(tensor: Any) -> bool:
    """Whether `mm(out_dtype=)` can take this 16-bit tensor as it is."""
    return tensor.is_cuda and hasattr(_torch().ops.aten.mm, "dtype")
