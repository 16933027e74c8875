"""Private names of torch and Python that we rely on. One that moves fails here, by name."""

import pkgutil
import re

import pytest
from launching import PROJECT
from recording import needs_torch

NAMES = """
    torch._C:_DisableTorchDispatch torch._C:_DisableAutocast torch._C:DisableTorchFunction torch._C:_AutoDispatchBelowAutograd
    torch._C:_dispatch_keys torch._C:_dispatch_keyset_full_after torch._C:_is_any_autocast_enabled
    torch._C:_current_graph_task_id torch._C:_current_autograd_node torch._C:_autograd._get_sequence_nr
    torch.utils._python_dispatch:TorchDispatchMode torch.utils._pytree:tree_map_only torch:library.Library._destroy
    torch.nn.parallel:DistributedDataParallel._active_ddp_module torch.distributed.fsdp:FSDPModule._get_fsdp_state
    torch.distributed:Work.unbox torch.distributed:ProcessGroup.unbox torch.distributed:ProcessGroup._get_backend
    torch.distributed:ProcessGroup._start_coalescing torch.distributed:ProcessGroup._end_coalescing
    torch.distributed.distributed_c10d:_get_default_store torch.distributed.distributed_c10d:_get_process_group_store
    torch.distributed.pipelining:PipelineStage.forward_one_chunk torch._dynamo.eval_frame:_debug_get_cache_entry_list
    torch._dynamo.utils:graph_break_reasons torch._dynamo.symbolic_convert:InstructionTranslator.current_tx
    torch.export._trace:_export torch.utils._python_dispatch:_get_current_dispatch_mode_stack
    torch.distributed.pipelining.stage:_PipelineStageBase runpy:_run_module_as_main importlib._bootstrap:_find_spec
    torch.autograd:_engine_run_backward torch._dynamo.convert_frame:_compile torch.nn:Module._call_impl
    torch._C:_get_cudnn_enabled torch._C:_get_cudnn_benchmark torch._C:_get_cudnn_deterministic
    torch._C:_get_deterministic_algorithms torch._C:_functions.MseLossBackward0._raw_saved_target
    torch.optim.optimizer:_global_optimizer_pre_hooks torch.optim.optimizer:_global_optimizer_post_hooks
    torch.nn.modules.dropout:_DropoutNd torch.nn.modules.batchnorm:_NormBase
    torch.utils.checkpoint:_checkpoint_without_reentrant_generator torch.nn:Module._compiled_call_impl
    torch.nn.modules.conv:_ConvNd os:environ._data threading:_register_atexit pickle:_Unpickler
"""


@pytest.mark.parametrize("name", NAMES.split())
def test_a_private_name_is_where_we_expect_it(name):
    needs_torch("2.6" if "FSDPModule" in name else "2.4")
    module, _, path = name.partition(":")
    owner, _, last = path.rpartition(".")
    assert hasattr(pkgutil.resolve_name(f"{module}:{owner}"), last)


def test_every_op_of_c10d_is_watched():
    import torch

    from easy_debug.capture.probes.c10d_ops import OPS

    ops = {name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")}
    assert "allreduce_" in ops and ops - {"check_for_nan"} <= set(OPS)


@pytest.mark.parametrize(
    "name",
    [
        "torch._C._dynamo.eval_frame:_FrameExecStrategy",
        "torch._C._dynamo.eval_frame:set_code_exec_strategy",
        "torch.nn.modules.module:_has_any_global_hook",
        "torch._C:_get_fp32_precision_getter",
        "torch._C._autograd:SavedTensor.unpack_hook",
        "torch.distributed:Work.get_future_result",
        "torch.distributed:ProcessGroup.abort",
        "torch._C._distributed_c10d:Backend.Options._timeout",
        "torch.fx._symbolic_trace:CURRENT_PATCHER",
        "torch._C:_functions.MseLossBackward0._input_metadata",
    ],
)
def test_a_name_that_older_versions_lack_is_there_in_newer_ones(name):
    """The code does without these, so one that moved would go unnoticed."""
    needs_torch("2.13")
    test_a_private_name_is_where_we_expect_it(name)


def test_only_one_file_calls_cuda():
    calling = [
        path.name
        for path in (PROJECT / "easy_debug").rglob("*.py")
        if re.search(r'(?<!"torch)\.cuda\b|\.is_cuda\b', path.read_text())
    ]
    assert calling == ["accelerator.py"]
