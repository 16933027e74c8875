"""A watched job behaves as an unwatched one, and recording never stops without a word."""

import copy
import gc
import io
import os
import shutil
import signal
import threading
import time
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from launching import python, script
from recording import mlp, numbers, recording, train
from torch import nn
from torch.optim import optimizer as optimizer_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

import easy_debug as ed
from easy_debug.adapters.model import ModelTree
from easy_debug.capture.summaries import common

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def names(run, **filters):
    return [record.name for record in ed.open_run(run).records(**filters)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.relu = nn.Linear(8, 8), nn.ReLU()

    def forward(self, x):
        return self.relu(self.linear(x))


def fused(model):
    return torch.ao.quantization.fuse_modules(model, [["linear", "relu"]], inplace=True)


def quantised(model):
    return torch.ao.quantization.quantize_dynamic(model, inplace=True)


TRANSFORMS = {
    "fuse": fused,
    "quantise": quantised,
    "script": torch.jit.script,
    "trace": lambda model: torch.jit.trace(model, numbers(1, 8)),
    "fx": torch.fx.symbolic_trace,
    "export": lambda model: torch.export.export(model, (numbers(1, 8),), strict=False).module(),
    "strict export": lambda model: torch.export.export(model, (numbers(1, 8),), strict=True).module(),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_watched_model_is_transformed_as_any_other_and_is_still_recorded(name):
    model, x = Block().eval(), numbers(1, 8)
    expected = TRANSFORMS[name](copy.deepcopy(model))(x)
    with recording("run", strict=1) as run, ed.watch(model):
        model(x)
        assert TRANSFORMS[name](model)(x).equal(expected)
        torch.save(model, file := io.BytesIO())
        ed.set_step(9)
        model(x)
    assert b"easy_debug" not in file.getvalue()
    assert {"linear", "relu", ""} <= set(names(run, step=9, phase="output")) and ed.check(run).ok


def test_a_module_that_is_swapped_in_later_is_watched_and_the_old_one_let_go():
    model = mlp()
    with recording("run") as run, ed.watch(model, phases=["output"]):
        model(numbers(1, 8))
        old, model[1] = model[1], nn.Sequential(nn.ReLU())
        model(numbers(1, 8))
        assert not old._forward_hooks
    assert names(run, step=1) == ["0", "1.0", "1", "2", ""]


def test_an_output_saves_without_a_warning(on):
    model = mlp()
    with ed.watch(model), warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.save(model(numbers(1, 8)), io.BytesIO())


class Handlers:
    """The forms in which jobs write a handler that raises."""

    @staticmethod
    def plain(number, frame):
        raise TimeoutError

    @staticmethod
    def forgets_its_frame(number, frame):
        del number, frame
        raise TimeoutError

    @staticmethod
    def unsets_itself(*arguments):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        raise TimeoutError


@pytest.fixture
def alarm():
    earlier = signal.getsignal(signal.SIGALRM)
    # Python drops an exception that is raised in one of the collector's callbacks, and Hypothesis has one.
    gc.disable()
    yield
    gc.enable()
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, earlier)


@pytest.mark.parametrize("handler", [Handlers.plain, Handlers.forgets_its_frame, Handlers.unsets_itself])
@pytest.mark.parametrize("where", [(common, "elements"), (os, "write")], ids=["summarising", "writing"])
@pytest.mark.parametrize("act", ["call", "dump"])
def test_what_a_signal_handler_raises_in_our_code_reaches_the_job(alarm, monkeypatch, handler, where, act):
    model = mlp()
    action = model if act == "call" else lambda x: ed.easy_dump(x, level="stats")
    with recording("run") as run, ed.watch(model):
        action(numbers(1, 8))
        signal.signal(signal.SIGALRM, handler)
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(*where, lambda *_: signal.raise_signal(signal.SIGALRM))
            action(numbers(1, 8, seed=1))
        action(numbers(1, 8))
    report = ed.check(run)
    assert report.exit_status == 2 and all("signal handler raised" in text for text in report.warnings)


def test_time_outs_at_any_moment_all_arrive_and_leave_the_job_and_the_run_sound(alarm):
    model, arrived = mlp(), 0
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    signal.signal(signal.SIGALRM, Handlers.plain)
    with recording("run") as run, ed.watch(model):
        train(model, optimizer, 1)
        for trial in range(200):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + 1.7e-5 * trial)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    model(numbers(1, 8))
                time.sleep(0.01)
            except TimeoutError:
                arrived += 1
        assert model(numbers(1, 8)).requires_grad
    report = ed.check(run)
    assert (
        arrived == 200 and not report.findings and all("signal handler raised" in text for text in report.warnings)
    )


