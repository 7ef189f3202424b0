"""Every example in a docstring runs and prints what it shows."""

import doctest
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import gemd_plugin as gp
from tests.photo_helpers import class_folders

ROOT = Path(__file__).parents[1]
PACKAGES = {"gemd_plugin": "gemd_plugin", "adapters": "gemd_plugin.adapters", "baselines": "gemd_plugin.baselines"}


def modules_with_examples():
    for folder, package in PACKAGES.items():
        for path in sorted((ROOT / folder).rglob("*.py")):
            if ">>> " in path.read_text(encoding="utf-8"):
                parts = path.relative_to(ROOT / folder).with_suffix("").parts
                name = ".".join([package, *parts]).removesuffix(".__init__")
                yield pytest.param(
                    name, marks=[pytest.mark.learn2learn] if "lightning" in name or "tasks" in name else []
                )


@pytest.mark.parametrize("module", list(modules_with_examples()))
def test_the_examples_run(module, request, tmp_path, monkeypatch):
    """An example may use `gp`, `torch`, and "photos": class folders of six small pictures each."""
    if request.node.get_closest_marker("learn2learn") and not find_spec("learn2learn"):
        pytest.skip("needs learn2learn")
    monkeypatch.chdir(tmp_path)
    class_folders(tmp_path / "photos", count=6)
    import_module("gemd_plugin.errors")
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    failed, attempted = doctest.testmod(import_module(module), globs={"gp": gp, "torch": torch}, optionflags=flags)
    assert attempted and not failed
