import csv
import io
import json
import re
import subprocess
import sys
from dataclasses import asdict
from itertools import product

import numpy as np
import pytest
from PIL import Image

from gemd_plugin.data.episodes import Protocol
from gemd_plugin.evaluation.results import parse_results
from gemd_plugin.reporting.comparisons import ranks
from gemd_plugin.reporting.grid import META_DATASET, Estimate
from gemd_plugin.reporting.published import published_tables
from gemd_plugin.reporting.table import format_results, format_rows

FIXED = asdict(Protocol(5, 1, 15, min_ways=5, max_ways=5, ignore_hierarchy=True))


def entry(dataset, head, accuracies, **changes):
    return {
        "dataset": dataset,
        "head": head,
        "accuracies": accuracies,
        "mean": float(np.mean(accuracies)),
        "ci95": float(1.96 * np.std(accuracies) / np.sqrt(len(accuracies))),
        "split": "test",
        "protocol": asdict(Protocol()),
        "data_fingerprint": dataset,
        "episodes_fingerprint": dataset,
        **changes,
    }


def content(entries, **settings):
    settings = {"backbone": "resnet18.a1_in1k", "weights": "w", "seed": 0, "checkpoint": None, **settings}
    return {"format_version": 1, "settings": settings, "results": entries}


ENTRIES = [
    entry("mnist", "rfs", [80, 90, 100, 90]),
    entry("mnist", "gemd_t", [81, 93, 100, 90]),
    entry("ilsvrc_2012", "rfs", [50, 50, 50, 50]),
    entry("ilsvrc_2012", "gemd_t", [60, 60, 60, 60]),
    entry("omniglot", "rfs", [70, 70, 70, 70]),
    entry("omniglot", "gemd_t", [80, 80, 80, 80]),
]


@pytest.fixture
def report(gemd, tmp_path):
    def run(contents, *flags):
        paths = [tmp_path / f"{number}.json" for number in range(len(contents))]
        for path, own in zip(paths, contents, strict=True):
            path.write_text(json.dumps(own))
        return gemd("report", *paths, *flags)

    return run


@pytest.fixture
def figures(report):
    """The CSV report as {(dataset, head, kind's first word): (mean, ci95)}, and its notes."""

    def run(contents, *flags):
        status, out, notes = report(contents, "--format", "csv", *flags)
        assert status == 0, notes
        rows = csv.DictReader(io.StringIO(out))
        return {(r["dataset"], r["head"], r["kind"].split()[0]): (r["mean"], r["ci95"]) for r in rows}, notes

    return run


def test_the_plain_table():
    assert format_results([content(ENTRIES[:4])]) == (
        "| Dataset     |          rfs |       gemd_t |\n"
        "| ----------- | -----------: | -----------: |\n"
        "| ilsvrc_2012 | 50.00 ± 0.00 | 60.00 ± 0.00 |\n"
        "| mnist       | 90.00 ± 6.93 | 91.00 ± 6.68 |\n"
    )


def test_averages_ranks_and_paired_differences(figures):
    found, notes = figures([content(ENTRIES[:3]), content(ENTRIES[3:])])
    labels = ("Average, in-domain", "Average, out-of-domain", "Average, all 3", "Average rank")
    assert [found[label, "rfs", "measured"][0] for label in labels] == ["50.00", "80.00", "70.00", "1.83"]
    assert [found[label, "gemd_t", "measured"][0] for label in labels] == ["60.00", "85.50", "77.00", "1.17"]
    assert found["mnist", "gemd_t", "difference"] == ("1.00", "1.20")  # of 1, 3, 0, 0
    assert "Meta-Dataset. Missing: aircraft" in notes and "differ" not in notes
    found, _ = figures([content(ENTRIES)], "--baseline", "gemd_t", "--in-domain", "omniglot", "mnist")
    assert found["mnist", "rfs", "difference"][0] == "-1.00"
    assert found["Average, in-domain", "rfs", "measured"][0] == "80.00"


def test_an_average_of_no_datasets_has_no_row(figures):
    found, _ = figures([content([entry for entry in ENTRIES if entry["dataset"] == "mnist"])])
    assert {label for label, _, _ in found if "domain" in label} == {"Average, out-of-domain"}


def test_a_checkpoint_says_what_is_in_domain(figures):
    found, notes = figures([content(ENTRIES, backbone="best", checkpoint={"training_data": ["omniglot"]})])
    assert found["Average, in-domain", "rfs", "measured"][0] == "70.00" and "trained on omniglot" in notes


