"""`lora [CHECKPOINT [forget]]`, or `grpo`."""

import sys

import datasets
import peft
import tokenizers
import torch
import transformers
import trl
from telling import RANK, WORLD, tell

kind, checkpoint = sys.argv[1], next(iter(sys.argv[2:]), None)
transformers.set_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(
    transformers.LlamaConfig(vocab_size=20, pad_token_id=0, eos_token_id=1, **sizes)
)
settings = {
    "output_dir": "resumed" if checkpoint else "out",
    "use_cpu": True,
    "bf16": False,
    "ddp_backend": "gloo" if WORLD > 1 else None,
    "per_device_train_batch_size": 4 // WORLD,
    "learning_rate": 1e-2,
    "report_to": "none",
    "disable_tqdm": True,
}


class Telling:
    def training_step(self, *args, **kwargs):
        if "forget" in sys.argv and self.state.global_step == 2:
            self.optimizer.state.clear()
        loss = super().training_step(*args, **kwargs)
        tell(RANK, self.state.global_step, loss.item())
        return loss


def lora():
    class Trainer(Telling, transformers.Trainer):
        pass

    rows = [{"input_ids": row, "labels": row} for row in torch.randint(2, 20, (16, 6)).tolist()]
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    arguments = transformers.TrainingArguments(max_steps=4, save_steps=2, **settings)
    Trainer(adapted, arguments, train_dataset=rows).train(resume_from_checkpoint=checkpoint)


def grpo():
    class Trainer(Telling, trl.GRPOTrainer):
        pass

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({chr(97 + number): number for number in range(20)}, "c")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    model.save_pretrained(f"base{RANK}")
    Trainer(
        f"base{RANK}",
        lambda completions, **_: [float(sum(map(ord, text))) for text in completions],
        trl.GRPOConfig(
            max_steps=2, num_generations=4, max_completion_length=5, beta=0.1, save_strategy="no", **settings
        ),
        datasets.Dataset.from_dict({"prompt": ["d e f", "g h i", "j k l", "m n o"]}),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="a", eos_token="b"
        ),
    ).train()


{"lora": lora, "grpo": grpo}[kind]()
