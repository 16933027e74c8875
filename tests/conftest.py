import gc
import os
from pathlib import Path

import pytest
import torch
from fake_gpu import FakeGpu
from hypothesis import HealthCheck, settings

import easy_debug as ed
from easy_debug.capture.recording import failures

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
torch.set_num_threads(1)
for name in list(os.environ):
    if name.startswith(("EASY_DUMP_", "ENABLE_EASY_DUMP", "SLURM_")) or name in ("RANK", "WORLD_SIZE"):
        del os.environ[name]


def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(autouse=True)
def fresh_job(tmp_path, monkeypatch):
    """Each test is a new job in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    torch.manual_seed(0)
    torch.set_flush_denormal(False)  # Kernels that torch 2.4 compiles leave it on.
    yield
    ed.reset_run_id()
    ed.set_step(0)
    failures._warned.clear()
    for name in set(os.environ) - set(before) - {"PYTEST_CURRENT_TEST"}:
        del os.environ[name]


@pytest.fixture
def gpu():
    with FakeGpu().in_place() as fake:
        yield fake
        ed.reset_run_id()
    assert not fake.faults


@pytest.fixture(params=["cpu", "fake_gpu"])
def each_device(request):
    if request.param != "cpu":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def no_earlier_models():
    """A dump looks at the process's live models. Frozen objects are out of its sight, and so are earlier tests'."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def on(monkeypatch):
    monkeypatch.setenv("ENABLE_EASY_DUMP", "1")
    return monkeypatch


@pytest.fixture(scope="session")
def shared():
    folder = os.environ.get("EASY_DEBUG_TEST_DATA")
    if not folder or not Path(folder, "files").is_dir():
        pytest.skip("EASY_DEBUG_TEST_DATA does not name the folder of test data")
    return Path(folder)


@pytest.fixture(scope="session")
def pretrained():
    """Return a function that gives a model's folder, or skips if it cannot be downloaded."""
    hub = pytest.importorskip("huggingface_hub")

    def folder(name):
        try:
            return Path(hub.snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
        except Exception as error:
            pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")

    return folder