def test_a_missing_dataset_is_never_averaged_away(figures):
    found, notes = figures([content(ENTRIES[:-1])])
    for label in ("Average, out-of-domain", "Average, all 3", "Average rank"):
        assert found[label, "gemd_t", "measured"] == ("", "")
    assert found["Average, all 3", "rfs", "measured"][0] == "70.00" and "gemd_t is missing omniglot" in notes


def test_only_shared_episodes_are_paired(figures):
    others = [entry("mnist", "slow", [82, 94]), entry("mnist", "apart", [1, 2], episodes_fingerprint="other")]
    found, notes = figures([content([ENTRIES[0], *others])])
    assert found["mnist", "slow", "difference"][0] == "3.00" and "rfs: 4; slow, apart: 2" in notes
    assert found["mnist", "apart", "difference"] == ("", "") and "apart and rfs ran different episodes" in notes


@pytest.mark.parametrize(
    ("changes", "note", "label"),
    [
        ({"data_fingerprint": "copy"}, "differ in data", "mnist (data copy)"),
        ({"protocol": FIXED}, "differ in protocol", "mnist (5-way 1-shot)"),
        ({"protocol": asdict(Protocol(shots=5))}, "differ in protocol", "mnist (official, shots=5)"),
        ({"split": "valid"}, "differ in split", "mnist (valid)"),
        ({"preprocessing": {"size": 224}}, "differ in preprocessing", "rfs (run 2)"),
        ({"seed": 1}, "differ in seed", "rfs (run 2)"),
        ({"options": {"c": 2}}, "differ in options", "rfs (run 2)"),
        ({"backbone": "vit"}, "differ in backbone", "rfs (vit)"),
        ({"weights": "new"}, "differ in backbone or weights", "rfs (weights new)"),
    ],
)
def test_differing_runs_are_kept_apart_and_said_to_differ(report, changes, note, label):
    _, out, _ = report([content(ENTRIES[:1]), content([entry("mnist", "rfs", [33, 33, 33, 33], **changes)])])
    assert note in out and label in out and "90.00" in out and "33.00" in out
    assert ("Average" in out) == label.startswith("rfs")


def test_a_limit_on_images_is_stated():
    assert "mnist draw on at most 30 images" in format_results([content(ENTRIES[:2], images_per_class=30)])


def test_a_longer_copy_of_a_run_replaces_it():
    short, long = content([entry("mnist", "rfs", [80, 90])]), content(ENTRIES[:1])
    assert format_results([short, long, short]) == format_results([long])


def test_published_figures_are_marked_and_match_only_their_protocol(figures):
    found, notes = figures([content(ENTRIES)], "--published", "gemd-sdl")
    column = "GEMD-T (published)"
    assert found["omniglot", column, "published"] == ("84.8", "0.9")
    assert found["Average, all 3", column, "published"][0] == "81.4"
    assert found["Average rank", column, "published"][0] == ""
    assert "trained on ImageNet's 712 training classes" in notes and "trained on all of ImageNet-1k" in notes
    fixed = [entry(name, "rfs", [50], protocol=FIXED) for name in ("miniImageNet", "omniglot")]
    found, notes = figures([content(fixed)], "--published", "deepbdc", "--published", "gemd-sdl")
    assert found["miniImageNet", "STL DeepBDC (published, deepbdc)", "published"] == ("67.83", "0.43")
    assert not any("gemd-sdl" in head for _, head, _ in found) and "gemd-sdl has no figure for omniglot" in notes


@pytest.mark.parametrize(
    ("table", "printed"), [("gemd-sdl", [68.8, 69.0, 69.5, 72.0, 75.6]), ("gemd-mdl", [77.9, 78.1, 78.3, 79.2, 80.8])]
)
def test_the_transcribed_figures_give_the_papers_averages(table, printed):
    columns = [method["accuracies"]["official"] for method in published_tables()[table]["methods"]]
    means = [np.mean([float(column[name].split()[0]) for name in META_DATASET]) for column in columns]
    assert means == pytest.approx(printed, abs=0.06)


def test_ties_are_measured_from_the_best_and_do_not_chain():
    assert ranks([Estimate(mean, ci95) for mean, ci95 in [(80, 0.3), (81, 0.3), (80.5, 0.4), (70, 0)]]) == [
        3,
        1.5,
        1.5,
        4,
    ]


def test_the_rank_rule_gives_the_ranks_of_the_papers_table_1(shared):
    lines = (shared / "papers" / "gemd.md").read_text().split("Table 1: Comparison")[0].splitlines()
    rows = [line.split("\t")[2:] for line in lines if line.count("\t") == 13 and "pm" in line]
    found = np.full((13, 12), np.nan)  # five methods have no figures for the last three datasets
    for own, row in zip(found, rows, strict=True):
        numbers = [re.findall(r"\d+\.\d", cell) for cell in row]
        own[list(map(bool, numbers))] = ranks([Estimate(*map(float, pair)) for pair in numbers if pair])
    printed = next(line for line in lines if "\tRank\t" in line).split("\t")[2:]
    assert np.nanmean(found, axis=0) == pytest.approx(list(map(float, printed)), abs=0.1)


