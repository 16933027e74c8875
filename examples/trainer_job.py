"""A job under transformers' Trainer that knows nothing of Easy Debug. It makes its optimizer before its new head."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, tie_word_embeddings=False))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
model.lm_head = torch.nn.Linear(32, 64, bias=False)

texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (96, 16))]
arguments = TrainingArguments("logs/trainer", num_train_epochs=1, use_cpu=True, report_to=[], save_strategy="no")
Trainer(model, arguments, train_dataset=texts, optimizers=(optimizer, None)).train()
