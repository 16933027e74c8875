import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from launching import python, script
from recording import record

import easy_debug as ed
from easy_debug.pytest_plugin import _folder_name
from easy_debug.store.transfer.baseline import replace

SUITE = """
import os, subprocess, sys
import pytest, torch
from torch import nn
import easy_debug as ed

SCALE = float(os.environ.get("SCALE", 1))

@pytest.mark.parametrize("width", ["a/8", "A/8", "a:8"])
def test_step(easy_debug_baseline, width):
    torch.manual_seed(ord(width[0]) + ord(width[1]))
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    model[1].register_forward_hook(lambda *seen: seen[2] * (SCALE if width == "A/8" else 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with easy_debug_baseline(model, optimizer):
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()

class TestDumps:
    def test_two_blocks(self, easy_debug_baseline):
        with easy_debug_baseline(level="tensor"):
            ed.easy_dump(torch.ones(3), "x")
        with easy_debug_baseline(tolerance={"y": 0.5}):
            ed.easy_dump(torch.ones(3) * SCALE, "y")
        assert ed.easy_dump(1) is None

def test_ranks(easy_debug_baseline):
    code = "import os, easy_debug as ed; ed.easy_dump(1.5, 'loss')"
    with easy_debug_baseline():
        for rank in "01":
            subprocess.run([sys.executable, "-c", code], env=os.environ | {"RANK": rank, "WORLD_SIZE": "2"}, check=True)
"""


def run_pytest(*arguments, **settings):
    return python(
        "-m", "pytest", "-p", "no:cacheprovider", *arguments, check=False, ENABLE_EASY_DUMP=0, **settings
    )


def stamps():
    return {path: path.read_bytes() for path in Path("baselines").rglob("*") if path.is_file()}


def test_a_baseline_is_recorded_committed_compared_and_renewed():
    pytest.importorskip("xdist")
    script(SUITE, "test_model.py")
    Path(".env").write_text("EASY_DUMP_STEPS=7\nEASY_DUMP_INCLUDE=nothing\n")
    first = run_pytest("-n", "2", "--easy-debug-renew")
    assert "5 passed" in first.stdout and first.stdout.count("baselines/test_model/") == 6
    before = stamps()
    here, host = str(Path.cwd()).encode(), f'"{socket.gethostname()}"'.encode()
    assert not [path for path, data in before.items() if here in data or host in data]

    # As a colleague gets it, whose git converts line ends and ignores checkpoints.
    Path(".gitignore").write_text("*.pt\n*.jsonl\n")
    for arguments in ("init", "add .", "commit -m baselines", "clone . clone"):
        settings = "-c core.autocrlf=true -c user.name=test -c user.email=test@example.com"
        subprocess.run(["git", *settings.split(), *arguments.split()], check=True, capture_output=True)
    changed = run_pytest("-n", "2", cwd="clone", SCALE=1.1)
    assert "1 failed, 4 passed" in changed.stdout and "DIFFERENT  output of 1 differs at step 0" in changed.stdout
    assert "easy-debug compare " in changed.stdout and "pytest --easy-debug-renew" in changed.stdout

    shutil.rmtree("clone")
    renewed = run_pytest("--easy-debug-renew", "-k", "test_step", SCALE=1.1)
    assert renewed.stdout.count("baselines/test_model/") == 1
    assert {path.parts[2] for path in before.keys() ^ stamps().keys()} == {_folder_name("test_step[A/8]")}


MISTAKES = """
import pytest, easy_debug as ed

def test_new(easy_debug_baseline):
    with easy_debug_baseline():
        ed.easy_dump(1.0, "x")

def test_empty(easy_debug_baseline):
    with easy_debug_baseline():
        pass

def test_without_with(easy_debug_baseline):
    easy_debug_baseline()

def test_gap(easy_debug_baseline):
    with easy_debug_baseline():
        ed.easy_dump(iter([1]), "x")

def test_raises(easy_debug_baseline):
    with easy_debug_baseline():
        ed.easy_dump(1.0, "x")
        raise KeyError("the test's own")

def test_caught_outside(easy_debug_baseline):
    with pytest.raises(KeyError), easy_debug_baseline():
        raise KeyError

def test_fails_later(easy_debug_baseline):
    with easy_debug_baseline():
        ed.easy_dump(1.0, "x")
    assert False
"""


def test_nothing_passes_or_is_renewed_that_was_not_compared_or_is_not_whole():
    script(MISTAKES, "test_mistakes.py")
    said = run_pytest().stdout
    assert "7 failed" in said and not Path("baselines").exists()
    for words in ("there is no baseline in baselines/", "nothing was recorded", "Write `with", "the test's own"):
        assert words in said
    assert "would not pass even against itself" in run_pytest("--easy-debug-renew").stdout
    assert [path.name for path in Path("baselines/test_mistakes").iterdir()] == ["test_new"]

    index = next(Path("baselines").rglob("index-*"))
    index.write_bytes(index.read_bytes().replace(b'"1.0"', b'"2.0"'))
    assert "is damaged" in run_pytest("-k", "test_new").stdout
    assert "baselines renewed" in run_pytest("-k", "test_new", "--easy-debug-renew").stdout


BLOCKS = """
import os, torch, easy_debug as ed

def test_blocks(easy_debug_baseline):
    for _ in range(int(os.environ["BLOCKS"])):
        with easy_debug_baseline(level="tensor"):
            ed.easy_dump(torch.ones(900), "x")
"""


def test_a_block_that_is_gone_fails_and_a_renewal_mends_that_and_a_damaged_value():
    script(BLOCKS, "test_it.py")
    run_pytest("--easy-debug-renew", BLOCKS=2)
    assert "no block was compared with baselines/test_it/test_blocks.2" in run_pytest(BLOCKS=1).stdout
    value = next(Path("baselines/test_it/test_blocks").glob("step_*"))
    value.write_bytes(value.read_bytes().replace(b"\x80\x3f", b"\x81\x3f", 1))
    assert run_pytest("--easy-debug-renew", BLOCKS=1).stdout.count("baselines/test_it/") == 2
    assert os.listdir("baselines/test_it") == ["test_blocks"] and ed.check("baselines/test_it/test_blocks").ok


def test_a_renewal_that_is_interrupted_leaves_the_old_baseline(monkeypatch):
    old, new = (ed.open_run(record(name, lambda rank: ed.easy_dump(1.0))) for name in "ab")
    replace(Path("baselines/x"), old, Path.cwd())
    before, rename = stamps(), os.rename

    def interrupted(source, target):
        if Path(source).name == "new":
            raise KeyboardInterrupt
        rename(source, target)

    monkeypatch.setattr(os, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        replace(Path("baselines/x"), new, Path.cwd())
    assert stamps() == before


def test_loading_the_plugin_imports_neither_torch_nor_numpy():
    code = "import sys, easy_debug.pytest_plugin; print({'torch', 'numpy'} & set(sys.modules))"
    assert python("-c", code).stdout == "set()\n"