def test_names_stay_text(report):
    hostile = [content([entry("=cmd|x\n<b>", r"[a]_$\input{b}%", [50])])]
    assert "'=cmd|x <b>," in report(hostile, "--format", "csv")[1]
    markdown = report(hostile)[1]
    assert r"=cmd\|x \<b\>" in markdown and r"\[a\]\_\$\\input{b}%" in markdown
    latex = report(hostile, "--format", "latex")[1]
    assert r"{[}a{]}\_\$\textbackslash{}input\{b\}\%" in latex and r"\input" not in latex
    assert r"50.00 $\pm$ 0.00 \\" in latex


def test_files_and_plot(report, tmp_path):
    odd = content([*ENTRIES, entry(r"$\nosuch$", "_a", [5])])
    assert report([odd], "--out", tmp_path / "t.tex", "--plot", tmp_path / "t.png")[:2] == (0, "")
    assert r"\begin{tabular}{lrrr}" in (tmp_path / "t.tex").read_text()
    with Image.open(tmp_path / "t.png") as picture:
        colours = {colour for _, colour in picture.convert("RGB").getcolors(2**20)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours


def test_bad_input_is_explained(report, tmp_path):
    for contents, flags, cause in [
        ([content(ENTRIES)], ["--baseline", "gemd"], "Did you mean 'gemd_t'"),
        ([content(ENTRIES)], ["--in-domain", "omniglt"], "Did you mean 'omniglot'"),
        ([content(ENTRIES)], ["--plot", tmp_path / "t.doc"], ".png"),
        ([content([])], [], "no results"),
        ([{"results": 3}], [], "0.json"),
        ([content(ENTRIES)], ["--out", tmp_path / "0.json"], "overwritten"),
    ]:
        status, _, err = report(contents, *flags)
        assert status == 1 and cause in err
    assert json.loads((tmp_path / "0.json").read_text()) == content(ENTRIES)


def test_a_file_with_only_the_required_fields_needs_no_torch(tmp_path):
    bare = [{key: own[key] for key in ("dataset", "head", "mean", "ci95", "accuracies")} for own in ENTRIES]
    (tmp_path / "r.json").write_text(json.dumps({"format_version": 1, "results": bare}))
    script = "import sys; from gemd_plugin.cli import main; main(); assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", script, "report", tmp_path / "r.json"], capture_output=True)
    assert done.returncode == 0 and b"77.00" in done.stdout and b"+10.00" in done.stdout, done.stderr


def fixed(shots, **fields):
    return asdict(Protocol(5, shots, 15, min_ways=5, max_ways=5, ignore_hierarchy=True, **fields))


def seeded(seed, shift=0, heads=("rfs", "gemd_t"), **settings):
    """Two datasets at two shot counts, where gemd_t leads by 2 and five shots add 10."""
    rows = []
    for dataset, shots, head in product(("birds", "cars"), (5, 1), heads):
        accuracies = [first + shift + 2 * (head == "gemd_t") + 10 * (shots == 5) for first in (40, 50)]
        episodes = f"{dataset} {shots} {seed}"
        rows.append(entry(dataset, head, accuracies, protocol=fixed(shots), episodes_fingerprint=episodes))
    return content(rows, seed=seed, **settings)


def test_the_papers_layout_pools_seeds_and_has_a_row_for_each_head_and_backbone(report, figures):
    files = [seeded(0), seeded(1, 20), seeded(0, 30, ["rfs"], backbone="vit", weights="v")]
    table = report(files)[1].split("\n\n")[1]
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines())
    assert header[:6] == ["Head", "Backbone", "birds 1-shot", "birds 5-shot", "cars 1-shot", "cars 5-shot"]
    pooled = f"± {1.96 * np.std([40, 50, 60, 70]) / 2:.2f}"
    assert [row[:4] for row in rows] == [
        ["rfs", "resnet18.a1_in1k", f"55.00 {pooled}", f"65.00 {pooled}"],
        ["gemd_t", "resnet18.a1_in1k", f"57.00 {pooled}", f"67.00 {pooled}"],
        ["rfs", "vit", "**75.00** ± 6.93", "**85.00** ± 6.93"],
    ]
    found, notes = figures(files[:2], "--layout", "papers")
    assert found["Average, all 2 (5-way 5-shot)", "rfs", "measured"] == ("65.00", f"{1.96 * np.sqrt(125 / 8):.2f}")
    assert found["cars (5-way 1-shot)", "gemd_t", "difference"] == ("2.00", "0.00") and "seeds 0, 1" in notes
    latex = report(files, "--format", "latex")[1]
    assert r"\multicolumn{2}{c}{birds}" in latex and r"\textbf{75.00}" in latex


