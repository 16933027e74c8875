"""`easy-debug verify`, which takes the reference from a script."""

import json
from pathlib import Path

import pytest
from launching import python, script
from recording import cli, record
from verifying import Job, scaled

from easy_debug.cli.arguments import parse

REFERENCE = """
    import atexit, os, sys
    from pathlib import Path
    import torch
    import easy_debug as ed
    sys.path.append({tests!r})
    from verifying import blocks

    os.environ["ENABLE_EASY_DUMP"] = "1"
    print("from Python", sys.argv[1:])
    os.write(1, b"from C")
    os.makedirs("elsewhere"), os.chdir("elsewhere")
    atexit.register(Path("saved at exit").touch)
    torch.nn.Linear(2, 2)(torch.ones(2))  # It only prepares the data.
    model = torch.compile(blocks({depth}))
    model(torch.ones(1, 16))  # A look at the shapes, before there is an optimizer.
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    ed.easy_dump(1, "dumped")
    try:
        with torch.autocast("cpu"), torch.no_grad():
            model(torch.ones(1, 16))
        with torch.autocast("cpu"):
            model(torch.ones(1, 16)).sum().backward()
    finally:
        Path("saved").touch()
"""


def verify(*arguments):
    return python("-m", "easy_debug", "verify", *arguments, check=False)


def reference(depth=3):
    return script(REFERENCE.format(tests=str(Path(__file__).parent), depth=depth), "reference.py")


def test_the_script_is_stopped_before_it_saves_anything_and_its_output_is_kept_apart():
    run = Job(plant=scaled("1.up", 1.001)).record()
    reference()
    ran = verify("--json", run, "--html", "page.html", "-m", "reference", "--json", "its own")
    report = json.loads(ran.stdout)
    assert (
        ran.returncode == 1
        and [each["name"] for each in report["findings"]] == ["1.up"]
        and report["warnings"] == []
    )
    assert "from Python ['--json', 'its own']" in ran.stderr and "from C" in ran.stderr
    assert list(Path("elsewhere").iterdir()) == [] and Path("page.html").exists()


def test_html_after_the_script_is_the_scripts_and_the_report_says_so():
    ran = verify(Job().record(), reference(), "--html", "page.html")
    assert ran.returncode == 0 and "warning: no page was written: --html stands after the script" in ran.stdout
    assert "from Python ['--html', 'page.html']" in ran.stderr and not Path("page.html").exists()


def test_another_model_gets_the_first_names_that_differ():
    ran = verify(Job().record(), reference(depth=4))
    assert ran.returncode == 2 and "3.norm.weight [16] is only in the reference" in ran.stderr.splitlines()[-1]
    assert list(Path("elsewhere").iterdir()) == []


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("import os\nos.environ['RANK']", "failed before it called its model (KeyError: 'RANK')"),
        ("raise SystemExit(3)", "exited with status 3"),
        ("print('nothing')", "ended without calling a model"),
    ],
)
def test_a_script_that_fails_or_calls_no_model_gets_its_own_error(source, says):
    ran = verify("--json", Job().record(), script(source))
    assert (
        ran.returncode == 2 and says in ran.stderr.splitlines()[-1] and says in json.loads(ran.stdout)["summary"]
    )
    assert ('File "' in ran.stderr) == ("RANK" in source) and "easy_debug/" not in ran.stderr


def test_what_is_wrong_with_the_run_is_said_before_the_script_starts():
    started = script("open('started', 'w')")
    run = record("thin", Job()._train, level="fingerprint")
    for arguments, says in (
        ((run, started), "--level tensor"),
        ((run,), "needs a run, and then the script"),
        ((Job().record(), "absent.py"), "absent.py: no such file"),
        ((run, "--stepz", "1", started), "Did you mean '--steps'"),
    ):
        ran = cli("verify", *arguments)
        assert ran.status == 2 and says in ran.err and len(ran.err.splitlines()) == 1
    assert not Path("started").exists()


def test_our_flags_end_at_the_script():
    arguments = parse(["verify", "--steps", "1", "run", "--dtype", "same", "train.py", "--steps", "9", "-m"])
    assert (arguments.run, arguments.steps, arguments.dtype, arguments.module) == ("run", "1", "same", False)
    assert arguments.script == ["train.py", "--steps", "9", "-m"]


def test_a_parametrized_layer_is_part_of_its_model_and_the_job_ends_without_a_traceback():
    script("import torch\nfrom torch import nn\nkept = []", "shared.py")
    job = script("""
        from shared import *

        model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), nn.Linear(8, 4))
        optimizer = torch.optim.AdamW(model.parameters())
        torch.kept = model
        for _ in range(2):
            model(torch.randn(6, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    """)
    assert "Traceback" not in python("-m", "easy_debug", "run", "--no-check", job).stderr
    ran = verify("logs/default", job)
    assert ran.returncode == 0 and "warning" not in ran.stdout and "steps 0-1" in ran.stdout
