"""Photos of unknown classes: their distances, the share that a fit expects to catch, and groups of them."""

import csv
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import DotProduct

import gemd_plugin as gp
from gemd_plugin.classifier import novelty_process
from gemd_plugin.classifier.decision import decide
from gemd_plugin.classifier.new_classes import new_class_groups
from gemd_plugin.classifier.novelty_process import fit_process
from gemd_plugin.classifier.report import unknown_classes
from tests.photo_helpers import class_folders, classifier, labelled, photo


def drawn(centres, shots, noise=1.0):
    targets = torch.arange(len(centres)).repeat_interleave(shots)
    return centres[targets] + noise * torch.randn(len(targets), centres.shape[1]), targets


def test_the_distances_are_those_of_scikit_learns_gaussian_process(monkeypatch):
    monkeypatch.setattr(novelty_process, "_MISSING_PHOTO", 0)
    head, centres = gp.create_head("protonet", 30), 1 + torch.randn(3, 30)
    (support, targets), (query, _) = drawn(centres, 4), drawn(centres, 2)
    process = fit_process(head, support, targets, 3, None)
    units = F.normalize(support).double().numpy()
    penalty = novelty_process._PENALTY * (1 - (units @ units.T).mean()) + 1e-4

    def oracle(kept, photos):
        labels = targets[kept, None] == targets[kept].unique()
        fit = GaussianProcessRegressor(DotProduct(0, "fixed"), alpha=penalty).fit(units[kept], labels.double())
        means, deviations = fit.predict(photos, return_std=True)
        return (1 - means.max(1)) / 3 + 2 * deviations[:, 0] ** 2 / 3

    rows, classes = np.arange(12), targets.numpy()
    np.testing.assert_allclose(process.distances(head, query), oracle(rows, F.normalize(query)), atol=1e-4)
    without_photo = [oracle(rows != row, units[[row]]) for row in rows]
    np.testing.assert_allclose(process.known, np.sort(np.concatenate(without_photo)), atol=1e-4)
    without_class = [oracle(classes != target, units[classes == target]) for target in range(3)]
    np.testing.assert_allclose(process.strangers, np.sort(np.concatenate(without_class)), atol=1e-4)


@pytest.mark.parametrize(("ways", "shots", "rate"), [(6, 5, 0.05), (2, 5, 0.05), (4, 20, 0.05), (4, 20, 0.2)])
def test_the_limit_loses_its_share_and_the_fit_foresees_what_it_catches(ways, shots, rate):
    head, lost, caught, foreseen = gp.create_head("protonet", 256), [], [], []
    for _ in range(30):
        centres = 1 + 0.45 * torch.randn(ways + 3, 256)
        decision = decide(head, *drawn(centres[:ways], shots), folds=0)
        beyond = decision.distances(head, drawn(centres, 30)[0]) > decision.process.limit(rate)
        lost.append(beyond[: 30 * ways].float().mean())
        caught.append(beyond[30 * ways :].float().mean())
        foreseen.append(unknown_classes(decision, rate).share)
    assert np.mean(lost) < 1.5 * rate and np.mean(caught) > 3 * rate
    assert np.mean(foreseen) == pytest.approx(np.mean(caught), abs=0.15)


def lost_shares(centres, support, targets, noise):
    """For each class, the share of its new photos that the limit for 5% rejects."""
    head = gp.create_head("protonet", centres.shape[1])
    process = decide(head, support, targets, folds=0).process
    beyond = process.distances(head, drawn(centres, 40, noise)[0]) > process.limit(0.05)
    return beyond.view(len(centres), -1).float().mean(1)


@pytest.mark.parametrize("noise", [0.1, 0.5])
@pytest.mark.parametrize("shots", [[1, 10, 10, 10], [3, 20, 20, 20], [1, 2, 5, 40]])
def test_a_class_of_few_photos_is_not_rejected_beside_large_ones(shots, noise):
    centres = 1 + torch.randn(4, 256)
    lost = [lost_shares(centres, *drawn(centres, torch.tensor(shots), noise), noise) for _ in range(10)]
    assert torch.stack(lost).mean(0).max() < 0.2


@pytest.mark.parametrize("frames", [2, 6])
def test_near_copies_do_not_make_new_photos_look_unknown(frames):
    centres, lost = 1 + torch.randn(4, 256), []
    for _ in range(10):
        scenes, targets = drawn(centres, 8)
        lost.append(lost_shares(centres, drawn(scenes, frames, 0.3)[0], targets.repeat_interleave(frames), 1.0))
    assert torch.stack(lost).mean() < 0.1


def test_two_bursts_a_class_get_the_limit_of_two_photos():
    head, centres = gp.create_head("protonet", 256), 1 + torch.randn(3, 256)
    scenes, targets = drawn(centres, 2)
    bursts = decide(head, drawn(scenes, 3, noise=0.05)[0], targets.repeat_interleave(3), folds=0)
    assert bursts.novelty.limit(0.05) == pytest.approx(decide(head, scenes, targets, 0).novelty.limit(0.05), rel=0.02)


