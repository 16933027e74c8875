"""torch.distributed.pipelining."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from easy_debug.adapters.interface import Adapter, Pass
from easy_debug.adapters.process_groups import ranks_of

_FORWARD = "forward_one_chunk"
# A stage calls its model from these only to learn its shapes. Their names depend on torch's version.
_REHEARSALS = ("_shape_inference", "_forward_metadata_inference", "_backward_metadata_inference")


class Pipelining(Adapter):
    framework = "torch.distributed.pipelining.stage"
    source_folder, label = "pipelining", "a pipeline"

    def current_pass(self) -> Pass | None:
        """Look for a stage among the callers. Unlike a patch, this works for a call that has already begun."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            method = frame.f_code.co_name
            if method == _FORWARD or method in _REHEARSALS:
                caller = frame.f_locals.get("self")
                if isinstance(caller, sys.modules[self.framework]._PipelineStageBase):
                    return _forward(caller, frame) if method == _FORWARD else Pass(is_rehearsal=True)
            frame = frame.f_back
        return None


def _forward(stage: Any, frame: FrameType) -> Pass:
    micro_batch = frame.f_locals[frame.f_code.co_varnames[1]]
    return Pass(stage=stage.stage_index, micro_batch=micro_batch, pipeline_ranks=ranks_of(stage.group))
