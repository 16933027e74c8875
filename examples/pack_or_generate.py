"""Generates three texts token by token and saves them, or trains on those, packed into one row."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

PROMPTS = ["The capital of France is", "Rounding errors", "A cache holds the keys and values of"]


def load(name=None):
    """Return a model, and the prompts as its ids."""
    torch.manual_seed(0)
    if name:
        tokenizer = AutoTokenizer.from_pretrained(name)
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tokenizer(PROMPTS).input_ids
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=128, initializer_range=0.2, **sizes))
    return model, [list(prompt[::3].encode()) for prompt in PROMPTS]


def generate(model, prompts, fault=False):
    def decode_one_too_far(module, args, kwargs):
        if fault and kwargs["input_ids"].shape[1] == 1:
            kwargs["position_ids"] = kwargs["position_ids"] + 1

    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    settings = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "max_new_tokens": 4}
    with model.model.register_forward_pre_hook(decode_one_too_far, with_kwargs=True, prepend=True):
        rows = model.eval().generate(ids, attention_mask=mask, **settings)
    return [prompt + row[longest:].tolist() for prompt, row in zip(prompts, rows)]


def loss_of(model, texts, fault=False):
    ids = torch.tensor([[token for text in texts for token in text]])
    positions = torch.cat([torch.arange(len(text)) for text in texts])[None]
    labels = ids.masked_fill(positions == 0, -100)
    if fault:
        positions = torch.arange(ids.shape[1])[None]
    return model.train()(ids, position_ids=positions, labels=labels, use_cache=False).loss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=("train", "generate"))
    parser.add_argument("--model", help="a pretrained one; by default a small random Llama")
    parser.add_argument("--fault", action="store_true", help="give the model wrong positions")
    arguments = parser.parse_args()

    model, prompts = load(arguments.model)
    if arguments.mode == "generate":
        torch.save(generate(model, prompts, arguments.fault), "texts.pt")
    else:
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        loss_of(model, torch.load("texts.pt"), arguments.fault).backward()
        optimizer.step()
