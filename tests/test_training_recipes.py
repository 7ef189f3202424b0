import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml

import gemd_plugin as gp
from gemd_plugin.specs import parse_spec
from gemd_plugin.training import metatrain, pretrain
from gemd_plugin.training.command import _stage_recipes
from gemd_plugin.training.logs import Logs
from gemd_plugin.training.recipe_files import list_recipes, load_recipe
from tests.training_helpers import logged, new_model, write_patterns

BENCHMARKS = ("meta-dataset-sdl", "meta-dataset-mdl", "mini-imagenet", "tiered-imagenet", "cub")
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
OURS = {"omniglot-cpu", "cifar-fs-cpu", "cifar-fs-cpu-rfs", "adapt"}
METHODS = ("gemd-t", "gemd-m", "deepbdc", "deepbdc-stl", "deepemd")
NARROW = {f"narrow-{method}" for method in (*METHODS, "protonet", "rfs")}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_patterns(tmp_path_factory.mktemp("data") / "ilsvrc_2012")


def test_every_benchmark_has_a_recipe_for_every_method():
    assert set(list_recipes()) == OURS | NARROW | {f"{data}-{method}" for data in BENCHMARKS for method in METHODS}


@pytest.mark.parametrize("name", list_recipes())
def test_each_recipes_heads_exist(name):
    recipes = load_recipe(name)
    for spec in {recipes.pretrain.head, recipes.metatrain.head}:
        head, options = parse_spec(spec)
        assert gp.create_head(head, 640, **options).name == head


@pytest.mark.parametrize("name", [*sorted(OURS), *map("-".join, zip(BENCHMARKS, METHODS, strict=True))])
def test_each_kind_of_recipe_runs_a_few_steps_on_a_narrow_backbone(name, data, tmp_path, monkeypatch):
    monkeypatch.setattr(Logs, "plot", lambda *_, **__: None)
    recipes = load_recipe(name)
    short = {"steps": 2, "validations": 1, "validation_episodes": 1, "validation_shots": 1, "validation_queries": 1}
    short |= {"validation_head": "protonet", "progress": False}
    narrow = {"backbone": "resnet12", "backbone_options": {"widths": [4, 4]}, "image_size": 8, "batch_size": 2}
    narrow |= {"pretrained": False}
    model = pretrain(data, name, tmp_path / "run", **short, **narrow)
    generations = recipes.pretrain.generations
    assert model.metadata["stage"] == (f"distill{generations}" if generations else "pretrain")
    assert len(logged(tmp_path / "run", "loss")) == 2 * (1 + generations)
    if name.endswith(("gemd-m", "deepbdc", "deepemd", "omniglot-cpu")):
        metatrain(data, name, tmp_path / "meta", checkpoint=tmp_path / "run", **short, queries=1, lr=1e-6)
        assert gp.load_checkpoint(tmp_path / "meta" / "metatrain.safetensors").metadata["stage"] == "metatrain"


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("meta-dataset-sdl-gemd-t", [512, 11, 11]),
        ("mini-imagenet-deepbdc", [640, 10, 10]),
        ("cub-gemd-m", [512, 14, 14]),
        ("mini-imagenet-deepemd", [640, 5, 5]),
    ],
)
def test_the_recipes_backbones_give_the_papers_maps(name, shape):
    model = new_model(load_recipe(name).pretrain).to("meta")
    size = model.preprocessing.size
    assert list(model.backbone(torch.empty(2, 3, size, size, device="meta")).shape[1:]) == shape


