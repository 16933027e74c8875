import copy
import gc
import io
import math
import weakref

import pytest
import torch
from launching import python, script
from recording import cli, mlp, needs_torch, numbers, record, recording, train, where
from torch import nn
from torch.utils.checkpoint import checkpoint

import easy_debug as ed

pytestmark = pytest.mark.usefixtures("each_device")


class Awkward(nn.Module):
    """In-place ops on views, tied weights, a module called twice, and nested outputs."""

    def __init__(self, wrap=lambda module, x: module(x)):
        super().__init__()
        self.first, self.twice, self.last = (
            nn.Linear(8, 8),
            nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2)),
            nn.Linear(8, 8),
        )
        self.last.weight, self.wrap = self.first.weight, wrap

    def forward(self, x):
        hidden = self.first(x[None]).relu_()
        hidden = self.wrap(self.twice, self.wrap(self.twice, hidden).sin())
        return {"out": self.last(hidden), "more": (hidden, None)}


def selective(module, x):
    needs_torch("2.5")
    from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

    def policy(_, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if "mm" in str(op) else CheckpointPolicy.PREFER_RECOMPUTE

    return checkpoint(
        module, x, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(policy)
    )


WRAPS = {
    "plain": lambda module, x: module(x),
    "reentrant": lambda module, x: checkpoint(module, x, use_reentrant=True),
    "not reentrant": lambda module, x: checkpoint(module, x, use_reentrant=False),
    "selective": selective,
}


def awkward_job(wrap="plain", **options):
    torch.manual_seed(0)
    model = Awkward(WRAPS[wrap])
    optimizer = torch.optim.AdamW(model.parameters())
    with ed.watch(model, optimizer, **options):
        losses = train(lambda x: model(x)["out"], optimizer, 3)
    return losses, [parameter.tolist() for parameter in model.parameters()]


def summary(folder, **filters):
    return [(r.step, r.phase, r.name) for r in ed.open_run(folder).records(**filters)]


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("level", ["tensor", "stats", "fingerprint"])
def test_watching_changes_no_bit_and_checkpointing_changes_no_record(wrap, level):
    expected = awkward_job(wrap)
    with recording("run", strict=1) as run:
        assert awkward_job(wrap, level=level) == expected
    assert ed.check(run).verdict == "identical"
    assert bool(summary(run, phase="recompute")) == (wrap != "plain")
    assert ed.compare_runs(run, record("plain", lambda rank: awkward_job(level=level))).verdict == "identical"


def test_phases_names_and_values_are_those_of_the_interface():
    model, x = mlp(), numbers(6, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with recording("run") as folder, ed.watch(model, optimizer):
        out = model(x)
        out.square().sum().backward()
        optimizer.step()
    run = ed.open_run(folder)
    assert list(dict.fromkeys(r.phase for r in run.records())) == [
        "param",
        "rng",
        "input",
        "output",
        "grad_output",
        "grad",
        "optimizer",
    ]
    assert [r.name for r in run.records(phase="output")] == ["0", "1", "2", ""]
    assert run.records("", phase="input")[0].load().equal(x) and run.records("2", phase="grad_output")[
        0
    ].load().equal(2 * out)
    assert run.records("0.bias", phase="grad")[0].load().equal(model[0].bias.grad)
    assert run.records(phase="optimizer")[0].load()["0.lr"] == 0.1


def test_the_gradient_of_a_view_that_is_changed_in_place_is_recorded():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
    with recording("run") as folder, ed.watch(model):
        out = model(numbers(2, 3, 4))
        out.sum().backward()
    (found,) = ed.open_run(folder).records("0", phase="grad_output")
    assert found.load().equal((out > 0).float())


def test_filters_pick_by_name_leaf_type_dtype_and_step():
    def names(**options):
        with recording("-".join(options)) as run:
            awkward_job(phases=["output"], **options)
        return {(r.step, r.name, entry["path"]) for r in ed.open_run(run).records() for entry in r.leaves}

    assert names(include="^more", steps=1) == {(1, "", "more.0")}
    assert names(include_type=nn.Linear, exclude="first|last", steps="2-") == {(2, "twice.0", "")}
    assert names(include="twice", exclude_type="Linear|Seq", include_dtype="float32", steps=[0]) == {
        (0, "twice.1", "")
    }
    assert names(exclude_dtype=torch.float32) == set()
    for wrong in (
        {"phases": ["outptu"]},
        {"include": "("},
        {"level": "x"},
        {"include_dtype": "x"},
        {"on_nonfinite": "x"},
    ):
        with pytest.raises(ed.EasyDebugError):
            ed.watch(mlp(), **wrong)


def test_steps_follow_the_optimizer_or_the_calls_or_set_step():
    model = mlp()
    with recording("calls") as run, ed.watch(model, phases=["output"], include="^$") as watcher:
        for step in (None, None, 10, None):
            ed.set_step(step) if step else None
            model(numbers(1, 8))
        with watcher.pause():
            model(numbers(1, 8))
    assert [step for step, *_ in summary(run)] == [0, 1, 10, 11]

    class Nested(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    torch.optim.SGD(model.parameters())
    optimizer = Nested(model.parameters(), 0.1)
    with recording("optimizer") as run, ed.watch(model, optimizer, phases=["grad"], include="2.bias"):
        for _ in range(3):
            optimizer.step(lambda: model(numbers(1, 8)).sum().backward())
    assert [step for step, *_ in summary(run)] == [0, 1, 2]


def test_several_models_keep_their_names_apart_and_share_the_step():
    student, teacher = mlp(), mlp()
    optimizer = torch.optim.SGD(student.parameters(), 0.1)
    with recording("run") as run, ed.watch(student, optimizer), ed.watch(teacher):
        train(lambda x: student(x) - teacher(x) + teacher(x).detach(), optimizer)
    assert {(s, n) for s, _, n in summary(run, phase="param") if "0.weight" in n} == {
        (s, n) for s in (0, 1) for n in ("0.weight", "model2.0.weight")
    }


def test_unchanged_values_are_stored_once():
    model = nn.Sequential(nn.Sequential(nn.Linear(256, 256))).requires_grad_(False)
    with recording("run") as run, ed.watch(model):
        for step in range(5):
            model(numbers(1, 256, seed=step))
    assert sum(path.stat().st_size for path in run.glob("*.bin")) < 1.1 * 256 * 256 * 4


def test_nothing_is_kept_alive_and_closing_removes_every_hook(on):
    from torch.optim import optimizer as hooks

    model, seen = mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler_step = torch.amp.GradScaler.step
    watcher = ed.watch(model, optimizer)
    own = model[1].register_forward_hook(lambda _, args, out: seen.append(weakref.ref(out)))
    gc.disable()
    try:
        train(model, optimizer)
        assert [reference() for reference in seen] == [None, None]
    finally:
        gc.enable()
    own.remove()
    out = model(numbers(1, 8))
    watcher.close()
    assert not out._backward_hooks and not any(
        part._forward_hooks or part._forward_pre_hooks for part in model.modules()
    )
    assert not hooks._global_optimizer_pre_hooks and torch.amp.GradScaler.step is scaler_step


def test_a_watched_model_can_be_copied_pickled_and_scripted():
    model = mlp()
    with recording("run") as run, ed.watch(model, phases=["output"]):
        torch.save(model, file := io.BytesIO())
        for other in (
            copy.deepcopy(model),
            torch.jit.script(model),
            torch.jit.trace(model, numbers(1, 8), check_trace=False),
        ):
            with ed.watch(other, phases=[]):
                other(numbers(1, 8))
        model(numbers(1, 8))
    assert len(summary(run)) == 4 and b"easy_debug" not in file.getvalue()
    assert not vars(model._forward_hooks) and torch.jit._recursive.create_script_module.__module__.startswith(
        "torch"
    )


def test_a_parameter_outside_the_model_is_recorded_too():
    def job(rank):
        model, temperature = mlp(), nn.Parameter(torch.ones(()))
        optimizer = torch.optim.SGD([*model.parameters(), temperature], 0.1)
        temperature.register_hook(lambda gradient: gradient * (2 if rank == 2 else 1))
        with ed.watch(model, optimizer):
            train(lambda x: model(x) * temperature, optimizer)

    assert where(ed.check(record("run", job, 3))) == ("replica", "optimizer.outside.0", "", 0, [2])


def test_each_run_of_a_process_starts_at_step_0(on):
    for name in "ab":
        on.setenv("EASY_DUMP_PATH", name)
        awkward_job()
    assert ed.open_run("logs/a").steps == ed.open_run("logs/b").steps == [0, 1, 2]


def test_weights_that_change_after_a_validation_are_recorded_as_training_sees_them():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with recording("run") as run, ed.watch(model, optimizer):
        train(model, optimizer, 1)
        with torch.no_grad():
            model.eval()(numbers(1, 8))
            model[2].bias.zero_()
        train(model.train(), optimizer, 1)
    assert [found.stats["norm"] for found in ed.open_run(run).records("2.bias", 1, phase="param")] == [0]


def test_a_tensor_that_cannot_be_read_leaves_a_gap_and_the_job_goes_on():
    model = mlp()
    model.register_buffer("freed", torch.ones(4))
    model.freed.untyped_storage().resize_(0)
    with pytest.warns(RuntimeWarning, match="freed"), recording("run") as run, ed.watch(model):
        model(numbers(1, 8))
    assert (
        len(summary(run, phase="output")) == 4
        and ed.compare_runs(run, run).verdict == ed.check(run).verdict == "inconclusive"
    )


@pytest.mark.parametrize("compile_first", [True, False])
def test_a_compiled_model_is_never_silently_left_out(compile_first):
    torch.compiler.reset()
    model = mlp()
    optimizer, compiled = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.compile(model, backend="aot_eager", fullgraph=True),
    )
    with (
        pytest.warns(RuntimeWarning, match="TORCHDYNAMO_DISABLE=1"),
        recording("run") as run,
        ed.watch(compiled if compile_first else model, optimizer),
    ):
        train(compiled, optimizer)
    assert {(1, "param", "0.weight"), (1, "grad", "0.weight")} <= set(summary(run))
    assert ((1, "output", "") in summary(run)) == compile_first and "torch.compile" in ed.check(run).warnings[0]


def test_a_recomputed_output_that_differs_is_found():
    def job(preserve):
        model = Awkward(lambda module, x: checkpoint(module, x, use_reentrant=True, preserve_rng_state=preserve))
        with ed.watch(model):
            model(numbers(6, 8))["out"].sum().backward()

    first = ed.check(record("bad", lambda rank: job(False))).first
    assert (first.phase, first.name) == ("recompute", "twice.1")
    assert ed.check(record("good", lambda rank: job(True))).ok


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.softmax, self.down, self.between = (
            nn.Linear(8, 6),
            nn.Softmax(-1),
            nn.Linear(6, 4),
            lambda x: x,
        )
        self.register_buffer("mask", torch.full((6, 6), -math.inf).triu(1))

    def forward(self, x):
        scratch = torch.empty(2, 6, 6)
        scratch[0] = self.softmax(self.up(x) + self.mask)
        return self.down(self.between(scratch[0]))


def masked_job(fault=lambda model: None, watch=ed.watch, batch=lambda step: numbers(6, 8)):
    model = Masked()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, optimizer):
        train(model, optimizer, 1)
        fault(model)
        train(model, optimizer, 2, batch)


@pytest.mark.parametrize(
    ("cause", "phase", "name", "job"),
    [
        (
            "module",
            "output",
            "up",
            {"fault": lambda model: model.up.register_forward_hook(lambda *seen: seen[2] / 0)},
        ),
        ("between_modules", "input", "down", {"fault": lambda model: setattr(model, "between", torch.log)}),
        ("weights", "param", "down.bias", {"fault": lambda model: model.down.bias.data.fill_(math.nan)}),
        ("data", "input", "", {"batch": lambda step: numbers(6, 8).log()}),
        ("backward", "grad_output", "softmax", {"fault": lambda model: setattr(model, "between", torch.sqrt)}),
    ],
)
@pytest.mark.parametrize("level", ["stats", "fingerprint"])
def test_the_origin_of_a_nan_is_found_and_the_mask_is_not_blamed(cause, phase, name, job, level):
    first = ed.check(record("bad", lambda rank: masked_job(**job), level=level)).first
    assert (first.kind, first.cause, first.phase, first.name, first.step) == ("nonfinite", cause, phase, name, 1)
    assert ed.check(record("good", lambda rank: masked_job(), level=level)).verdict == "identical"


def test_on_nonfinite_stops_the_job_at_the_origin(on):
    def watch(*arguments):
        return ed.watch(*arguments, on_nonfinite="raise")

    masked_job(watch=watch)
    with pytest.raises(FloatingPointError, match="output of up on rank 0"):
        masked_job(lambda model: model.up.register_forward_hook(lambda *seen: seen[2] / 0), watch)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_is_counted_and_not_blamed(fused):
    def job(scale):
        model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=scale, backoff_factor=2.0**-30)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
        with ed.watch(model, optimizer):
            for _ in range(2):
                with torch.autocast("cpu", torch.float16):
                    loss = model(numbers(6, 8)).float().square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                gradient = model[2].bias.grad.clone()
                optimizer.zero_grad()
        return gradient

    with recording("run") as run:
        gradient = job(2.0**40)
    report = ed.check(run)
    assert report.ok and "skipped step 0" in str(report)
    assert torch.allclose(ed.open_run(run).records("2.bias", 1, phase="grad")[0].load(), gradient)


