"""The versions of packages, the settings of torch that change numbers, and the user's source lines."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import sys
from types import FrameType

import numpy as np

from easy_debug.adapters import registry
from easy_debug.device import accelerator
from easy_debug.schema.header import NumericSettings
from easy_debug.tensors.torch_tensors import dtype_name

_PACKAGE = os.path.dirname(sys.modules["easy_debug"].__file__ or "") + os.sep
_STANDARD = os.path.dirname(contextlib.__file__) + os.sep
_is_users: dict[str, bool] = {}


def versions() -> dict[str, str]:
    loaded = {name: sys.modules.get(name) for name in ("easy_debug", "torch")}
    found = {name: str(getattr(module, "__version__", "")) for name, module in loaded.items() if module}
    return {"python": platform.python_version(), "numpy": np.__version__, **found}


@functools.cache
def installed_version(package: str) -> str:
    import importlib.metadata

    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "of an unknown version"


def numeric_settings() -> NumericSettings:
    """This is asked for each record, so it reads torch's own flags and not the properties around them."""
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "backends"):
        return NumericSettings()
    native = torch._C
    tf32, cudnn_tf32, cpu_matmul = accelerator.float32_precisions()
    return NumericSettings(
        tf32,
        native._get_deterministic_algorithms(),
        dtype_name(torch.get_default_dtype()),
        coarse_arithmetic(),
        cpu_matmul,
        native._get_cudnn_enabled(),
        cudnn_tf32,
        native._get_cudnn_benchmark(),
        native._get_cudnn_deterministic(),
    )


def coarse_arithmetic() -> str | None:
    """Return the dtype that autocast computes in here and now, if it is on."""
    torch = sys.modules.get("torch")
    if torch is None or not torch._C._is_any_autocast_enabled():
        return None
    devices = (device for device in ("cuda", "cpu", "xpu") if torch.is_autocast_enabled(device))
    return next((dtype_name(torch.get_autocast_dtype(device)) for device in devices), None)


def user_frame(frame: FrameType | None) -> FrameType | None:
    """Return the nearest frame that is not torch's, Python's or ours."""
    while frame is not None:
        path = frame.f_code.co_filename
        if path not in _is_users:
            torch = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or _PACKAGE) + os.sep
            standard = path.startswith((_STANDARD, "<frozen")) and "site-packages" not in path
            _is_users[path] = not standard and not path.startswith((_PACKAGE, torch))
        if _is_users[path]:
            return frame
        frame = frame.f_back
    return None


def model_frame(frame: FrameType | None) -> FrameType | None:
    """Return the nearest of the user's frames that is not a framework's plumbing either, if there is one."""
    nearest = frame = user_frame(frame)
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in registry.plumbing():
        frame = user_frame(frame.f_back)
    return frame or nearest
