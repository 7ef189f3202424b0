"""`gemd eval --experiment`, and what a report makes of its rows."""

import csv
import io
import json
import shlex
import shutil
import statistics
import subprocess

import numpy as np
import pytest
import timm
import torch

import gemd_plugin as gp
from gemd_plugin.cli.experiment import _read_flags
from gemd_plugin.evaluation.journal import Journal
from gemd_plugin.evaluation.records import Result
from gemd_plugin.evaluation.results import read_results
from gemd_plugin.experiments.files import read_experiment, shipped_experiments
from gemd_plugin.reporting.training_data import training_data
from gemd_plugin.training import metatrain, pretrain
from tests.evaluation_helpers import clusters, evaluated, tinted_folders
from tests.training_helpers import TINY, write_patterns

TWO_RUNS = """
data: [first.npz, second.npz]
shots: [1, 2]
queries: 2
episodes: 6
runs:
  - {name: Prototypes, head: protonet}
  - {name: R&D_1, head: "protonet:similarity=cosine", seed: 0}
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["first", "second"]):
        np.savez(f"{name}.npz", *clusters(seed=seed))
    (tmp_path / "two.yaml").write_text(TWO_RUNS)
    return tmp_path


def accuracies(path):
    return [row.accuracies for row in read_results(path)]


def interrupt_after(monkeypatch, episodes):
    """Returns the list to which each finished episode is added."""
    append, finished = Journal.append, []

    def interrupted(journal, job, result):
        finished.append(result.index)
        if len(finished) == episodes + 1:
            raise KeyboardInterrupt
        append(journal, job, result)

    monkeypatch.setattr(Journal, "append", interrupted)
    return finished


def test_an_experiment_gives_the_rows_of_its_commands_and_records_how(gemd):
    status, table, _ = gemd("eval", "--experiment", "two.yaml")
    assert status == 0 and "Prototypes" in table and "protonet" not in table
    flags = ["first.npz", "second.npz", "--shots", 1, 2, "--queries", 2, "--episodes", 6]
    gemd("eval", *flags, "--head", "protonet", "--out", "a.json")
    gemd("eval", *flags, "--head", "protonet:similarity=cosine", "--out", "b.json")
    assert accuracies("results.json") == accuracies("a.json") + accuracies("b.json")
    for row in read_results("results.json"):
        assert row.command == "gemd eval --experiment two.yaml"
        assert row.versions.items() >= {"torch": torch.__version__, "timm": timm.__version__}.items()
        assert row.versions["gemd-plugin"] == gp.__version__


def test_typed_flags_override_the_file(gemd):
    assert (
        gemd("eval", "second.npz", "--experiment", "two.yaml", "--only", "R&D_1", "--episodes=3", "--ways", 4)[0] == 0
    )
    rows = read_results("results.json")
    assert [(row.name, row.dataset, len(row.accuracies), row.protocol.ways, row.protocol.shots) for row in rows] == [
        ("R&D_1", "second", 3, 4, 1),
        ("R&D_1", "second", 3, 4, 2),
    ]


@pytest.mark.parametrize(
    ("in_file", "typed", "expected"),
    [
        ("dirichlet: 2", ["--dirichlet", "even", 3], [("A", None, False), ("A", 3, False)]),
        ("runs: [{}, {name: B}]", ["--head", "rfs"], [(None, None, False)]),
        ("runs: [{}, {name: B, data: []}]", ["first.npz"], [("A", None, False), ("B", None, False)]),
        ("runs: [{}, {name: B, tune: false}]\ntune_on: second.npz", [], [("A", None, True), ("B", None, False)]),
        ("tune_on: second.npz", ["--tune"], [("A", None, True)]),
    ],
)
def test_no_override_is_ignored(gemd, here, in_file, typed, expected):
    (here / "e.yaml").write_text(f"data: first.npz\nname: A\nhead: protonet\nqueries: 2\nepisodes: 2\n{in_file}")
    assert gemd("eval", "--experiment", "e.yaml", *typed)[0] == 0
    assert [(row.name, row.protocol.dirichlet, bool(row.tuning)) for row in read_results("results.json")] == expected


def test_paths_may_start_beside_the_file(gemd, here, monkeypatch):
    (here / "elsewhere").mkdir()
    monkeypatch.chdir(here / "elsewhere")
    assert gemd("eval", "--experiment", "../two.yaml")[0] == 0
    np.savez("first.npz", *clusters(seed=5))
    assert "both here and beside it" in gemd("eval", "--experiment", "../two.yaml")[2]


@pytest.mark.parametrize("first_run", [["--experiment", "two.yaml"], ["first.npz", "--queries", 2, "--episodes", 6]])
def test_a_results_file_is_run_again_and_compared(gemd, here, first_run):
    gemd("eval", *first_run, *([] if "--experiment" in first_run else ["--head", "protonet", "rfs"]))
    before, count = (here / "results.json").read_bytes(), len(read_results("results.json"))
    assert f"{count} of {count} rows have the accuracies" in gemd("eval", "--experiment", "results.json")[1]
    assert (here / "results.json").read_bytes() == before
    assert accuracies("results-again.json") == accuracies("results.json")

    np.savez("first.npz", *clusters(seed=9))
    said = gemd("eval", "--experiment", "results.json")[1]
    assert f"{count} of {count} rows" not in said and "episodes differ. Changed: data." in said


def test_results_of_an_earlier_release_are_run_again(gemd, here):
    gemd("eval", "first.npz", "--head", "protonet:similarity=cosine", "--queries", 2, "--episodes", 6, "--seed", 3)
    content = json.loads((here / "results.json").read_text())
    for key in ("arguments", "unrecorded", "command", "versions"):
        del content["settings"][key]
    (here / "old.json").write_text(json.dumps(content))
    assert "give DATA" in gemd("eval", "--experiment", "old.json")[2]
    assert "1 of 1 rows have the accuracies" in gemd("eval", "first.npz", "--experiment", "old.json")[1]


def test_results_made_of_python_objects_are_not_run_with_other_ones(gemd, here):
    evaluated(tinted_folders(here / "tints"), episodes=2, out="results.json")
    status, _, said = gemd("eval", "--experiment", "results.json")
    assert status == 1 and "cannot hold: backbone" in said


def test_a_stopped_experiment_resumes_after_its_finished_runs(gemd, here, monkeypatch):
    gemd("eval", "--experiment", "two.yaml", "--out", "whole.json")
    finished = interrupt_after(monkeypatch, 33)
    assert gemd("eval", "--experiment", "two.yaml")[0] == 130
    assert gemd("eval", "--experiment", "two.yaml")[0] == 0
    assert len(finished) == 8 * 6 + 1 and accuracies("results.json") == accuracies("whole.json")
    assert not list(here.glob("*.partial")) and not list(here.glob(".*"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "must hold lines such as"),
        ("head: protonet", "names no data"),
        ("data: first.npz\nepisode: 5", "episodes"),
        ("data: first.npz\nepisodes: many", "invalid int value"),
        ("data: first.npz\nepisodes: 5\nepisodes: 6", "set twice"),
        ("data: first.npz\nhead: rfs\nheads: protonet", "sets head twice"),
        ("data: first.npz\nout: other.json", "belongs on the command line"),
        ("data: first.npz\nways: [5, 3]", "takes one value"),
        ("data: first.npz\nformat_version: 2", "Upgrade"),
        ("data: first.npz\nname: A\nhead: [rfs, protonet]", "for several heads"),
        ("data: first.npz\nruns: [{name: A, head: rfs}, {name: A, head: protonet}]", "different names"),
        ("data: first.npz\nruns: [{head: rfs}, {head: protonett}]", "protonet"),
        ("data: first.npz\nruns: [{head: rfs}, {data: absent}]", "needs the data absent"),
        ("data: first.npz\nruns: [{head: rfs}, {checkpoint: run, train: make it}]", "This trains it:\n  make it"),
        ("data: first.npz\nruns: [{head: rfs}, {split: tset}]", "tset"),
        ("data: first.npz\nruns: [{head: rfs}, {finetune: some}]", "some"),
        ("data: first.npz\nruns: [{published: gemd-sdl}]", "at the top"),
        ("data: first.npz\nname: 1.10", "in quotes"),
        ("data: first.npz\nshots: 1 5", "[1, 5]"),
        ("data: first.npz\nbackbone: os:getcwd", "no code that a file names is run"),
        ("data: !!python/object/apply:os.getcwd []", "not a valid experiment"),
    ],
)
def test_a_faulty_experiment_is_refused_before_its_first_run(gemd, here, text, words):
    (here / "bad.yaml").write_text(text)
    status, _, said = gemd("eval", "--experiment", "bad.yaml")
    assert status == 1 and words in said and "Run 1" not in said


FROZEN_EXPERIMENTS = ["all-heads", "dinov2-heads"]


@pytest.mark.parametrize("name", FROZEN_EXPERIMENTS)
def test_each_shipped_run_on_a_frozen_backbone_can_start(name):
    experiment = read_experiment(name, _read_flags)
    checked = experiment.with_data(["digits"]).with_typed({})  # this refuses an unknown head or option
    assert [run.name for run in checked.runs] == [run.name for run in experiment.runs]


@pytest.mark.parametrize("name", [name for name in shipped_experiments() if name not in FROZEN_EXPERIMENTS])
def test_each_shipped_run_names_the_command_that_trains_its_checkpoint(gemd, name):
    for run in read_experiment(name, _read_flags).runs:
        commands = [shlex.split(command) for command in run.train.split("&&")]
        for words in commands:
            status, recipe, _ = gemd(*words[1:], "--print-recipe")
            assert status == 0
        assert f"head: {run.arguments['heads'][0]}" in recipe
        assert words[words.index("--out") + 1] == run.arguments["checkpoint"]


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    """Runs that differ in their seed alone, a longer run, and runs that go on from those."""
    root = tmp_path_factory.mktemp("seeds")
    settings = TINY | {"head": "protonet", "steps": 2, "validations": 0}
    for seed in range(3):
        data = root / "patterns" if seed else write_patterns(root / "patterns", count=6)
        pretrain(data, None, out=root / f"seed{seed}", seed=seed, **settings)
    pretrain(data, None, out=root / "longer", seed=1, **settings | {"steps": 3})
    short = {"steps": 1, "validations": 0, "shots": 1, "queries": 1, "progress": False, "device": "cpu"}
    for seed, start in enumerate(["seed0", "seed1", "longer"]):
        metatrain(data, None, out=root / f"meta{seed}", checkpoint=root / start, seed=seed, **short)
    tinted_folders(root / "tints", "abcde")
    return root


def test_training_seeds_are_pooled_with_their_spread(gemd, seeds, here):
    runs = [str(seeds / f"seed{seed}") for seed in range(3)]
    flags = {"data": str(seeds / "tints"), "shots": 1, "queries": 3, "episodes": 40, "checkpoint": runs}
    for name in ("Ours", None):  # without a name, the recipes show that only the seeds differ
        (here / "seeds.yaml").write_text(json.dumps(flags | {"name": name}))
        assert gemd("eval", "--experiment", "seeds.yaml")[0] == 0
        means = np.mean(accuracies("results.json"), axis=1)
        table = csv.DictReader(io.StringIO(gemd("report", "results.json", "--format", "csv")[1]))
        (row,) = (row for row in table if row["dataset"] == "tints")
        assert (row["head"], row["training_seeds"], row["episodes"]) == (name or "protonet", "3", "40")
        assert float(row["mean"]) == pytest.approx(means.mean(), abs=0.005)
        assert float(row["sd"]) == pytest.approx(statistics.stdev(means), abs=0.005) and means.std() > 0
        assert "mean of 3 training seeds" in gemd("report", "results.json")[1]


@pytest.mark.parametrize("name", ["Ours", None])
@pytest.mark.parametrize(
    ("first", "second", "is_pooled"),
    [
        ("meta0", {"checkpoint": "meta1"}, True),
        ("meta0", {"checkpoint": "meta2"}, False),
        ("seed0", {"checkpoint": "longer"}, False),
        ("seed0", {"checkpoint": "seed1", "image_size": 24}, False),
    ],
)
def test_only_seeds_are_pooled(gemd, seeds, here, monkeypatch, name, first, second, is_pooled):
    flags = {"data": "tints", "shots": 1, "queries": 1, "episodes": 2, "name": name}
    (here / "e.yaml").write_text(json.dumps(flags | {"runs": [{"checkpoint": first}, second]}))
    monkeypatch.chdir(seeds)
    assert gemd("eval", "--experiment", here / "e.yaml", "--out", here / "results.json")[0] == 0
    report = gemd("report", here / "results.json")[1]
    assert ("training seeds" in report) == is_pooled != ("differ in backbone or weights" in report)


@pytest.mark.filterwarnings("ignore:.*stays the result")
def test_seeds_are_pooled_although_validation_kept_the_start_of_one(gemd, seeds, here, monkeypatch):
    scores = iter([50, 40, 50, 60])
    monkeypatch.setattr("gemd_plugin.training.command.make_validator", lambda *_: lambda _: next(scores))
    short = {"head": "protonet", "steps": 1, "shots": 1, "queries": 1, "progress": False, "device": "cpu"}
    stages = []
    for seed in range(2):
        model = metatrain(seeds / "patterns", None, f"meta{seed}", checkpoint=seeds / f"seed{seed}", seed=seed, **short)
        stages.append(model.metadata["stage"])
    assert stages == ["pretrain", "metatrain"]
    flags = {"name": "Ours", "checkpoint": ["meta0", "meta1"], "shots": 1, "queries": 1, "episodes": 2}
    (here / "e.yaml").write_text(json.dumps(flags))
    assert gemd("eval", seeds / "tints", "--experiment", "e.yaml")[0] == 0
    assert "mean of 2 training seeds" in gemd("report", "results.json")[1]


def test_one_name_for_two_heads_is_told_apart(gemd, here):
    for data, head in (("first", "protonet"), ("second", "rfs")):
        (here / "e.yaml").write_text(f"data: {data}.npz\nname: P\nhead: {head}\nqueries: 2\nepisodes: 2")
        gemd("eval", "--experiment", "e.yaml", "--out", f"{data}.json")
    report = gemd("report", "first.json", "second.json")[1]
    assert "P (protonet)" in report and "P (rfs)" in report


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_as_it_is(gemd, here):
    gemd("eval", "--experiment", "two.yaml")
    for layout in ("papers", "datasets"):
        assert gemd("report", "results.json", "--layout", layout, "--out", f"{layout}.tex")[0] == 0
    (here / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{graphicx}\begin{document}\input{papers}\input{datasets}\end{document}"
    )
    latex = subprocess.run(["pdflatex", "-halt-on-error", "paper"], capture_output=True, text=True, check=True)
    assert "Overfull" not in latex.stdout


def test_a_second_run_into_the_same_file_is_refused_at_its_start(gemd, monkeypatch):
    command, append, second = ["eval", "first.npz", "--queries", 2, "--episodes", 4, "--head"], Journal.append, []

    def meanwhile(*arguments):
        if not second:
            second.append("started")
            second.append(gemd(*command, "rfs"))
        append(*arguments)

    monkeypatch.setattr(Journal, "append", meanwhile)
    assert gemd(*command, "protonet")[0] == 0
    assert second[1][0] == 1 and "Another run is writing results.json" in second[1][2]
    assert [(row.head, len(row.accuracies)) for row in read_results("results.json")] == [("protonet", 4)]


def test_a_finished_row_is_dropped_when_its_data_changes(gemd, monkeypatch):
    command = ["eval", "first.npz", "--head", "protonet", "rfs", "--queries", 2, "--episodes", 5]
    with monkeypatch.context() as patch:
        interrupt_after(patch, 7)
        assert "protonet" in gemd(*command)[1]
    np.savez("first.npz", *clusters(seed=9))
    interrupt_after(monkeypatch, 2)
    status, table, _ = gemd(*command)
    assert status == 130 and "protonet" not in table


@pytest.mark.parametrize("is_named", [False, True])
def test_two_models_features_of_one_dataset_share_a_column(gemd, here, is_named):
    runs = []
    for model in range(2):
        (here / f"model{model}").mkdir()
        paths = [f"model{model}/{name}.npz" for name in ("birds", "dogs")]  # with the same classes and sizes
        for seed, path in enumerate(paths):
            np.savez(path, *clusters(seed=seed, shape=(12 + model,)))
        runs.append({"name": f"M{model}", "data": paths})
        gemd("eval", *paths, "--head", "protonet", "--queries", 2, "--episodes", 5, "--out", f"{model}.json")
    (here / "e.yaml").write_text(json.dumps({"head": "protonet", "queries": 2, "episodes": 5, "runs": runs}))
    assert "resuming" not in gemd("eval", "--experiment", "e.yaml")[2]
    files = ["results.json"] if is_named else ["0.json", "1.json"]
    rows = csv.DictReader(io.StringIO(gemd("report", *files, "--format", "csv")[1]))
    cells = [row for row in rows if row["dataset"] in ("birds", "dogs") and row["kind"] == "measured"]
    expected = [read_results(f"{model}.json")[dataset].mean for dataset in range(2) for model in range(2)]
    assert [float(cell["mean"]) for cell in cells] == pytest.approx(expected, abs=0.005)
    assert len({cell["head"] for cell in cells}) == 2

    gemd("eval", "model1/birds.npz", "--experiment", "e.yaml")
    assert [(row.name, row.dataset) for row in read_results("results.json")] == [("M1", "birds")]


def test_a_head_that_tuning_changed_is_marked(gemd):
    for seed, name in enumerate(["test", "valid"]):  # lengths that vary widely, so that the cosine wins
        features, labels = clusters(seed=seed + 20)
        np.savez(f"{name}.npz", features * np.random.default_rng(seed).lognormal(0, 2, (len(labels), 1)), labels)
    flags = ["--head", "protonet", "--queries", 2, "--episodes", 5]
    gemd("eval", "test.npz", *flags, "--tune-on", "valid.npz", "--tune-episodes", 10)
    assert read_results("results.json")[0].tuning_record.chosen
    assert "protonet (tuned)" in gemd("report", "results.json")[1]
    gemd("eval", "test.npz", *flags)
    assert "tuned" not in gemd("report", "results.json")[1]


def test_alpha_tim_is_tuned_down_to_a_low_alpha():
    assert {1.1, 2.0} <= set(gp.create_head("alpha_tim", 4).abilities.tunable["alpha"])


@pytest.mark.parametrize(
    ("backbone", "checkpoint", "seen"),
    [
        ("vit_base_patch16_clip_224.laion2b_ft_in12k_in1k", None, ["LAION-2B", "ImageNet-12k", "all of ImageNet-1k"]),
        ("facebook/dinov2-small", None, ["LVD-142M"]),
        (
            "run",
            {"pretrained_weights": "resnet18.a1_in1k", "training_data": ["birds"]},
            ["all of ImageNet-1k", "birds"],
        ),
        ("run", {"training_data": ["birds"]}, ["birds"]),
    ],
)
def test_all_the_data_that_a_backbone_has_seen_is_named(backbone, checkpoint, seen):
    row = Result(origin="", dataset="cub", head="rfs", accuracies=[50.0], backbone=backbone, checkpoint=checkpoint)
    assert training_data(row) == seen


def test_replacing_is_said_only_when_it_happens(gemd, here):
    command = ["eval", "first.npz", "--queries", 2, "--episodes", 2, "--head"]
    assert "Replacing" not in gemd(*command, "protonet")[2]
    status, _, said = gemd("eval", tinted_folders(here / "tints"), "--backbone", "no_such_network")
    assert status == 1 and "Replacing" not in said
    assert "Replacing results.json" in gemd(*command, "rfs")[2]


@pytest.mark.parametrize("stage", ["pretrain", "metatrain"])
def test_training_on_ready_features_is_refused_before_it_starts(gemd, here, stage):
    status, _, said = gemd(stage, "first.npz", "--backbone", "resnet12", "--steps", 1, "--out", "run")
    assert status == 1 and "features" in said and not (here / "run").exists()


def test_one_checkpoint_cannot_stand_for_several_models(gemd, seeds, here):
    runs = [{"name": name, "checkpoint": str(seeds / name)} for name in ("seed0", "longer")]
    (here / "e.yaml").write_text(json.dumps({"data": str(seeds / "tints"), "shots": 1, "queries": 1, "runs": runs}))
    words = ("eval", "--experiment", "e.yaml", "--episodes", 1, "--checkpoint", seeds / "seed1")
    status, _, said = gemd(*words)
    assert status == 1 and "--only NAME" in said
    assert gemd(*words, "--only", "longer")[0] == 0


def test_other_weights_of_one_name_are_no_other_episodes(gemd, seeds, here):
    for seed, run in enumerate(["seed0", "longer"]):
        flags = {"name": "Ours", "checkpoint": str(seeds / run), "seed": seed, "shots": 1, "queries": 1, "episodes": 2}
        (here / "e.yaml").write_text(json.dumps(flags))
        assert gemd("eval", seeds / "tints", "--experiment", "e.yaml", "--out", f"{seed}.json")[0] == 0
    assert "Ours (run 2)" in gemd("report", "0.json", "1.json")[1]


def test_an_unfinished_experiment_is_reported_with_its_names(gemd, monkeypatch):
    interrupt_after(monkeypatch, 7)
    gemd("eval", "--experiment", "two.yaml")
    assert "Prototypes" in gemd("report", "results.json.partial")[1]
