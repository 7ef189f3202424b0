import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import gemd_plugin as gp
from gemd_plugin import plugins
from gemd_plugin.figures.matches import match_patches
from gemd_plugin.testing import check_head
from tests.released import FOLDER as RELEASED
from tests.training_helpers import write_patterns

BUILT_IN = gp.list_heads()
EXAMPLE = Path(__file__).parents[1] / "examples" / "cosine_head"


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
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    assert gp.list_heads() == sorted([*BUILT_IN, "cosine"])
    check_head("cosine")
    assert "max-pooled" in gemd("heads")[1]


def test_a_strangers_head_does_whatever_ours_can(site, tmp_path, monkeypatch, gemd):
    install(site, "stranger", (EXAMPLE / "cosine_head.py").read_text())
    monkeypatch.chdir(tmp_path)
    write_patterns(tmp_path / "tiles", train=3, valid=3, count=6)
    start = RELEASED / "checkpoint.safetensors"
    recipe = "steps: 3\nways: 3\nshots: 2\nqueries: 2\nlr: 0.01\nvalidations: 0\naugmentation: affine\n"
    Path("recipe.yaml").write_text(recipe)
    training = ["--recipe", "recipe.yaml", "--checkpoint", start, "--head", "cosine", "--device", "cpu"]
    assert gemd("metatrain", "tiles", *training, "--out", "run")[0] == 0
    before, model = gp.load_checkpoint(start), gp.load_checkpoint("run")
    assert model.head.name == "cosine"
    assert not torch.equal(next(before.backbone.parameters()), next(model.backbone.parameters()))

    episodes = ["--ways", 3, "--shots", 2, "--queries", 2, "--episodes", 2, "--split", "train"]
    assert gemd("eval", "tiles", "--checkpoint", "run", "--head", "cosine", "--finetune", "all", *episodes)[0] == 0
    tuning = json.loads(Path("results.json").read_bytes())["results"][0]["finetune"]
    assert (tuning["steps"], tuning["lr"]) == (20, 1e-3)

    photos = sorted(Path("tiles").glob("tiles[012]/*"))
    labels = [photo.parent.name for photo in photos]
    fitted = [
        gp.ImageClassifier(checkpoint="run", head=f"cosine:temperature={value}").fit(photos, labels)
        for value in (0.1, 10)
    ]
    np.testing.assert_allclose(*(each.predict_proba(photos) for each in fitted), atol=1e-3)  # whatever its scale
    assert fitted[0].predict_proba(photos).max(1).mean() > 0.6

    matches = match_patches(fitted[0].model_, photos[0], photos[0])
    assert matches.best.tolist() == list(range(len(matches.best)))
    fitted[0].save("model.safetensors")
    assert gemd("explain", "model.safetensors", photos[0], "--out", "why.png")[0] == 0


def test_a_hook_under_another_name_is_found(site):
    source = "import gemd_plugin as gp\n@gp.hookimpl(specname='gemd_heads')\ndef mine(): return {'mine': print}"
    install(site, "renamed", source)
    assert "mine" in gp.list_heads()


def test_a_stages_attribute_declares_stages(site):
    source = """
import gemd_plugin as gp
def both(in_channels): return gp.create_head("gemd_multi", in_channels)
both.stages = (-2, -1)
@gp.hookimpl
def gemd_heads(): return {"both": both}
"""
    install(site, "staged", source)
    head = gp.FewShotModel("resnet12", "both").head
    assert head.stages == head.abilities.stages == (-2, -1) and len(head.in_channels) == 2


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
