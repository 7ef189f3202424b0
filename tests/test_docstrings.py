"""Every public name has a full docstring, and every example in a docstring runs and prints what it shows."""

import ast
import doctest
import inspect
import re
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

import gemd_plugin as gp
from tests.learn2learn_marks import imports_learn2learn
from tests.photo_helpers import class_folders

ROOT = Path(__file__).parents[1]
PACKAGES = {"gemd_plugin": "gemd_plugin", "adapters": "gemd_plugin.adapters", "baselines": "gemd_plugin.baselines"}
REFERENCE_WORDS = set(re.findall(r"`(\w+)", (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")))


def docstrings(node, name):
    """Read from the source, since a module that needs learn2learn cannot be imported without it."""
    if text := ast.get_docstring(node, clean=False):
        yield name, text, node.body[0].lineno - 1
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            yield from docstrings(child, f"{name}.{child.name}")


def source_files():
    for folder, package in PACKAGES.items():
        for path in sorted((ROOT / folder).rglob("*.py")):
            parts = path.relative_to(ROOT / folder).with_suffix("").parts
            yield ".".join([package, *parts]).removesuffix(".__init__"), path


def docstrings_with_examples():
    for module, path in source_files():
        for name, text, line in docstrings(ast.parse(path.read_bytes()), module):
            test = doctest.DocTestParser().get_doctest(text, {"gp": gp, "torch": torch}, name, str(path), line)
            if test.examples:
                code = "".join(example.source for example in test.examples)
                marks = [pytest.mark.learn2learn] if imports_learn2learn(code) else []
                yield pytest.param(module, test, marks=marks, id=name)


@pytest.mark.parametrize(("module", "test"), list(docstrings_with_examples()))
def test_the_examples_run(module, test, tmp_path, monkeypatch):
    """An example may use `gp`, `torch`, and "photos": class folders of six small pictures each."""
    monkeypatch.chdir(tmp_path)
    class_folders(tmp_path / "photos", count=6)
    import_module("gemd_plugin.errors")
    import_module(module)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failed, attempted = runner.run(test)
    assert attempted and not failed


def public_objects():
    """What docs/api.md lists: single names, and all public names of a module."""
    for path in re.findall(r"^::: (\S+)", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), re.M):
        found = resolve_name(path if path.startswith("gemd_plugin") else f"gemd_plugin.{path}")
        if not inspect.ismodule(found):
            yield found
            continue
        for name, member in vars(found).items():
            if name in REFERENCE_WORDS and getattr(member, "__module__", None) == found.__name__:
                yield member


@pytest.mark.parametrize("public", list(public_objects()), ids=lambda public: public.__name__)
def test_a_public_name_explains_every_argument_and_has_an_example(public):
    text = public.__doc__
    takes_none = public is gp.Classifier or (inspect.isclass(public) and issubclass(public, Exception))
    arguments = [] if takes_none else [name for name in inspect.signature(public).parameters if name[0] != "_"]
    assert [name for name in arguments if not re.search(rf"^ +\**{name}:", text, re.M)] == []
    assert ">>> " in text
