"""How this process was started: its packages, command line and variables, without its secrets."""

from __future__ import annotations

import os
import re
import sys
from types import ModuleType

from easy_debug.adapters import registry
from easy_debug.capture.recording.environment import installed_version

# Each by its whole name, since anything may stand behind a prefix. Those that differ by rank are left out.
_VARIABLES = """
    CUBLAS_WORKSPACE_CONFIG CUDA_DEVICE_MAX_CONNECTIONS CUDA_LAUNCH_BLOCKING NVIDIA_TF32_OVERRIDE
    NVTE_ALLOW_NONDETERMINISTIC_ALGO NVTE_FLASH_ATTN NVTE_FUSED_ATTN
    TORCH_ALLOW_TF32_CUBLAS_OVERRIDE TORCH_BLAS_PREFER_CUBLASLT TORCH_CUDNN_SDPA_ENABLED TORCH_CUDNN_V8_API_DISABLED
    TORCH_COMPILE_DISABLE TORCHDYNAMO_DISABLE TORCHINDUCTOR_FREEZING TORCHINDUCTOR_MAX_AUTOTUNE
    TORCH_DISTRIBUTED_DEBUG TORCH_NCCL_ASYNC_ERROR_HANDLING TORCH_NCCL_AVOID_RECORD_STREAMS TORCH_NCCL_BLOCKING_WAIT
    TORCH_NCCL_HIGH_PRIORITY TORCH_NCCL_NAN_CHECK TORCH_NCCL_USE_COMM_NONBLOCKING
    PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF PYTORCH_NO_CUDA_MEMORY_CACHING PYTORCH_TUNABLEOP_ENABLED
    NCCL_ALGO NCCL_BUFFSIZE NCCL_COLLNET_ENABLE NCCL_CROSS_NIC NCCL_CUMEM_ENABLE NCCL_DEBUG NCCL_IB_DISABLE
    NCCL_IB_GID_INDEX NCCL_IB_HCA NCCL_IB_TIMEOUT NCCL_MAX_NCHANNELS NCCL_MIN_NCHANNELS NCCL_NET NCCL_NET_GDR_LEVEL
    NCCL_NTHREADS NCCL_NVLS_ENABLE NCCL_P2P_DISABLE NCCL_P2P_LEVEL NCCL_PROTO NCCL_SHM_DISABLE NCCL_SOCKET_IFNAME
    ATEN_CPU_CAPABILITY MKL_CBWR MKL_NUM_THREADS OMP_NUM_THREADS ONEDNN_DEFAULT_FPMATH_MODE ONEDNN_MAX_CPU_ISA
    PYTHONHASHSEED
"""
_HIDDEN = "***"
# A name such as `--hf_token` or `wandb.apiKey`, and not `--max_tokens` or `--tokenizer`.
_SECRET_NAME = re.compile(
    r"(token|key|secret|passw(or)?d|passphrase|pwd|credentials?|auth)(?![a-z])", re.IGNORECASE
)
# A secret's value inside an argument: after its name, before the host of a URL, or with a well-known prefix.
_SECRET_VALUE = re.compile(
    rf"(?P<name>{_SECRET_NAME.pattern}[\w.-]*[\"']?\s*[=:]).*|(?<=://)[^/@\s]+(?=@)|\b(hf_|sk-|gh[pos]_)[\w-]{{20,}}",
    re.IGNORECASE | re.DOTALL,
)
_SHORTEST_SECRET, _MOST_ARGUMENTS, _LONGEST_ARGUMENT = 8, 500, 300


def variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _VARIABLES.split() if name in os.environ}


def packages() -> dict[str, str]:
    """Return the versions of what has been imported. Asking a lazy module for an attribute could import more."""
    found = {}
    for name, module in list(sys.modules.items()):
        is_package = "." not in name and not name.startswith("_") and name not in sys.stdlib_module_names
        if is_package and issubclass(type(module), ModuleType):
            version = object.__getattribute__(module, "__dict__").get("__version__")
            if isinstance(version, str):
                found[name] = str(version)
    frameworks = {adapter.package for adapter in registry.all_adapters() if adapter.framework in sys.modules}
    return {package: installed_version(package) for package in sorted(frameworks - found.keys())} | found


def command() -> list[str]:
    secrets = [
        value
        for name, value in os.environ.items()
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET and name not in ("PWD", "OLDPWD")
    ]
    words = list(map(str, getattr(sys, "argv", ())))[:_MOST_ARGUMENTS]
    shown = []
    for flag, word in zip(["", *words], words):
        if flag.startswith("-") and "=" not in flag and _SECRET_NAME.search(flag) and not word.startswith("--"):
            word = _HIDDEN
        for secret in secrets:
            word = word.replace(secret, _HIDDEN)
        shown.append(_SECRET_VALUE.sub(lambda found: (found["name"] or "") + _HIDDEN, word)[:_LONGEST_ARGUMENT])
    return shown
