"""`gemd score`, against scikit-learn's metrics and SciPy's intervals."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn import metrics

import gemd_plugin as gp
from gemd_plugin.classifier import partitions
from gemd_plugin.classifier.intervals import balanced_interval
from gemd_plugin.classifier.neighbours import sketches
from gemd_plugin.maths.moments import unit_norm
from tests.photo_helpers import classifier, labelled, photo, tiny_backbone


@pytest.fixture(scope="module")
def fitted():
    return classifier().fit(*labelled())


def test_the_figures_are_scikit_learns(fitted):
    pictures = labelled(count=5, first=20)[0] + labelled(["yellow"], 5)[0]
    truth = np.random.default_rng(0).choice(["blue", "green", "red"], 20, p=[0.6, 0.3, 0.1])
    report, answers = fitted.score_report(pictures, truth), fitted.predict(pictures)
    assert report.accuracy == metrics.accuracy_score(truth, answers)
    assert report.interval == pytest.approx(binomtest(int((truth == answers).sum()), 20).proportion_ci())
    assert report.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(truth, answers))
    precision, recall, _, sizes = metrics.precision_recall_fscore_support(truth, answers)
    np.testing.assert_allclose(list(report.classes.values()), np.stack([sizes, precision, recall], 1))
    matrix = metrics.confusion_matrix(truth, answers) * (1 - np.eye(3))
    assert [count for *_, count in report.confusions] == sorted(matrix[matrix > 0], reverse=True)
    confidence = fitted.predict_proba(pictures).max(1)
    sure = confidence >= np.median(confidence)
    assert report.at_threshold(np.median(confidence)) == (0.5, (truth == answers)[sure].mean())
    assert report.notes == []


@pytest.mark.parametrize(
    ("sizes", "recalls"), [([5, 300], [0.6, 0.99]), ([3] * 40, [0.9] * 40), ([8, 40, 90], [0.5] * 3)]
)
def test_the_balanced_interval_holds_the_truth_and_is_no_wider_than_it_must_be(sizes, recalls):
    drawn = np.random.default_rng(0).binomial(sizes, recalls, (200, len(sizes))) / sizes
    low, high = np.array([balanced_interval(row, np.array(sizes)) for row in drawn]).T
    assert np.mean((low <= np.mean(recalls)) & (np.mean(recalls) <= high)) > 0.93
    assert np.mean(high - low) < 1.4 * 3.92 * drawn.mean(1).std()


def test_sketches_keep_distances():
    vectors = unit_norm(torch.rand(8, 20_000))
    short = sketches(gp.create_head("protonet", 20_000), vectors)
    torch.testing.assert_close(torch.pdist(short), torch.pdist(vectors), rtol=0.06, atol=0)


def test_fit_takes_the_training_part_and_score_the_test_part(gemd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gp.save_checkpoint(gp.FewShotModel(tiny_backbone(), "gemd_multi"), "tiny.safetensors")
    files = {f"train/{colour}/{seed}.png": (colour, seed) for colour in ("blue", "red") for seed in range(3)}
    files |= {"test/blue/a.png": ("blue", 7), "test/blue/b.png": ("red", 7), "test/red/c.png": ("red", 8)}
    files |= {"test/red/copy.bmp": ("red", 0), "test/green/d.png": ("green", 0)}
    for name, content in files.items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        photo(*content).save(Path("data", name))
    _, printed, errors = gemd("fit", "data", "--checkpoint", "tiny.safetensors")
    assert "2 classes on 6 photos" in printed and "train split" in errors

    status, printed, errors = gemd("score", "model.safetensors", "data")
    assert status == 0 and "test split" in errors
    assert "Accuracy: 75.0% (95% interval 19.4% to 99.4%; 3 of 4" in printed and "blue -> red" in printed
    assert "1 of the 5 test photos were also fitted" in errors and "copy.bmp'. Without them it is 66.7%" in errors
    assert "lacks the classes 'green'" in errors and "With them the accuracy is 60.0%" in errors

    Path("data/test/red/broken.png").write_bytes(b"junk")
    Path("fix.csv").write_text("path,label,set\ndata/test/blue/b.png,red,test\n")
    status, printed, errors = gemd("score", "model.safetensors", "--reject", "data", "--corrections", "fix.csv")
    assert status == 1 and "broken.png is damaged" in errors and 'it called 1 "none of these"' in errors
    assert "blue -> red" not in printed
    status, _, errors = gemd("score", "model.safetensors", "data", "--html", "data/test/red/c.png")
    assert status == 1 and "not replaced" in errors


def test_a_threshold_answers_unsure_apart_from_none_of_these(gemd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = classifier(reject=0.01).fit(*labelled())
    model.save("model.safetensors")
    names = [f"data/{colour}/{seed}.png" for colour in ("blue", "red") for seed in range(20, 24)]
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        photo("yellow" if name == names[-1] else Path(name).parent.name, int(Path(name).stem)).save(name)
    confidence, answers = model.predict_proba(names).max(1), model.predict(names)
    threshold = float(np.median(confidence))
    unsure = (confidence < threshold) & (answers != "none of these")
    assert answers[-1] is None and confidence[-1] < threshold and unsure.any()

    printed = gemd("predict", "model.safetensors", *names, "--threshold", threshold)[1]
    rows = list(csv.DictReader(printed.splitlines()))
    assert [row["label"] for row in rows] == np.where(unsure, "unsure", np.asarray(answers)).tolist()
    assert [row["likeliest"] for row in rows[:-1]] == [Path(name).parent.name for name in names[:-1]]
    printed = gemd("score", "model.safetensors", "data", "--threshold", threshold)[1]
    right = sum(row["label"] == Path(row["path"]).parent.name for row in rows)
    assert f"{right} of 8 photos right" in printed and f'{unsure.sum()} photo(s) are "unsure"' in printed
    report, plain = model.score_report("data", threshold=threshold), model.score_report("data")
    assert report.at_threshold(0.5) == plain.at_threshold(0.5) and report.confusions == plain.confusions

    for bad in ("90", "-0.1", "nan"):
        assert "from 0 to 1" in gemd("predict", "model.safetensors", "data", "--threshold", bad)[2]
    model.rename({"red": "unsure"}).save("model.safetensors")
    assert "A class is called 'unsure'" in gemd("predict", "model.safetensors", "data", "--threshold", "0.9")[2]
    assert "is one photo, and has no label" in gemd("score", "model.safetensors", names[0])[2]


def test_test_photos_from_the_unlabelled_pool_are_named():
    pool, truth = labelled(count=1, first=20)
    model = classifier().fit(*labelled(), unlabelled=pool[:2])
    for score in (model.score, model.score_report):
        with pytest.warns(gp.errors.ResultWarning, match=r"2 test photo\(s\) are among the unlabelled"):
            score(pool, truth)


def test_photos_of_other_classes_only_are_refused(fitted):
    with pytest.raises(ValueError, match=r"No test photo is of a class.*'Red'"):
        fitted.score_report([photo("red")], ["Red"])


def test_folder_names_stand_for_numbered_classes():
    pictures = labelled(count=1)[0]
    with pytest.warns(UserWarning, match=r"also fitted|lacks the classes 'other'"):
        report = classifier().fit(pictures[:2], [7, 10]).score_report(pictures, ["7", "10", "other"])
    assert (report.accuracy, list(report.classes)) == (1, [7, 10])


@pytest.mark.cuda
def test_the_whole_path_on_a_gpu(fitted, tmp_path, monkeypatch):
    pictures = labelled(count=2, first=20)[0]
    classifier(device="cuda", reject=0.01).fit(*labelled()).save(tmp_path / "model")
    model = gp.ImageClassifier.load(tmp_path / "model", device="cuda", verbose=False)
    np.testing.assert_allclose(model.predict_proba(pictures), fitted.predict_proba(pictures), atol=0.01)
    monkeypatch.setattr(partitions, "SHARD_PHOTOS", 6)
    model.partial_fit(pictures[:1], ["red"], unlabelled=pictures[1:]).rename({"red": "a"})
    assert len(model.suggest(pictures, 2)) == 2
    np.testing.assert_allclose(np.linalg.norm(model.transform(pictures), axis=1), 1, atol=1e-3)
    report = model.score_report(pictures[2:4], ["green", "blue"])
    report.save_page(tmp_path / "page.html", fitted=labelled()[0] + pictures)
    assert report.accuracy == 0.5 and '"heat"' in (tmp_path / "page.html").read_text()


def test_with_many_classes_only_the_most_confident_mistakes_have_a_heat_map(fitted, tmp_path, monkeypatch):
    monkeypatch.setattr("gemd_plugin.classifier.page._HEAT_PAIRS", 2 * len(fitted.classes_))
    pictures, labels = labelled(count=2, first=20)
    report = fitted.score_report(pictures, [*labels[2:], *labels[:2]])
    report.save_page(tmp_path / "page.html", fitted=labelled()[0])
    page = (tmp_path / "page.html").read_text()
    assert report.accuracy == 0 and page.count('"heat":') == 2 and "only the 2 most confident mistakes" in page
