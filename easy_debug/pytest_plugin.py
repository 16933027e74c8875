"""The fixture `easy_debug_baseline`. Pytest loads this in every session, so what is slow to import waits for a test."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import pytest

import easy_debug as ed
from easy_debug import config
from easy_debug.ranks.job import job

_RENEW = "--easy-debug-renew"
_RENEWED = "easy_debug_renewed"
_LONGEST_NAME = 80


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("easy-debug").addoption(
        _RENEW, action="store_true", help="record the baselines of easy_debug_baseline anew, instead of comparing"
    )


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """Under xdist, only a test's report reaches the process that prints."""
    reports = (report for some in terminalreporter.stats.values() for report in some)
    folders = {
        folder for report in reports for name, folder in getattr(report, "user_properties", ()) if name == _RENEWED
    }
    if folders:
        terminalreporter.section("baselines renewed")
        terminalreporter.line("\n".join(sorted(folders)))


def _folder_name(test: str) -> str:
    """Tests that differ only in case, or in what a file name cannot hold, must not share a folder."""
    if re.fullmatch(r"[a-z0-9_]+", test) and len(test) <= _LONGEST_NAME:
        return test
    digest = hashlib.sha256(test.encode(errors="backslashreplace")).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', test)[:_LONGEST_NAME].strip('-')}-{digest}"


def _fail(message: str) -> NoReturn:
    pytest.fail(message, pytrace=False)


@contextlib.contextmanager
def _recording(folder: Path, level: str) -> Iterator[None]:
    """Through the environment, so that processes which the test starts record there too."""
    # An empty setting hides that of a `.env` file.
    variables = dict.fromkeys(config.NAMES, "") | {
        "ENABLE_EASY_DUMP": "1",
        "EASY_DUMP_ROOT": str(folder.parent),
        "EASY_DUMP_PATH": ".",
        "EASY_DUMP_RUN_ID": folder.name,
        "EASY_DUMP_LEVEL": level,
    }
    ed.reset_run_id()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        config.settings()
        ed.set_step(0)
        try:
            yield
        finally:
            ed.reset_run_id()
            ed.set_step(0)


class _Baselines:
    """Those of one test: one for each of its `with` blocks."""

    def __init__(self, request: pytest.FixtureRequest, scratch: Path):
        self._test, self._config, self._scratch = request.node, request.config, scratch
        self._asked = self._entered = self._ended = 0
        # Each run that is to replace a baseline, once the whole test has passed.
        self._renewals: dict[Path, Path] = {}

    def __call__(
        self, model: Any = None, optimizer: Any = None, *, level: str = "fingerprint", **flags: Any
    ) -> contextlib.AbstractContextManager[None]:
        self._asked += 1
        return self._block(model, optimizer, level, flags)

    @contextlib.contextmanager
    def _block(self, model: Any, optimizer: Any, level: str, flags: dict[str, Any]) -> Iterator[None]:
        if (job.who().world_size or 1) > 1:
            _fail("easy_debug_baseline needs pytest to be one process. Start the ranks inside its block.")
        self._entered += 1
        baseline = self._folder(self._entered)
        run = self._scratch / baseline.name
        with _recording(run, level), contextlib.nullcontext() if model is None else ed.watch(model, optimizer):
            yield
        if not run.is_dir():
            _fail(
                "nothing was recorded. Give easy_debug_baseline the model, or call watch or easy_dump in its block."
            )
        try:
            (self._plan_renewal if self._config.getoption(_RENEW) else self._compare)(run, baseline, flags)
        except ed.EasyDebugError as error:
            raise pytest.fail.Exception(f"{error}", pytrace=False) from None
        self._ended += 1

    def _folder(self, block: int) -> Path:
        inside_file = [
            node.name for node in self._test.listchain() if isinstance(node, (pytest.Class, pytest.Item))
        ]
        name, path = _folder_name(".".join(inside_file)), self._test.path
        return path.parent / "baselines" / path.stem / (f"{name}.{block}" if block > 1 else name)

    def _shown(self, folder: Path) -> str:
        return os.path.relpath(folder, self._config.invocation_params.dir)

    def _plan_renewal(self, run: Path, baseline: Path, flags: dict[str, Any]) -> None:
        from easy_debug.store.transfer.baseline import holds_the_same

        if not (report := ed.compare_runs(run, run, **flags)).ok:
            _fail(f"this run would not pass even against itself, so the baseline is left as it is:\n{report}")
        # A baseline that is absent or damaged is replaced.
        with contextlib.suppress(ed.EasyDebugError):
            if (
                holds_the_same(ed.open_run(run), ed.open_run(baseline))
                and ed.compare_runs(run, baseline, **flags).ok
            ):
                return
        self._renewals[baseline] = run

    def _compare(self, run: Path, baseline: Path, flags: dict[str, Any]) -> None:
        if not baseline.is_dir():
            _fail(
                f"there is no baseline in {self._shown(baseline)}. Record it with `pytest {_RENEW}`, and commit it."
            )
        if not (report := ed.compare_runs(run, baseline, **flags)).ok:
            command = shlex.join(
                ["easy-debug", "compare", str(run), self._shown(baseline), "--html", "report.html"]
            )
            _fail(f"{report}\n\nTo explore it: {command}\nIf the change is meant: pytest {_RENEW}")

    def conclude(self) -> None:
        """Called if the test has passed so far."""
        from easy_debug.store.transfer.baseline import replace

        if self._ended < self._asked:
            _fail(
                "nothing was compared. Write `with easy_debug_baseline(...):`, and catch exceptions inside that block."
            )
        unused = list(itertools.takewhile(Path.is_dir, map(self._folder, itertools.count(self._entered + 1))))
        if unused and not self._config.getoption(_RENEW):
            _fail(f"no block was compared with {self._shown(unused[0])}. If that is meant: pytest {_RENEW}")
        for baseline, run in self._renewals.items():
            replace(baseline, ed.open_run(run), self._config.rootpath)
        for baseline in unused:
            shutil.rmtree(baseline)
        self._test.user_properties += [(_RENEWED, self._shown(each)) for each in (*self._renewals, *unused)]


_of_running_tests: dict[pytest.Item, _Baselines] = {}


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Pytest's own hook has run the test, and this one is reached only if that raised nothing."""
    if item in _of_running_tests:
        _of_running_tests[item].conclude()


@pytest.fixture
def easy_debug_baseline(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Callable[..., contextlib.AbstractContextManager[None]]]:
    """`with easy_debug_baseline(model, optimizer):` records its block, and compares it with the test's baseline."""
    _of_running_tests[request.node] = _Baselines(request, tmp_path_factory.mktemp("easy-debug"))
    yield _of_running_tests[request.node]
    del _of_running_tests[request.node]