@pytest.mark.parametrize(
    ("name", "stage", "numbers"),
    [
        (
            "meta-dataset-sdl-gemd-t",
            "distill",
            {"steps": 600_000, "milestones": [350_000, 500_000], "lr": 0.05, "weight_decay": 1e-4, "generations": 1},
        ),
        (
            "meta-dataset-mdl-gemd-m",
            "pretrain",
            {"steps": 248_000, "lr": 0.35, "schedule": "cosine", "batch_weights": {"ilsvrc_2012": 7}},
        ),
        ("cub-gemd-t", "pretrain", {"epochs": 400, "milestones": [300, 350], "image_size": 224, "weight_decay": 5e-4}),
        (
            "mini-imagenet-gemd-m",
            "metatrain",
            {"epochs": 100, "milestones": [40, 80], "lr": 1e-4, "queries": 16, "episodes_per_epoch": 600},
        ),
        (
            "tiered-imagenet-deepbdc",
            "pretrain",
            {"epochs": 100, "milestones": [40, 70], "dropout": 0.6, "weight_decay": 1e-4},
        ),
        ("tiered-imagenet-deepbdc", "metatrain", {"lr": 5e-5, "milestones": [70], "temperature_lr": None}),
        (
            "mini-imagenet-deepbdc-stl",
            "distill",
            {"generations": 3, "teacher_mode": "train", "temperature_lr": 1e-3, "nesterov": True},
        ),
    ],
)
def test_the_recipes_hold_the_papers_numbers(name, stage, numbers):
    recipe = getattr(load_recipe(name), stage)
    assert {key: getattr(recipe, key) for key in numbers} == numbers


def test_flags_win_over_sections_which_win_over_the_top_level(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: cub-gemd-m\nlr: 1e-2\ndistill:\n  lr: 0.2\n")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\nbatch-size: 8\nlr: 0.3\n", encoding="utf-16")
    recipes = load_recipe(tmp_path / "mine.yaml", batch_size="4", steps=40)
    assert [stage.lr for stage in (recipes.pretrain, recipes.distill, recipes.metatrain)] == [0.3, 0.2, 1e-3]
    assert recipes.distill.batch_size == 4
    assert (recipes.pretrain.epochs, recipes.pretrain.milestones) == (None, [30, 35])
    assert load_recipe("omniglot-cpu", backbone="resnet18").pretrain.backbone_options == {}