def noise_photos(scenes, frames):
    """Three classes. Each scene is a picture of its own, and its frames differ very little."""
    random, photos = np.random.default_rng(0), []
    for colour in np.eye(3):
        for _ in range(scenes):
            scene = 60 * colour + np.kron(random.uniform(0, 190, (4, 4, 3)), np.ones((8, 8, 1)))
            photos += [(scene + random.uniform(0, 3, scene.shape)).astype("uint8") for _ in range(frames)]
    return photos, np.repeat(["a", "b", "c"], scenes * frames)


@pytest.mark.parametrize(
    ("scenes", "frames", "caution"),
    [(5, 1, None), (1, 5, "within 'a', 'b', 'c' are nearly the same"), (2, 3, "so few"), (2, 1, "so few")],
)
def test_the_report_says_when_reject_is_unreliable_and_a_file_keeps_the_limit(scenes, frames, caution, tmp_path):
    model = classifier().fit(*noise_photos(scenes, frames))
    model.save(tmp_path / "model.safetensors")
    loaded = gp.ImageClassifier.load(tmp_path / "model.safetensors")
    assert loaded._fitted.decision.novelty.limit(0.05) == model._fitted.decision.novelty.limit(0.05)
    assert caution in str(loaded.report_) if caution else loaded.report_.unknown.cautions == ()


def test_the_report_says_that_its_share_is_low_beside_one_large_class():
    photos, labels = noise_photos(6, 1)
    for rows in (slice(12), slice(4, 14)):
        report = classifier(reject=0.001).fit(photos[rows], labels[rows]).report_
        assert report.unknown.share < 1 and "probably higher" in str(report)
    assert "probably higher" not in str(classifier().fit(*labelled(["red", "blue"], 6)).report_), "it catches all"


def test_a_burst_of_one_far_photo_is_not_a_new_class():
    known, new = 2 * torch.randn(3, 64), 2 * torch.randn(1, 64)
    centres = F.normalize(drawn(known, 5)[0]).view(3, 5, -1).mean(1)
    for noise, groups in ((1.0, [list(range(30, 36))]), (0.1, [])):
        photos = F.normalize(torch.cat([drawn(known, 10)[0], drawn(new, 6, noise)[0]]))
        assert new_class_groups(photos, np.arange(36) >= 30, centres) == groups


def test_a_mislabelled_photo_does_not_turn_its_classmates_into_copies():
    support, targets = drawn(1 + torch.randn(3, 256), 6, noise=0.1)
    assert fit_process(gp.create_head("protonet", 256), support, targets.roll(1), 3, None).independent == 18 - 3


def test_a_class_that_is_added_with_one_photo_is_recognised():
    model = classifier(reject=0.05).fit(*labelled(count=10)).partial_fit(*labelled(["yellow"], 1))
    assert model.predict(labelled(["yellow"], 20, first=1)[0]).tolist().count("yellow") >= 15


def test_the_reports_share_follows_reject():
    model = classifier().fit(*labelled(count=5))
    assert (model.report_.unknown.photos, model.report_.unknown.rate) == (15, 0.05)
    assert classifier().fit(*labelled(count=1)).report_.unknown is None
    assert "With reject=0.3, about" in str(model.set_params(reject=0.3).report_)


def test_groups_are_the_far_and_tight_clusters():
    known, new = 2 * torch.randn(3, 64), 2 * torch.randn(2, 64)
    centres = F.normalize(known)
    photos = F.normalize(torch.cat([drawn(known, 10)[0], drawn(new, 6)[0], 2 * torch.randn(5, 64)]))
    is_far = np.arange(47) >= 30
    assert sorted(new_class_groups(photos, is_far, centres)) == [list(range(30, 36)), list(range(36, 42))]
    assert new_class_groups(photos, np.arange(47) % 6 == 0, centres) == [], "a few far photos in each cluster"
    assert new_class_groups(photos[:30], np.ones(30, bool), centres) == [], "they lie around the known classes"
    assert new_class_groups(photos[:1], is_far[-1:], centres) == []


def test_the_commands_give_distances_and_name_a_new_class(tmp_path, monkeypatch, gemd):
    monkeypatch.chdir(tmp_path)
    model = classifier().fit(*labelled(count=6))
    model.save("model.safetensors")
    class_folders(Path("inbox"), ["yellow"], 6)
    for seed in range(4):
        photo("red", 20 + seed).save(f"inbox/{seed}.png")

    for _ in range(2):  # the table may replace an earlier one
        assert gemd("predict", "model.safetensors", "inbox", "--distance", "--reject", "--out", "table.csv")[0] == 0
    rows = list(csv.DictReader(Path("table.csv").read_text().splitlines()))
    distances = [float(row["distance"]) for row in rows]
    assert distances == pytest.approx([answer.distance for answer in model.stream("inbox")], abs=1e-4)
    assert max(distances[:4]) < min(distances[4:]) and {row["label"] for row in rows[4:]} == {"none of these"}

    status, _, said = gemd("suggest", "model.safetensors", "inbox", "--count", 2)
    assert status == 0 and "6 photos may be a new class" in said and "inbox/0.png" not in said
    assert model.suggest(sorted(Path("inbox").glob("*.png"))).new_classes == []
    suggestions = pickle.loads(pickle.dumps(model.suggest("inbox", 2)))
    assert (len(suggestions), sorted(each.index for each in suggestions.new_classes[0])) == (2, list(range(4, 10)))
