"""The settings of torch that change numbers, and the user's source lines."""

from __future__ import annotations

import contextlib
import os
import platform
import sys
from types import FrameType
from typing import Any

import numpy as np

from easy_debug.tensors.torch_tensors import dtype_name

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(contextlib.__file__) + os.sep
_is_theirs: dict[str, bool] = {}


def versions() -> dict[str, str]:
    loaded = {name: sys.modules.get(name) for name in ("easy_debug", "torch")}
    found = {name: str(getattr(module, "__version__", "")) for name, module in loaded.items() if module}
    return {"python": platform.python_version(), "numpy": np.__version__, **found}


def uses_tf32(torch: Any) -> bool:
    precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return torch.backends.cuda.matmul.allow_tf32 if precision is None else precision == "tf32"


def numeric_settings() -> dict[str, Any]:
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "backends"):
        return {}
    return {
        "tf32": uses_tf32(torch),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "default_dtype": dtype_name(torch.get_default_dtype()),
    }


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
        if path not in _is_theirs:
            torch = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or _PACKAGE) + os.sep
            standard = path.startswith((_STANDARD, "<frozen")) and "site-packages" not in path
            _is_theirs[path] = not standard and not path.startswith((_PACKAGE, torch))
        if _is_theirs[path]:
            return frame
        frame = frame.f_back
    return None