def test_a_dropped_model_takes_its_watcher_and_our_hooks_with_it(on):
    gc.collect()
    model, scaler_step = mlp(), torch.amp.GradScaler.step
    watcher = ed.watch(model)
    model(numbers(1, 8)).sum().backward()
    references = [weakref.ref(model), weakref.ref(watcher._parts[0])]
    del model, watcher
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert not optimizer_hooks._global_optimizer_pre_hooks and torch.amp.GradScaler.step is scaler_step


def test_a_part_that_outlives_its_watched_model_is_not_passed_over_in_silence():
    with recording("run") as run:
        model = mlp()
        ed.watch(model)
        model(numbers(1, 8))
        part = model[0]
        del model
        with pytest.warns(RuntimeWarning, match="dropped the watched model"):
            part(numbers(1, 8))
    assert not part._forward_hooks and ed.check(run).verdict == "inconclusive"


def test_a_model_that_cannot_be_watched_is_marked_and_rules_out_a_pass(monkeypatch):
    with recording("run") as run:
        ed.easy_dump(1)
        monkeypatch.setattr(ModelTree, "parameter_names", lambda tree: {}["key"])
        with pytest.warns(RuntimeWarning, match="cannot record the model Sequential"), ed.watch(model := mlp()):
            model(numbers(1, 8))
    for report in (ed.check(run), ed.compare_runs(run, run)):
        assert report.exit_status == 2 and "the model Sequential could not be recorded" in report.warnings[0]


def test_a_child_that_holds_its_parent_is_no_endless_tree():
    model = Block()
    model.relu.parent = model
    with recording("run", strict=1) as run, ed.watch(model, phases=["output"]):
        model(numbers(1, 8))
    assert names(run) == ["linear", "relu", ""]


def test_closing_the_watcher_of_ops_leaves_a_later_mode_in_place(on):
    class Counting(TorchDispatchMode):
        ops = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.ops += 1
            return op(*args, **(kwargs or {}))

    watcher = ed.watch_ops()
    with Counting() as counting:
        watcher.close()
        torch.ones(1)
    assert counting.ops == 1 and _get_current_dispatch_mode_stack() == []


def test_a_dotenv_and_the_runs_folder_hold_after_a_chdir(monkeypatch):
    for folder in ("project", "elsewhere"):
        os.mkdir(folder)
    Path("project/.env").write_text("ENABLE_EASY_DUMP=1\nEASY_DUMP_PATH=mine\n")
    monkeypatch.chdir("project")
    model = mlp()
    with ed.watch(model, phases=["output"], include="^$"):
        ed.easy_dump(1, "before")
        monkeypatch.chdir("../elsewhere")
        model(numbers(1, 8))
        ed.easy_dump(1, "after")
    ed.reset_run_id()
    assert names("../project/logs/mine") == ["before", "", "after"] and os.listdir() == []
    assert ed.easy_dump(1, "in the next run") is None


@pytest.mark.parametrize("level", ["tensor", "fingerprint"])
@pytest.mark.parametrize(
    "remove", [shutil.rmtree, lambda run: shutil.move(run, "moved")], ids=["deleted", "moved"]
)
@pytest.mark.parametrize("act", ["call", "dump"])
def test_a_folder_that_vanishes_gets_a_warning_and_a_new_one_that_says_what_it_lacks(level, remove, act):
    model = mlp()
    action = model if act == "call" else ed.easy_dump
    with recording("run", level=level) as run, ed.watch(model):
        action(numbers(1, 8))
        remove(run)
        ed.set_step(1)
        with pytest.warns(RuntimeWarning, match="was deleted or moved"):
            action(numbers(1, 8))
    report = ed.check(run)
    assert ed.open_run(run).steps == [1] and report.exit_status == 2 and "deleted or moved" in report.warnings[0]
    assert ed.check(run, steps="1-").ok
    assert remove is shutil.rmtree or "the rest of the job" in ed.check("moved").warnings[0]


