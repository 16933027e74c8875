import pytest
import torch
from recording import record, recording

import easy_debug as ed

transformers = pytest.importorskip("transformers")
PROMPTS = torch.tensor([[3, 4, 5], [6, 7, 8]])


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=20, pad_token_id=0, eos_token_id=None, **sizes)
    )


def generating(**options):
    with ed.watch(model := llama().eval()):
        return [model.generate(PROMPTS, max_new_tokens=3, **options) for _ in range(2)]


def test_a_call_of_generate_is_one_step_and_its_tokens_are_a_result():
    with recording("run", strict=1) as folder:
        tokens = generating(return_dict_in_generate=True)[1].sequences
    run = ed.open_run(folder)
    assert run.steps == [0, 1] and run.records("generate", 1, phase="result")[0].load().equal(tokens)
    assert [found.call for found in run.records("lm_head", 1, phase="output")] == [0, 1, 2]


def test_a_last_token_that_is_chosen_otherwise_is_named():
    baseline = record("baseline", lambda rank: generating())
    assert ed.compare_runs(record("again", lambda rank: generating()), baseline).verdict == "identical"
    first = ed.compare_runs(record("forced", lambda rank: generating(forced_eos_token_id=9)), baseline).first
    assert (first.phase, first.name, first.step, first.cause) == ("result", "generate", 0, "sampling")


def test_passes_of_generate_are_no_micro_batches_even_in_train_mode_or_after_a_failure():
    model = llama()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with recording("run") as folder, ed.watch(model, optimizer):
        with pytest.raises(IndexError):
            model.generate(PROMPTS + 100, max_new_tokens=3)
        tokens = model.generate(PROMPTS, max_new_tokens=3)
        for _ in range(2):
            model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    calls = [found.line for found in ed.open_run(folder).records("", phase="input")]
    assert [line.get("micro", 0) for line in calls if not line.get("eval")] == [0, 1] and len(calls) == 1 + 3 + 2


def test_what_one_rank_generates_after_an_evaluation_is_no_batch_of_it():
    def evaluating(rank, world):
        model = llama().eval()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with ed.watch(model, optimizer), torch.no_grad():
            model(PROMPTS.repeat(1, 2).chunk(world)[rank])
            if rank == 0:
                model.generate(PROMPTS, max_new_tokens=2)

    two, one = (record(str(world), lambda rank, world=world: evaluating(rank, world), world) for world in (2, 1))
    ed.compare_runs(two, one).assert_ok()
