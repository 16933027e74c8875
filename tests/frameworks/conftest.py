import json
import re
import subprocess
from pathlib import Path

import pytest
from launching import PROJECT, finished, started

PYTHON = PROJECT / ".venv-frameworks/bin/python"
JOBS = Path(__file__).parent / "jobs"


class Jobs:
    """Starts a job under a launcher, with or without us."""

    def _run(self, *words, check=True):
        settings = {
            "ENABLE_EASY_DUMP": 0,
            "DS_ACCELERATOR": "cpu",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": 1,
        }
        with started(*words, executable=PYTHON, **settings) as process:
            return finished(process, check)

    def _results(self, ran: subprocess.CompletedProcess):
        assert "easy_debug:" not in ran.stderr, ran.stderr[-3000:]
        results = sorted(re.findall(r"RESULT<(.*?)>", ran.stdout))
        assert results, ran.stdout[-2000:] + ran.stderr[-2000:]
        return results

    def plain(self, launcher, job, *arguments):
        """Return what the job reports, such as the bits of its losses."""
        return self._results(self._run(*launcher, JOBS / job, *arguments))

    def recorded(self, name, launcher, job, *arguments, module_flag="-m"):
        """The same, and the run is in `logs/NAME`."""
        return self._results(
            self._run(*launcher, module_flag, "easy_debug", "run", "--path", name, JOBS / job, *arguments)
        )

    def verified(self, name, launcher, job, *arguments, module_flag="-m"):
        """Return the report of `verify` as JSON, with the job as the reference."""
        ran = self._run(
            *launcher,
            module_flag,
            "easy_debug",
            "verify",
            "--json",
            f"logs/{name}",
            JOBS / job,
            *arguments,
            check=False,
        )
        return json.loads(next(line for line in ran.stdout.splitlines() if line.startswith("{")))


@pytest.fixture
def jobs():
    if not PYTHON.exists():
        pytest.skip("scripts/setup-frameworks has not been run")
    return Jobs()
