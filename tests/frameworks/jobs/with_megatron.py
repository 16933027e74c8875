"""TENSOR PIPELINE [distributed-optimizer] [overlap] [untied-gradients] [no-input-sum]. Other ranks share the data."""

import contextlib
import functools
import sys
import zlib
from unittest import mock

import torch
import torch.distributed as dist
from telling import RANK, tell

tensor, pipeline = map(int, sys.argv[1:3])


def make_the_cpu_pass_for_a_gpu():
    def on_cpu(make, *args, device=None, **kwargs):
        return make(*args, device="cpu" if device == "cuda" else device, **kwargs)

    for name in ("empty", "ones", "tensor", "zeros"):
        setattr(torch, name, functools.partial(on_cpu, getattr(torch, name)))
    torch.cuda.current_device = lambda: "cpu"
    for name in ("synchronize", "current_stream", "stream", "Stream"):
        setattr(torch.cuda, name, mock.MagicMock())
    torch.Tensor.cuda = lambda self, *args, **kwargs: self
    torch.compile = lambda function=None, **options: function or (lambda later: later)


make_the_cpu_pass_for_a_gpu()
from megatron.core import distributed, optimizer, parallel_state, pipeline_parallel, tensor_parallel  # noqa: E402
from megatron.core.models.gpt import GPTModel, gpt_layer_specs  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402

tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *args: contextlib.nullcontext()
cpu_type = torch.Tensor.type
torch.Tensor.type = lambda self, *args: cpu_type(self, *args) if args else cpu_type(self).replace(".", ".cuda.")

dist.init_process_group("gloo")
parallel_state.initialize_model_parallel(tensor, pipeline)
config = TransformerConfig(
    num_layers=2,
    hidden_size=16,
    num_attention_heads=2,
    gated_linear_unit=True,
    add_bias_linear=False,
    hidden_dropout=0,
    attention_dropout=0,
    use_cpu_initialization=True,
    pipeline_dtype=torch.float32,
    tensor_model_parallel_size=tensor,
    pipeline_model_parallel_size=pipeline,
)
ends = {
    "pre_process": parallel_state.is_pipeline_first_stage(),
    "post_process": parallel_state.is_pipeline_last_stage(),
}
gpt = GPTModel(
    config, gpt_layer_specs.get_gpt_layer_local_spec(), 32, 8, share_embeddings_and_output_weights=True, **ends
)


def fill(weight, seed):
    """Give all layouts the same model."""
    is_cut = getattr(weight, "tensor_model_parallel", False)
    shape = [
        size * (tensor if is_cut and dim == weight.partition_dim else 1) for dim, size in enumerate(weight.shape)
    ]
    whole = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(seed.encode()))) / 5 + (
        len(shape) == 1
    )
    if is_cut:
        pieces = whole.chunk(tensor * weight.partition_stride, weight.partition_dim)
        whole = torch.cat(pieces[parallel_state.get_tensor_model_parallel_rank() :: tensor], weight.partition_dim)
    weight.data.copy_(whole)


for name, weight in gpt.named_parameters():
    fill(weight, "words" if "word_embeddings" in name or "output_layer" in name else name)
for layer in gpt.decoder.layers:
    for name, weight in layer.named_parameters():
        fill(weight, f"{layer.layer_number} {name}")
if "no-input-sum" in sys.argv:
    projection = gpt.decoder.layers[1].self_attention.linear_qkv
    projection.allreduce_dgrad, projection.disable_grad_reduce = False, True
if "untied-gradients" in sys.argv:
    sys.modules["megatron.core.distributed.finalize_model_grads"]._allreduce_word_embedding_grads = lambda *_: None

is_sharded, overlaps = "distributed-optimizer" in sys.argv, "overlap" in sys.argv
settings = {"use_distributed_optimizer": is_sharded, "overlap_param_gather": overlaps}
model = distributed.DistributedDataParallel(
    config, distributed.DistributedDataParallelConfig(overlap_grad_reduce=overlaps, **settings), gpt
)
config.no_sync_func = model.no_sync if overlaps else None
config.finalize_model_grads_func = distributed.finalize_model_grads
adam = optimizer.get_megatron_optimizer(optimizer.OptimizerConfig(lr=1e-3, clip_grad=0, **settings), [model])


def forward(batches, model):
    tokens = next(batches)
    future = ~torch.ones(1, 1, 8, 8, dtype=torch.bool).tril()
    losses = model(tokens, torch.arange(8).repeat(3, 1), future, labels=tokens.roll(1, 1))
    return losses, lambda losses: (losses.mean(), {"loss": losses.mean().item()})


shares, share = parallel_state.get_data_parallel_world_size(), parallel_state.get_data_parallel_rank()
for step, batches in enumerate(torch.randint(32, (2, 2, 3, 8), generator=torch.Generator().manual_seed(0))):
    model.zero_grad_buffer()
    adam.zero_grad()
    told = pipeline_parallel.get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=iter(batches.chunk(shares)[share]),
        model=model,
        num_microbatches=2 // shares,
        seq_length=8,
        micro_batch_size=3,
    )
    adam.step()
    tell(RANK, step, *(each["loss"] for each in told))
parallel_state.destroy_model_parallel()
dist.destroy_process_group()