def test_seeds_under_other_settings_are_not_pooled(report):
    other = seeded(1, 20)
    for row in other["results"]:
        row["preprocessing"] = {"size": 64}
    assert "rfs (run 2)" in report([seeded(0), other])[1]


def test_transductive_heads_are_marked_and_ranked_among_their_kind(figures):
    rows = [
        entry("mnist", "tim", [99, 99], transductive=True),
        entry("mnist", "a", [9, 9]),
        entry("mnist", "b", [5, 5]),
    ]
    found, notes = figures([content(rows)])
    assert [found["Average rank", head, "measured"][0] for head in ("a", "b", "tim (transductive)")] == [
        "1.00",
        "2.00",
        "1.00",
    ]
    assert found["mnist", "tim (transductive)", "difference"][0] == "90.00" and "among its kind" in notes
    assert figures([content(rows)], "--baseline", "tim")[0]["mnist", "a", "difference"][0] == "-90.00"


def test_tuned_and_untuned_runs_are_kept_apart(report):
    tuned = entry("mnist", "rfs", [95, 95], tuning={"summary": "up to 9 trials"}, options={"c": 9})
    out = report([content([ENTRIES[0], tuned])])[1]
    assert "rfs (untuned)" in out and "chosen in up to 9 trials, for rfs (tuned)." in out


@pytest.mark.parametrize(("others", "named"), [("a", "a"), ("ab", "a, b"), ("abc", "all measured heads except slow")])
def test_the_notes_name_only_the_exception_among_many_heads(report, others, named):
    rows = [entry("mnist", head, [90, 80, 70], tuning={"summary": "9 trials"}) for head in others]
    out = report([content([*rows, entry("mnist", "slow", [90, 80], tuning={"summary": "2 trials"})])])[1]
    assert f"chosen in 9 trials, for {named}." in out and "chosen in 2 trials, for slow." in out
    assert f"The numbers of episodes differ ({named}: 3; slow: 2)." in out


def test_untrained_weights_are_marked_and_never_pooled_with_trained_ones():
    files = [content([entry("mnist", "gemd_m", [mean, mean])], seed=seed) for seed, mean in enumerate((90, 30))]
    files[1]["results"][0]["untrained_weights"] = ["reduction.weight"]
    trained, untrained = (parse_results(file, f"file {file['settings']['seed']}")[0] for file in files)
    alone = format_rows([untrained])
    assert "- gemd_m (untrained weights) ran without trained values for 'reduction.weight'" in alone
    both = format_rows([trained, untrained])
    assert "90.00" in both and "30.00" in both and "pooled" not in both
    assert "untrained" not in format_rows([trained])


def test_counts_that_were_numpy_integers_are_read(report):
    assert "5-way 1-shot" in report([content([entry("a", "b", [5], protocol=FIXED | {"shots": "1"})], seed="0")])[1]


def test_an_edited_mean_is_not_believed(figures):
    found, notes = figures([content([ENTRIES[0] | {"mean": 99.9, "ci95": 0}, ENTRIES[1]])])
    assert found["mnist", "rfs", "measured"] == ("90.00", "6.93") and "states the mean 99.9" in notes


def test_results_of_the_first_release_pair_with_new_ones_on_the_same_data(figures):
    new = {"data_fingerprint": "new", "episodes_fingerprint": "new", "former_episodes_fingerprint": "mnist"}
    found, _ = figures([content(ENTRIES[:1]), content([ENTRIES[1] | new | {"episode_keys": "0" * 32}])])
    assert found["mnist", "gemd_t", "difference"] == ("1.00", "1.20")


def test_an_output_replaces_only_its_own_kind(report, tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "photo.png")
    (tmp_path / "paper.tex").write_text(r"\documentclass{article}")
    for flag, name in (("--plot", "photo.png"), ("--out", "paper.tex")):
        assert "is not replaced" in report([content(ENTRIES[:1])], flag, tmp_path / name)[2]
    for name in ("a.pdf", "a.svg", "a.tex", "a.csv", "a.md"):
        flag = "--plot" if name in ("a.pdf", "a.svg") else "--out"
        said = [report([content(ENTRIES[:1])], flag, tmp_path / name) for _ in range(2)]
        assert [("Replacing" in error, status) for status, _, error in said] == [(False, 0), (True, 0)]
