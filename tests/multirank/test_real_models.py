import runpy
import shutil

import pytest
import torch
from launching import PROJECT, SCRIPTS, python, torchrun
from recording import cli, recording, where

import easy_debug as ed

transformers = pytest.importorskip("transformers")
# In one worker, one after the other: together they would not fit a small machine's memory.
pytestmark = pytest.mark.xdist_group("real models")
GPT, BERT = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased"


@pytest.fixture(autouse=True)
def free_the_disk(tmp_path):
    yield
    shutil.rmtree(tmp_path, ignore_errors=True)


def test_an_unchanged_trainer_script_is_quiet_and_a_nudged_weight_is_named():
    for name in ("good", "nudge"):
        ran = python(
            *torchrun(3),
            "-m",
            "easy_debug",
            "run",
            "--path",
            name,
            SCRIPTS / "trainer.py",
            name,
            ENABLE_EASY_DUMP=0,
        )
        assert ran.stderr.count("next: easy-debug check") == 1
    report = ed.check("logs/good")
    assert report.verdict == "identical" and "steps 0-4" in str(report), report
    assert where(ed.check("logs/nudge")) == ("replica", "transformer.h.1.mlp.c_fc.weight", "", 2, [1])


@pytest.mark.pretrained
def test_a_fine_tuning_job_with_a_skipped_update(pretrained):
    pretrained(GPT)
    for name, flags in (("good", []), ("again", []), ("bad", ["--fault"])):
        python(*torchrun(3), PROJECT / "distributed/finetune_distilgpt2.py", *flags, EASY_DUMP_PATH=name)
    assert (
        ed.compare_ranks("logs/good").verdict == ed.compare_runs("logs/again", "logs/good").verdict == "identical"
    )
    for report in (ed.compare_ranks("logs/bad"), ed.compare_runs("logs/bad", "logs/good")):
        assert where(report)[1:] == ("weights", "transformer.h.5.ln_1.weight", 3, [2])


@pytest.mark.pretrained
def test_real_models_train_the_same_when_watched_and_compare_across_formats(pretrained):
    from safetensors.torch import load_file, save_file

    original = pretrained(GPT) / "model.safetensors"
    python(*torchrun(2), SCRIPTS / "pretrained.py", original.parent, pretrained("microsoft/resnet-50"))
    assert ed.check("logs/gpt").verdict == ed.check("logs/resnet").verdict == "identical"
    state = load_file(original)
    torch.save(state, "model.pt")
    for other in ("model.pt", "checkpoint"):
        assert cli("compare", other, original, "--json").json["verdict"] == "identical"
    state["transformer.wte.weight"][40_000, 7] += 1e-3
    save_file(state, "changed.safetensors")
    for other in (original, "model.pt", "checkpoint"):
        (finding,) = cli("compare", "changed.safetensors", other, "--json").json["findings"]
        assert finding["leaf"] == "transformer.wte.weight" and "[40000, 7]" in finding["message"]


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "activation"),
    [(GPT, "transformer.h.3.mlp.act"), (BERT, "distilbert.transformer.layer.3.ffn.activation")],
)
def test_bfloat16_and_autocast_are_close_to_float32_and_another_activation_is_located(
    pretrained, name, activation
):
    folder = pretrained(name)
    text = " ".join((PROJECT / "LICENSE").read_text().split()[20:200])
    tokens = (
        transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids[:, :64].view(2, 32)
    )

    def run(precision, faulty=False):
        kind = transformers.AutoModelForCausalLM if name == GPT else transformers.AutoModelForMaskedLM
        model = kind.from_pretrained(folder).to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
        if faulty:
            model.set_submodule(activation, torch.nn.ReLU())
        optimizer = torch.optim.SGD(model.parameters(), 0)
        with recording(f"{precision}-{faulty}") as folder_of_run, ed.watch(model, optimizer):
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
                loss = model(input_ids=tokens, labels=tokens).loss
            # The fault is in the forward pass, and a backward pass takes a minute on a CPU without bfloat16 units.
            if not faulty:
                loss.backward()
                optimizer.step()
        return folder_of_run

    baseline = run("float32")
    for precision in ("bfloat16", "autocast"):
        report = ed.compare_runs(run(precision), baseline, detailed=True)
        assert report.verdict == "close", report
    first = ed.compare_runs(run("bfloat16", faulty=True), baseline).first
    assert (first.phase, first.name, first.cause) == ("output", activation, "module")


@pytest.mark.pretrained
def test_an_unchanged_job_under_ddp_and_inductor_is_quiet_and_a_clipped_gradient_is_named(pretrained):
    for name in ("good", "fault"):
        words = [
            "run",
            "--level",
            "fingerprint",
            "--path",
            name,
            SCRIPTS / "compiled_gpt2.py",
            pretrained(GPT),
            name,
        ]
        python(*torchrun(2), "-m", "easy_debug", *words, ENABLE_EASY_DUMP=0)
    report = ed.check("logs/good")
    assert report.verdict == "identical" and report.compared > 400 and "steps 0-2" in str(report), report
    report = ed.check("logs/fault")
    assert (report.first.phase, *where(report)[:4]) == (
        "grad",
        "replica",
        "transformer.h.3.mlp.c_fc.weight",
        "",
        1,
    )


@pytest.mark.pretrained
def test_a_packed_training_pass_agrees_with_generation_and_a_wrong_position_in_either_is_located(pretrained):
    example = runpy.run_path(str(PROJECT / "examples/pack_or_generate.py"))
    model, prompts = example["load"](pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
    texts = example["generate"](model, prompts)

    def run(name, work):
        with recording(name) as folder, ed.watch(model, phases="input,output,loss,result"):
            work()
        return folder

    generated, too_far = (
        run(f"generated {f}", lambda f=f: example["generate"](model, prompts, f)) for f in (False, True)
    )
    trained, no_restart = (
        run(f"trained {f}", lambda f=f: example["loss_of"](model, texts, f).backward()) for f in (False, True)
    )
    report = ed.compare_runs(trained, generated)
    assert report.ok and report.compared > 700, str(report)
    for source, baseline in ((no_restart, generated), (too_far, trained)):
        first = ed.compare_runs(source, baseline).first
        assert (first.phase, first.leaf) == ("input", "position_ids") and first.position is not None
