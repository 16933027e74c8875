"""The settings of torch that change numbers, and the user's source lines."""

from __future__ import annotations

import contextlib
import os
import platform
import sys
from types import FrameType

import numpy as np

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


def numeric_settings() -> NumericSettings:
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "backends"):
        return NumericSettings()
    deterministic = torch.are_deterministic_algorithms_enabled()
    return NumericSettings(accelerator.uses_tf32(), deterministic, dtype_name(torch.get_default_dtype()))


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
