"""The wrapper that `apply_activation_checkpointing` puts around a block."""

from easy_debug.adapters.interface import Adapter


class Checkpointing(Adapter):
    framework = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
    inner_attribute = "_checkpoint_wrapped_module"
