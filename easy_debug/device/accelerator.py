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

    def synchronize(self) -> None:
        """Wait until it has. Work on other streams, such as a posted receive, is not waited for."""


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


def name_of(tensor: Any) -> str:
    return "cpu" if tensor.is_cpu else str(tensor.device)


def start_copy_to_host(tensor: Any) -> Any:
    """Return a CPU tensor that holds garbage until the current stream has passed this point."""
    host = _torch().empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return host.copy_(tensor.detach(), non_blocking=tensor.is_cuda)


def upload(array: Any, device: Any) -> Any:
    """Only a copy from pinned memory does not wait for the device."""
    host = _torch().from_numpy(array)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)


def on_stream(stream: Any) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if stream is None else _cuda().stream(stream)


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
    cuda = _cuda()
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
    cuda = _cuda()
    return [cuda.current_device()] if cuda.is_initialized() else []


def multiplies_halves_into_float32(tensor: Any) -> bool:
    """Whether `mm(out_dtype=)` can take this 16-bit tensor as it is. Older cards and some ROCm builds refuse."""
    torch = _torch()
    if not has_streams(tensor) or torch.version.hip or not hasattr(torch.ops.aten.mm, "dtype"):
        return False
    return _cuda().get_device_capability(tensor.device) >= (8, 0)


def rounds_products(tensor: Any) -> bool:
    """Whether the job has let float32 products on the tensor's device run in TF32 or bfloat16."""
    tf32, _, on_cpu = float32_precisions()
    return tf32 if has_streams(tensor) else on_cpu is not None and tensor.is_cpu


def float32_precisions() -> tuple[bool, bool, str | None]:
    """Return whether cuBLAS and cuDNN use TF32, and what the CPU uses in the place of float32."""
    native = _torch()._C
    if not hasattr(native, "_get_fp32_precision_getter"):
        return native._get_cublas_allow_tf32(), native._get_cudnn_allow_tf32(), None
    # The older getters raise once the job has used the newer setters.
    precision = native._get_fp32_precision_getter
    on_cpu = precision("mkldnn", "matmul")
    return (
        precision("cuda", "matmul") == "tf32",
        precision("cuda", "conv") == "tf32",
        None if on_cpu in ("none", "ieee") else on_cpu,
    )
