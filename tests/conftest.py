import os
import tarfile
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

from gemd_plugin import budgets
from tests import real_gpu

SHARED = Path(__file__).resolve().parents[2] / "shared"

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def absent(what):
    """Skip a test that needs `what`. CI has everything, so there a skip would hide a broken set-up."""
    (pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip)(f"{what} is absent")


def pytest_runtest_setup(item):
    if item.get_closest_marker("learn2learn") and not find_spec("learn2learn"):
        pytest.skip("needs learn2learn")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if item.get_closest_marker("exports") and torch.__version__ < "2.7":
        pytest.skip("exporting needs a newer torch")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """tox runs only marked tests with learn2learn, so a test that skips itself without the mark would never run."""
    report = yield
    if report.skipped and isinstance(report.longrepr, tuple) and not item.get_closest_marker("learn2learn"):
        _, _, reason = report.longrepr
        if "learn2learn" in reason:
            report.outcome, report.longrepr = "failed", f"{reason}. Mark the test with pytest.mark.learn2learn."
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    if item.get_closest_marker("cuda") and real_gpu.is_present():
        real_gpu.fail_on_fall_back()
    return result


@pytest.fixture(autouse=True)
def _isolated(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GEMD_CACHE", os.fspath(tmp_path_factory.mktemp("cache")))
    torch.manual_seed(0)


@pytest.fixture
def threaded_chunks(monkeypatch):
    """A context in which chunked work goes row by row, on two threads."""

    @contextmanager
    def context():
        threads = torch.get_num_threads()
        with monkeypatch.context() as patch:
            patch.setattr(budgets, "CHUNK_ELEMENTS", budgets.CHUNK_ELEMENTS._replace(cpu=1))
            torch.set_num_threads(2)
            try:
                yield
            finally:
                torch.set_num_threads(threads)

    return context


@pytest.fixture(scope="session")
def shared():
    """The folder of reference values and real images, which is not part of the repository."""
    if not SHARED.is_dir():
        absent("../shared (reference values and real images)")
    return SHARED


@pytest.fixture(scope="session")
def reference(shared):
    with np.load(shared / "reference" / "reference_values.npz") as arrays:
        return {name: torch.from_numpy(arrays[name]) for name in arrays}


@pytest.fixture(scope="session")
def real_images(shared, tmp_path_factory):
    """Unpacks one of the real image sets, once, and returns its folder."""
    root = tmp_path_factory.mktemp("real")

    def unpack(name):
        if not (root / name).exists():
            with tarfile.open(shared / "data" / f"{name}.tar.gz") as archive:
                archive.extractall(root, filter="data")
        return root / name

    return unpack


@pytest.fixture
def gemd(capsys):
    """Runs the command line in this process and returns (status, stdout, stderr)."""
    from gemd_plugin.cli import main

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return (status, *capsys.readouterr())

    return run
