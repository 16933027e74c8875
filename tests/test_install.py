import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest
from launching import PROJECT, environment, python
from recording import cli, record

import easy_debug as ed


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_install_in_a_new_venv_dumps_and_compares(route):
    def run(*command, **settings):
        done = subprocess.run(
            list(map(str, command)), env=environment(**settings), capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    shutil.copytree(PROJECT / "easy_debug", "source/easy_debug", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(PROJECT / name, "source")
    if route == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./source")
        target = next(Path().glob("torch_easy_debug-*.whl"))
    else:
        for arguments in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            run("git", "-C", "source", *arguments.split())
        target = f"git+file://{Path('source').resolve()}"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "--no-deps", target)
    # The dependencies are borrowed, as installing torch again takes minutes. Nested .pth files are not followed.
    (next(Path("venv/lib").glob("*/site-packages")) / "borrowed.pth").write_text(site.getsitepackages()[0])
    dump = "import torch, easy_debug as ed; ed.easy_dump(torch.ones(3), 'x'); print(ed.__file__)"
    assert all("/venv/lib/" in run("venv/bin/python", "-c", dump, EASY_DUMP_PATH=name) for name in "ab")
    assert run("venv/bin/easy-debug", "compare", "logs/a", "logs/b", "--html", "page.html").startswith("IDENTICAL")


def test_help_and_ls_import_no_torch():
    run = record("run", lambda rank: ed.easy_dump(1))
    imported = python("-X", "importtime", "-m", "easy_debug", "ls", run).stderr
    assert "numpy" in imported and "| torch" not in imported.replace("  ", "")
    assert "numpy" not in python("-X", "importtime", "-m", "easy_debug", "--help").stderr


@pytest.mark.parametrize("command", ["run", "check", "compare", "explain", "view", "ls", "merge"])
def test_each_commands_help_has_an_example(command, capsys):
    from easy_debug.cli.main import main

    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"examples:\n  easy-debug {command}" in capsys.readouterr().out


def test_a_mistyped_name_gets_a_suggestion():
    assert (
        "Did you mean 'compare'" in cli("compair").err
        and "Did you mean '--detailed'" in cli("check", "x", "--detaled").err
    )


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    monkeypatch.setitem(sys.modules, "dask.distributed", None)
    assert "torch-easy-debug[remote]" in cli("ls", "s3://bucket/run").err
    assert (
        "torch-easy-debug[dask]"
        in cli("check", record("run", lambda rank: ed.easy_dump(1)), "--dask", "nowhere").err
    )


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_a_terminal_gets_colour_unless_told_not_to_and_a_pipe_never(no_color, coloured):
    pexpect = pytest.importorskip("pexpect")
    run = record("run", lambda rank: ed.easy_dump(1))
    shown = pexpect.run(
        f"{sys.executable} -m easy_debug check {run}", env=environment(NO_COLOR=no_color, TERM="xterm")
    )
    assert (b"\x1b[" in shown) == coloured and b"no fault found" in shown and "\x1b" not in cli("check", run).out