def test_lines_of_two_files_with_one_name_keep_their_own_text():
    with recording("run") as run:
        for folder, value in (("encoder", "1.0"), ("decoder", "float('nan')")):
            os.mkdir(folder)
            path = script(f"ed.easy_dump({value}, {folder!r})", f"{folder}/model.py")
            exec(compile(Path(path).read_text(), os.path.abspath(path), "exec"))
    first = ed.check(run).first
    assert (first.source, first.source_text) == ("model.py:1", "ed.easy_dump(float('nan'), 'decoder')")


def test_a_function_that_is_named_like_a_pipelines_is_not_taken_for_one():
    pytest.importorskip("torch.distributed.pipelining")

    def forward_one_chunk(self, x):
        return self(x)

    model = mlp()
    with recording("run", strict=1) as run, ed.watch(model):
        forward_one_chunk(model, numbers(1, 8))
    assert len(names(run, phase="output")) == 4


LOOKS_AT_ITSELF = """
    import atexit, os, pickle, sys

    class Own:
        pass

    main, path = sys.modules["__main__"], __file__
    print(sys.argv, sys.path, __file__, __name__, __package__, __spec__ and __spec__.name, __doc__, sorted(vars(main)))
    print(type(__loader__).__name__, type(__builtins__).__name__, "torch" in sys.modules, "numpy" in sys.modules)
    atexit.register(lambda: print(sys.modules["__main__"] is main, len(pickle.dumps(Own())), os.path.exists(path)))
    os.chdir("/")

    def fail():
        raise KeyError("its own")

    fail() if "fail" in sys.argv else sys.exit("a message")
"""


def both_ways(*words, **settings):
    plain, watched = (python(*how, *words, check=False, **settings) for how in ([], ["-m", "easy_debug", "run"]))
    own_lines = [line for line in watched.stderr.splitlines(keepends=True) if not line.startswith("easy-debug: ")]
    return (plain.returncode, plain.stdout, plain.stderr), (watched.returncode, watched.stdout, "".join(own_lines))


@pytest.mark.parametrize("ending", ["fail", "exit"])
@pytest.mark.parametrize("target", ["app/job.py", "./app/../link.py", "app", "-m app.job"])
def test_a_script_sees_and_ends_the_same_under_run_as_under_python(target, ending):
    os.mkdir("app")
    for name in ("job.py", "__main__.py"):
        script(LOOKS_AT_ITSELF, f"app/{name}")
    os.symlink("app/job.py", "link.py")
    plain, watched = both_ways(*target.split(), ending, "--flag")
    assert watched == plain and plain[0] == 1 and "True" in plain[1]


def test_what_a_script_sets_before_it_imports_torch_takes_effect_and_a_strict_export_works():
    job = """
        import os
        os.environ["OMP_NUM_THREADS"] = "3"
        import torch

        model = torch.nn.Linear(2, 2)
        model(torch.ones(1, 2))
        torch.export.export(model, (torch.ones(1, 2),), strict=True)
        torch.export.export(torch.nn.Linear(2, 2), (torch.ones(1, 2),), strict=True)
        print(torch.get_num_threads(), type(torch.__loader__).__name__)
    """
    plain, watched = both_ways(script(job), ENABLE_EASY_DUMP="")
    assert watched == plain and plain[0] == 0
    assert names("logs", phase="output") == [""] and ed.check("logs").ok


def test_what_run_keeps_of_dropped_models_does_not_wait_for_the_garbage_collector():
    job = """
        import copy, gc, torch

        gc.disable()
        model, counts = torch.nn.Linear(2, 2), []
        for copies in (5, 60):
            for _ in range(copies):
                copy.deepcopy(model)(torch.ones(1, 2))
            gc.collect()
            counts.append(len(gc.get_objects()))
        print(counts[1] - counts[0])
    """
    assert int(python("-m", "easy_debug", "run", script(job)).stdout) <= 20


