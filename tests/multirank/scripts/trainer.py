"""A Hugging Face script that knows nothing of us."""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


class Nudge(TrainerCallback):
    def on_step_begin(self, args, state, control, model=None, **_):
        if "nudge" in sys.argv and (state.global_step, args.process_index) == (2, 1):
            model.transformer.h[1].mlp.c_fc.weight.data[3, 4] += 1e-4


torch.manual_seed(0)
model = GPT2LMHeadModel(
    GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=2, n_positions=16, bos_token_id=0, eos_token_id=0)
)
data = [{"input_ids": row, "labels": row} for row in torch.randint(99, (96, 16))]
options = {
    "gradient_accumulation_steps": 2,
    "gradient_checkpointing": True,
    "per_device_train_batch_size": 2,
    "max_steps": 4,
}
quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "eval_strategy": "steps", "eval_steps": 2}
arguments = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", **options, **quiet)
Trainer(model, arguments, train_dataset=data, eval_dataset=data[:6], callbacks=[Nudge()]).train()
torch.distributed.destroy_process_group()