def root_of_zero(x):
    return torch.sqrt(x)


def test_a_nan_born_in_the_backward_pass_is_traced_to_its_op_and_forward_line():
    def ops(*_):
        return ed.watch_ops()

    report = ed.check(
        record("bad", lambda rank: masked_job(lambda model: setattr(model, "between", root_of_zero), ops))
    )
    assert where(report) == ("nonfinite", "aten.div.Tensor", "", 1, [0]) and "SqrtBackward" in report.first.message
    assert report.first.source == f"test_watch.py:{root_of_zero.__code__.co_firstlineno + 1}"
    assert ed.check(record("good", lambda rank: masked_job(watch=ops))).verdict == "identical"


def test_a_nan_that_a_later_op_masks_away_is_not_blamed():
    with recording("run") as run, ed.watch_ops():
        x = numbers(9)
        torch.where(x > 0, x.log(), 0).sum()
    assert ed.check(run).ok


def test_ops_know_their_inputs_module_and_device_and_change_no_bit():
    model = mlp()
    expected = train(model, torch.optim.AdamW(model.parameters()))
    model = mlp()
    with recording("run", strict=1) as run, ed.watch_ops(include_type=[torch.ops.aten.addmm, "tanh"]):
        assert train(model, torch.optim.AdamW(model.parameters())) == expected
    product, tanh, _, back = (found.line for found in ed.open_run(run).records(step=1))
    assert (tanh["module"], tanh["device"], tanh["inputs"][0]["op"]) == ("1", "cpu", product["number"])
    assert (back["name"], back["module"], back["source"]) == ("aten.tanh_backward.default", "1", tanh["source"])


