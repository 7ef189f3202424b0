"""Every warning has one of our classes, so that a user can filter it."""

import ast
from importlib import import_module

from gemd_plugin import errors
from gemd_plugin.classifier import sklearn_errors
from tests.test_docstrings import source_files


def warnings_in(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "warnings.warn":
            yield node


def test_every_warning_is_a_gemd_warning():
    checked = 0
    for module, path in source_files():
        for call in warnings_in(path):
            if ast.unparse(call.args[0]) == "warning.message":  # a caught warning that is given again keeps its class
                continue
            assert len(call.args) == 2, f"{path}:{call.lineno} names no class"
            name = ast.unparse(call.args[1])
            category = (vars(sklearn_errors) | vars(errors)).get(name) or getattr(import_module(module), name)
            assert issubclass(category, errors.GemdWarning), f"{path}:{call.lineno}"
            checked += 1
    assert checked > 50