def test_run_keeps_nothing_of_dropped_models_and_finds_a_part_that_outlives_one():
    job = """
        import copy, gc, torch

        model, x, counts = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.ones(1, 2), []
        for _ in range(3):
            for _ in range(5):
                copy.deepcopy(model)(x)
            gc.collect()
            counts.append(len(gc.get_objects()))
        model(x)
        part = model[0]
        del model
        part(x)
        print(counts[2] - counts[1])
    """
    assert int(python("-m", "easy_debug", "run", script(job)).stdout) <= 5
    assert names("logs", phase="param")[-4:] == ["0.weight", "0.bias", "weight", "bias"] and ed.check("logs").ok


def test_spawned_children_can_return_the_scripts_own_classes():
    job = """
        import multiprocessing

        class Own:
            pass

        def make(_):
            return Own()

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(type(pool.map(make, [0])[0]) is Own)
    """
    assert python("-m", "easy_debug", "run", script(job)).stdout == "True\n"


def test_ctrl_c_shows_and_ends_the_same_under_run_as_under_python():
    # A suite that runs in a shell's background inherits an ignored SIGINT.
    job = "from signal import *\nsignal(SIGINT, default_int_handler)\nraise_signal(SIGINT)"
    plain, watched = both_ways(script(job))
    assert watched == plain and plain[0] == -signal.SIGINT


def test_run_goes_on_recording_when_the_job_clears_its_environment():
    job = """
        import os, torch

        model = torch.nn.Linear(2, 2)
        model(torch.ones(2))
        os.environ.clear()
        model(torch.ones(2) * torch.nan)
    """
    python("-m", "easy_debug", "run", "--path", "mine", script(job))
    assert ed.check("logs/mine").first.step == 1


@pytest.mark.parametrize(("value", "finding"), [("1.0", None), ("nan", "non-finite")])
def test_run_finds_a_trained_model_that_is_only_used_through_its_own_method(value, finding):
    job = """
        import sys, torch

        class Head(torch.nn.Linear):
            def loss(self, x):
                return (x @ self.weight).sum() * float(sys.argv[1])

        body, head = torch.nn.Sequential(torch.nn.Linear(2, 2)).requires_grad_(False), Head(2, 2, bias=False)
        optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], 0.1)
        for _ in range(2):
            head.loss(body(torch.ones(2))).backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    python("-m", "easy_debug", "run", script(job), value)
    report = ed.check("logs")
    assert names("logs", phase="grad") == ["weight"] * 2 and (report.first and report.first.code) == finding


@pytest.mark.filterwarnings("ignore:easy_debug")
@pytest.mark.parametrize("act", ["call", "dump"])
def test_steps_that_were_lost_while_no_folder_could_be_made_are_marked_once_one_can(act):
    action = mlp() if act == "call" else ed.easy_dump
    with recording("run") as run, ed.watch(action if act == "call" else mlp()):
        action(numbers(1, 8))
        shutil.rmtree(run)
        Path(run).touch()
        ed.set_step(1)
        action(numbers(1, 8))
        os.remove(run)
        ed.set_step(2)
        action(numbers(1, 8))
    assert [ed.check(run, steps=steps).exit_status for steps in ("0,2", "1-2", "2")] == [2, 2, 0]


def test_a_dump_from_a_side_thread_reads_no_gradient_that_training_may_be_clearing(monkeypatch):
    from easy_debug.capture.probes.live_tensors import LiveModels

    threads, held = [], LiveModels._held
    monkeypatch.setattr(
        LiveModels, "_held", lambda self: (threads.append(threading.current_thread()), held(self))[1]
    )
    with recording("run") as run:
        thread = threading.Thread(target=ed.easy_dump, args=(numbers(3), "side"))
        thread.start()
        thread.join()
        ed.easy_dump(numbers(3), "main")
    assert set(threads) == {threading.main_thread()} and len(ed.open_run(run).records()) == 2
