"""DistributedDataParallel, and DataParallel's wrapper."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from easy_debug.adapters.interface import Adapter
from easy_debug.adapters.process_groups import ranks_of
from easy_debug.base.selection import pack_numbers
from easy_debug.schema.layouts import Axis, Layout, Local, Replicated

_LOSSY_HOOKS = ("ddp_comm_hooks.powerSGD_hook", "ddp_comm_hooks.quantization_hooks")


class Ddp(Adapter):
    framework = "torch.nn.parallel"
    source_folder, label = "nn/parallel", "DDP"

    def _is_ddp(self, module: Any) -> bool:
        return isinstance(module, sys.modules[self.framework].DistributedDataParallel)

    def wrapped(self, module: Any) -> Any:
        parallel = sys.modules[self.framework]
        return (
            module.module
            if isinstance(module, (parallel.DistributedDataParallel, parallel.DataParallel))
            else None
        )

    def enclosing(self, model: Any) -> Any:
        running = sys.modules[self.framework].DistributedDataParallel._active_ddp_module
        return running if running is not None and any(module is model for module in running.modules()) else None

    def groups(self, module: Any) -> Mapping[Axis, Sequence[int]]:
        return {Axis.DATA: ranks_of(module.process_group)} if self._is_ddp(module) else {}

    def approximates_gradients(self, module: Any) -> bool:
        hooks = getattr(module, "_comm_hooks", ()) if self._is_ddp(module) else ()
        return any(getattr(hook, "__module__", "").endswith(_LOSSY_HOOKS) for hook, _ in hooks)

    def layouts(self, module: Any) -> Iterator[tuple[Any, Layout]]:
        if not self._is_ddp(module):
            return
        replicated = Replicated(group=pack_numbers(ranks_of(module.process_group)))
        ignored = module.parameters_to_ignore
        for name, parameter in module.module.named_parameters():
            yield parameter, Local() if name in ignored else replicated
        is_broadcast = module.will_sync_module_buffers()
        for name, buffer in module.module.named_buffers():
            yield buffer, replicated if is_broadcast and name not in ignored else Local()