@pytest.mark.parametrize("trigger", ["nothing", "flush", "exception", "nan"])
def test_a_ring_of_ops_is_written_only_when_it_matters(trigger):
    with (
        recording("run") as run,
        pytest.raises(KeyError) if trigger == "exception" else torch.no_grad(),
        ed.watch_ops(keep_last=3, level="tensor"),
    ):
        x = torch.zeros(2)
        for _ in range(9):
            x += 1
        {"nothing": int, "flush": ed.flush, "exception": lambda: {}[0], "nan": lambda: (-x).log()}[trigger]()
    kept = [found.load()[0].item() for found in ed.open_run(run).records()]
    assert kept[:1] == {"nothing": [], "nan": [9]}.get(trigger, [7]) and len(kept) == 3 * bool(kept)


UNCHANGED = """
    import sys, torch
    from torch import nn

    if __name__ == "__main__":
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(2):
            for micro in range(3):
                out = model(input=torch.randn(2, 4)) if "call" in sys.argv else model.forward(torch.randn(2, 4))
                nn.MSELoss()(out, torch.zeros(2, 1)).backward()
            optimizer.step()
        print(sys.argv[1:])
        sys.exit(7)
"""


@pytest.mark.parametrize(("target", "how"), [(["job.py"], "call"), (["-m", "job"], "forward")])
@pytest.mark.parametrize("each_device", ["cpu"], indirect=True)
def test_run_watches_an_unchanged_script_and_passes_on_its_arguments_and_status(target, how):
    script(UNCHANGED)
    ran = python(
        "-m",
        "easy_debug",
        "run",
        "--level",
        "stats",
        *target,
        how,
        "--level",
        "--json",
        check=False,
        ENABLE_EASY_DUMP="",
    )
    assert (ran.returncode, ran.stdout) == (7, f"['{how}', '--level', '--json']\n"), ran.stderr
    assert "ended on SystemExit: 7" in cli(*ran.stderr.rpartition("next: easy-debug")[2].split()).out
    assert summary("logs", name="1.bias") == [
        (step, phase, "1.bias") for step in (0, 1) for phase in ("param", "grad")
    ]
    assert len(summary("logs", name="", step=0, phase="input")) == 3 * (how == "call")
