"""Five architectures as transformers builds them, small enough to train hundreds of times."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

BATCH, LENGTH, VOCABULARY, PIXELS, CLASSES = 8, 24, 200, 32, 10
_SIZES = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 3, "num_attention_heads": 4}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


class Architecture(NamedTuple):
    build: Callable[[], Any]
    batch: Callable[[torch.Generator], dict[str, Tensor]]
    # Whether it is counted apart, since the allowances were not derived from it.
    is_held_out: bool = False


def _text(generator: torch.Generator) -> dict[str, Tensor]:
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH), generator=generator)
    return {"input_ids": tokens, "labels": tokens}


def _images(generator: torch.Generator) -> dict[str, Tensor]:
    return {
        "pixel_values": torch.randn(BATCH, 3, PIXELS, PIXELS, generator=generator),
        "labels": torch.randint(CLASSES, (BATCH,), generator=generator),
    }


def _gpt() -> Any:
    sizes = {"n_embd": 64, "n_layer": 3, "n_head": 4, "n_positions": LENGTH, "vocab_size": VOCABULARY}
    rest = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **rest, use_cache=False))


def _llama() -> Any:
    config = transformers.LlamaConfig(**_SIZES, num_key_value_heads=2, vocab_size=VOCABULARY, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def _resnet() -> Any:
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32, 64], depths=[2, 1, 1], layer_type="basic", num_labels=CLASSES
    )
    return transformers.ResNetForImageClassification(config)


def _bert() -> Any:
    config = transformers.BertConfig(
        **_SIZES,
        **_NO_DROPOUT,
        vocab_size=VOCABULARY,
        max_position_embeddings=LENGTH,
    )
    return transformers.BertForMaskedLM(config)


def _vit() -> Any:
    config = transformers.ViTConfig(**_SIZES, **_NO_DROPOUT, image_size=PIXELS, patch_size=8, num_labels=CLASSES)
    return transformers.ViTForImageClassification(config)


ARCHITECTURES = {
    "gpt": Architecture(_gpt, _text),
    "llama": Architecture(_llama, _text),
    "resnet": Architecture(_resnet, _images),
    "bert": Architecture(_bert, _text, is_held_out=True),
    "vit": Architecture(_vit, _images, is_held_out=True),
}
