"""Tells from their imports which of the docs' examples need learn2learn, so that they get its mark."""

import ast

# Our names that import learn2learn when they are used.
NEED_LEARN2LEARN = {
    "import_learn2learn",
    "task_dataset",
    "LightningANIL",
    "LightningMAML",
    "LightningMetaOptNet",
    "LightningPrototypicalNetworks",
}


def imports_learn2learn(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = {alias.name for alias in node.names}
            modules = {node.module} if isinstance(node, ast.ImportFrom) else names
            if names & NEED_LEARN2LEARN or any(module.split(".")[0] == "learn2learn" for module in modules):
                return True
    return False


def without_learn2learn(blocks):
    """Leave out the blocks of a page that import learn2learn, and those that use a name from such a block."""
    kept, missing = [], set()
    for block in blocks:
        defined, used = _names(block)
        if imports_learn2learn(block) or (used - defined) & missing:
            missing |= defined
        else:
            missing -= defined
            kept.append(block)
    return kept


def _names(code):
    defined, used = set(), set()
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Name):
            (used if isinstance(node.ctx, ast.Load) else defined).add(node.id)
        elif isinstance(node, ast.alias):
            defined.add(node.asname or node.name.split(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
    return defined, used