@pytest.mark.parametrize("name", ["omniglot-cpu", "mini-imagenet-deepbdc-stl"])
def test_a_printed_recipe_reads_back(name, gemd, tmp_path):
    (tmp_path / "copy.yaml").write_text(gemd("pretrain", "--recipe", name, "--seed", 3, "--print-recipe")[1])
    copy, original = load_recipe(tmp_path / "copy.yaml"), load_recipe(name)
    assert (copy.pretrain, copy.distill) == (replace(original.pretrain, seed=3), replace(original.distill, seed=3))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epochs: 1\nlearning_rate: 1", "mine.yaml: Unknown setting 'learning_rate'"),
        ("epochs: 1\ndistill: {epoch: 1}", "Did you mean 'epochs'"),
        ("epochs: 1\nepochs: 2", "epochs is set twice"),
        ("epochs: 1\nsteps: 2", "either epochs or steps"),
        ("epochs: 1.5", "epochs must be a whole number"),
        ("epochs: 0", "from 1 to"),
        ("epochs: true", "epochs must be a whole number"),
        ("epochs: 1\nlr: 0,1", "lr must be a number"),
        ("epochs: 1\nlr:", "lr must be a number"),
        ("epochs: 1\nlr: .nan", "lr must be a number"),
        ("epochs: 1\nschedule: cos", "one of step, cosine, linear"),
        ("epochs: 1\nschedule: cosin", "not 'cosin'. Did you mean 'cosine'?"),
        ("epochs: 1\nmetatrain: {ways: 1}", "mine.yaml: ways must be a whole number from 2 to 10000, or null, not 1."),
        ("epochs: 1\nblends: [0.5, 1]", "each of blends must be a number above 0 and below 1, not 1."),
        ("epochs: 1\nbatch_weights: {a: 0}", "batch_weights.a must be a whole number from 1 to 1000"),
        ("epochs: 1\nnesterov: 1", "nesterov must be true or false"),
        ("epochs: 1\nhead: 3", "head must be text"),
        ("epochs: 1\ndistill: 2", "indented lines"),
        ("epochs: 1\ndistill: {head: rfs}", "takes from its teacher"),
        ("extends: mine.yaml", "extends itself"),
        ("extends: omniglot", "Did you mean 'omniglot-cpu'"),
        ("format_version: 2", "Upgrade"),
        ("lr: !!python/object/apply:os.getcwd []", "not valid YAML"),
        pytest.param(ALIASES, "more than 10,000 values", id="aliases"),
        ("epochs: 1\nmilestones: &a [*a]", "more than 10,000 values"),
        ("extends: [" + "cub-gemd-t, " * 30 + "]", "more than 64 files"),
        ("epochs: 1\nsymmetries: true", "one of 1, 4, 8"),
        ("epochs: 1\nlr: 1" + "0" * 400, "lr must be a number"),
        ("", "must hold lines"),
    ],
)
def test_a_bad_recipe_is_refused(text, message, gemd, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    status, _, errors = gemd("pretrain", "--recipe", tmp_path / "mine.yaml", "--print-recipe")
    assert status == 1
    assert message in errors


@pytest.mark.parametrize(("first_release", "reduction"), [(False, "conv_bn"), (True, "conv_bn_relu")])
def test_a_revised_recipe_is_as_it_was_for_a_run_of_the_first_release(first_release, reduction):
    recipes = _stage_recipes("pretrain", "cub-gemd-t", {}, first_release=first_release)
    assert [recipe.reduction for recipe in recipes.values()] == [reduction] * 2


def test_values_are_read_from_text_aliases_and_python(tmp_path):
    (tmp_path / "mine.yaml").write_text("epochs: 9\nmilestones: &m [3, 6]\ndistill: {milestones: *m, lr: 2e-3}")
    assert load_recipe(tmp_path / "mine.yaml").distill.milestones == [3, 6]
    given = {"lr": 1, "image_size": "null", "head": "null", "milestones": (1, "2e0"), "seed": np.int64(3)}
    recipe = load_recipe(tmp_path / "mine.yaml", backbone_options="{drop_rate: 1e-1}", nesterov="yes", **given).pretrain
    assert [getattr(recipe, name) for name in given] == [1.0, None, "null", [1.0, 2.0], 3]
    assert (recipe.backbone_options, recipe.nesterov) == ({"drop_rate": 0.1}, True)


@pytest.mark.parametrize(
    ("words", "optimizer"),
    [
        ("--backbone resnet18.a1_in1k", "adamw"),
        ("--backbone resnet18 --pretrained", "adamw"),
        ("--backbone local-dir:weights", "adamw"),
        ("--backbone resnet18", "sgd"),
        ("--backbone resnet18.a1_in1k --pretrained false", "sgd"),
        ("--backbone resnet18.a1_in1k --lr 0.01", "sgd"),
    ],
)
def test_pretrained_weights_get_the_gentle_recipe_unless_a_rate_is_given(words, optimizer, gemd):
    assert f"optimizer: {optimizer}" in gemd("pretrain", *words.split(), "--steps", 60, "--print-recipe")[1]


def test_reading_recipes_needs_no_torch():
    code = "import sys; from gemd_plugin.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    words = ["metatrain", "--recipe", "cub-gemd-m", "--print-recipe"]
    assert "lr: 0.001" in subprocess.check_output([sys.executable, "-c", code, *words], text=True)


def test_the_help_needs_no_torch():
    code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); import gemd_plugin.cli"
    code += "; gemd_plugin.cli.main(['pretrain', '--help'])"
    shown = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "--symmetries {1,4,8}" in shown and shown.endswith("False\n")


def test_the_rankings_study_runs_every_row_of_its_experiment_once():
    from benchmarks import rankings

    names = {run["name"] for run in yaml.safe_load(rankings.EXPERIMENT.read_text())["runs"]}
    assert sorted(row for family in rankings.FAMILIES for row in rankings.rows_of(family)) == sorted(names)
