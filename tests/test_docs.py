import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from launching import PROJECT, TIME_OUT, common_environment, python
from recording import needs_torch

import easy_debug as ed
from easy_debug import config
from easy_debug.analysis.engine.registry import all_rules
from easy_debug.cli.arguments import parse
from easy_debug.report.rule_help import rules_page

PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]
# A finding is what most of these commands are meant to show.
PRELUDE = 'set -e; easy-debug() { command easy-debug "$@" || [ $? = 1 ]; }\n'


def blocks(page, *languages):
    return [
        block
        for block in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
        if block[0] in languages
    ]


def without_figures(line):
    """Figures and ids differ between machines. A first line's steps and ranks must not."""
    line = re.sub(r"run_\w+", "RUN", line.strip())
    return line if line[:2].isupper() else re.sub(r"-?\d[\d,.]*(e[-+]\d+)?", "N", line)


def lines_not_in(output, excerpt):
    printed = iter(map(without_figures, output.splitlines()))
    return [line for line in excerpt.splitlines() if line.strip(" .") and without_figures(line) not in printed]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "bash", "python")], ids=lambda page: page.name
)
def test_the_commands_and_code_of_a_page_run_and_print_what_it_shows(page):
    for extra, users in (("pandas", "import pandas"), ("transformers", "trainer_job.py|pack_or_generate.py")):
        if re.search(users, page.read_text()):
            pytest.importorskip(extra)
    if "python distributed/gallery.py" in "".join(text for _, text in blocks(page, "bash")):
        needs_torch("2.6")
    for folder in ("distributed", "examples"):
        Path(folder).symlink_to(PROJECT / folder)
    environment = common_environment() | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    runnable = r"^```(bash|python)\n(.*?)^```(?:\n\n```text\n(.*?)^```)?"
    for language, text, excerpt in re.findall(runnable, page.read_text(), re.DOTALL | re.MULTILINE):
        command = ["bash", "-c", PRELUDE + text] if language == "bash" else [sys.executable, "-c", text]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIME_OUT)
        assert done.returncode == 0, f"{text}\n{done.stdout[-2000:]}\n{done.stderr[-3000:]}"
        assert lines_not_in(done.stdout, excerpt) == [], done.stdout[-3000:]


def test_each_question_begins_with_a_command_and_its_output():
    readme = PAGES[0].read_text()
    questions = re.findall(
        r"\]\((docs/.*?)\)", readme[readme.index("| Your question") : readme.index("| To look up")]
    )
    openings = [(PROJECT / name).read_text().partition("\n## ")[0] for name in questions]
    assert len(questions) > 10 and all(
        re.search(r"```bash\n.*?```\n\n```text", each, re.DOTALL) for each in openings
    )
    assert lines_not_in((PROJECT / "docs/verify.md").read_text(), blocks(PAGES[0], "text")[0][1]) == []


def test_the_list_of_rules_is_the_one_that_the_rules_give():
    page = (PROJECT / "docs/rules.md").read_text()
    assert page == rules_page(), "run scripts/rules"
    assert sorted(re.findall(r"^### (.*)", page, re.MULTILINE)) == sorted(all_rules())


def test_the_commands_that_need_a_cluster_have_real_flags():
    lines = [line for page in PAGES for _, text in blocks(page, "sh") for line in text.splitlines()]
    commands = [match[1] for line in lines if (match := re.search(r"(?:^easy-debug|-m easy_debug) (.*)", line))]
    assert len([parse(shlex.split(command, comments=True)) for command in commands]) > 8


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            assert not anchor or anchor in [
                h.lower().replace(" ", "-").replace("`", "")
                for h in re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            ]


def test_every_export_and_setting_is_in_the_reference():
    reference = (PROJECT / "docs/reference.md").read_text()
    assert [name for name in (*ed.__all__, *config.NAMES) if f"`{name}" not in reference] == []
    assert all(getattr(ed, name) for name in ed.__all__)


def test_the_examples_show_what_they_say():
    assert "<Record dump 'layer1/activation', step 100" in python(PROJECT / "examples/basic_usage.py").stdout
    assert "a NaN begins at step 4" in python(PROJECT / "examples/training_loop.py").stdout
    verdicts = re.findall(
        "^(CLOSE|DIFFERENT  output of 1)", python(PROJECT / "examples/comparison_workflow.py").stdout, re.MULTILINE
    )
    assert verdicts == ["CLOSE", "DIFFERENT  output of 1"]


def test_quoted_code_is_what_its_file_holds():
    page = (PROJECT / "docs/architecture.md").read_text()
    quotes = re.findall(r"`([\w/]+\.py)`:\n\n```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert len(quotes) == page.count("```py\n") == 3
    assert [path for path, code in quotes if code not in (PROJECT / path).read_text()] == []


def test_the_architecture_names_every_package_and_only_files_that_exist():
    page = (PROJECT / "docs/architecture.md").read_text()
    root = PROJECT / "easy_debug"
    packages = [
        init.parent.name
        for folder in (root, root / "capture", root / "analysis")
        for init in folder.glob("*/__init__.py")
    ]
    assert [name for name in packages if f"`{name}`" not in page] == []
    folders = (root, PROJECT / "tests", PROJECT / "distributed")
    files = [path.as_posix() for folder in folders for path in folder.rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", page)
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_the_gpu_command_packs_all_that_we_need_beside_torch_and_numpy():
    needed = re.search(r"^dependencies = (.*)", (PROJECT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    packed = re.search(r"--target .*\n(.*)", (PROJECT / "scripts/gpu").read_text())[1].split()
    assert set(re.findall(r'"([\w-]+)', needed)) - set(packed) == {"torch", "numpy"}
