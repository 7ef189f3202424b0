import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gemd_plugin as gp
from gemd_plugin import plugins
from gemd_plugin.testing import check_head

BUILT_IN = "adm covnet deepbdc deepbdc_stl deepemd frn gemd_m gemd_multi gemd_t gjsd protonet rfs".split()  # noqa: SIM905


@pytest.fixture
def site(tmp_path, monkeypatch):
    """An empty folder of installed packages."""
    (tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site")
    plugins._registry.cache_clear()
    yield tmp_path / "site"
    plugins._registry.cache_clear()


def install(site, name, source):
    (site / f"{name}.py").write_text(source)
    (site / f"{name}-1.dist-info").mkdir()
    (site / f"{name}-1.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (site / f"{name}-1.dist-info" / "entry_points.txt").write_text(f"[gemd_plugin]\n{name} = {name}\n")


def test_the_example_package_installs_and_keeps_the_contract(site, tmp_path, gemd):
    source = shutil.copytree(Path(__file__).parents[1] / "examples" / "cosine_head", tmp_path / "source")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    assert gp.list_heads() == sorted([*BUILT_IN, "cosine"])
    check_head("cosine")
    assert "max-pooled" in gemd("heads")[1]


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("cannot_import", "import missing_dependency"),
        ("raises", "import gemd_plugin as gp\n@gp.hookimpl\ndef gemd_heads(): raise KeyError"),
        ("misspelt_hook", "import gemd_plugin as gp\n@gp.hookimpl\ndef gemd_head(): return {}"),
        ("no_factory", "import gemd_plugin as gp\n@gp.hookimpl\ndef gemd_heads(): return {'x': 3}"),
    ],
)
def test_a_broken_plugin_is_named_and_the_rest_work(site, name, source):
    install(site, name, source)
    with pytest.warns(RuntimeWarning, match=name):
        assert gp.list_heads() == BUILT_IN
    with pytest.raises(ValueError, match=f"Choose from.*{name}"):
        gp.create_head("x", 4)


def test_a_duplicate_names_both_owners(site):
    install(site, "rival", "import gemd_plugin as gp\n@gp.hookimpl\ndef gemd_heads(): return {'rfs': print}")
    with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match=r"(?=.*rival)(?=.*gemd_plugin\.baselines)"):
        gp.create_head("rfs", 4)
    assert gp.create_head("protonet", 4).name == "protonet"


def test_heads_are_listed_with_one_line_each(gemd):
    lines = [line.split(maxsplit=1) for line in gemd("heads")[1].splitlines()]
    assert [name for name, _ in lines] == BUILT_IN
    assert "dim=192" in gemd("heads", "gemd_t")[1]
    status, _, error = gemd("heads", "gemd")
    assert status == 1 and "gemd_t" in error


def test_help_does_not_import_torch():
    script = """
import contextlib, sys
from gemd_plugin.cli import _COMMANDS, main
for words in [[], *([name] for name in _COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
assert "torch" not in sys.modules
"""
    assert (
        "metatrain" in subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    )


def test_every_exported_name_exists():
    assert all(getattr(gp, name) for name in gp.__all__)
