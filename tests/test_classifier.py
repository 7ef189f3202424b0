import io
import pickle
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from torch import nn

import gemd_plugin as gp
from gemd_plugin.classifier import gallery, partitions
from gemd_plugin.classifier.decision import decide
from gemd_plugin.classifier.estimator import fitted_state
from gemd_plugin.classifier.gallery import PhotoEntry
from gemd_plugin.classifier.novelty import fit_familiarity
from gemd_plugin.classifier.partitions import fold_numbers, shard_masks
from gemd_plugin.classifier.report import fit_report
from gemd_plugin.errors import DataError, SpeedWarning
from gemd_plugin.heads.prototypes import StructuredLayer
from gemd_plugin.plugins import head_abilities
from gemd_plugin.storage.tensor_files import read_tensor_file, write_tensor_file
from tests.photo_helpers import class_folders, classifier, count_embedded, labelled, photo, tiny_backbone

NEW, TRUTH = labelled(count=2, first=50)
QUICK = {"metaoptnet": "metaoptnet:steps=20", "baseline_pp": "baseline_pp:steps=20"}
QUICK |= {"gemd_t": "gemd_t:steps=60", "deepemd": "deepemd:refine_steps=1"}


@pytest.fixture(scope="module")
def fitted():
    return classifier().fit(*labelled())


def test_folders_paths_pictures_and_bytes_give_one_classifier(fitted, tmp_path):
    folder = class_folders(tmp_path)
    paths = sorted(folder.glob("*/*.png"), reverse=True)
    names = np.array([path.parent.name for path in paths])
    for data in ((folder,), (paths, names), ((path.read_bytes() for path in paths), list(names))):
        other = classifier().fit(*data)
        assert other.classes_.tolist() == ["blue", "green", "red"]
        np.testing.assert_allclose(other.predict_proba(NEW), fitted.predict_proba(NEW), atol=0.02)
    assert fitted.predict(NEW).tolist() == TRUTH
    assert fitted.predict(str(paths[0])).tolist() == ["red"]
    assert fitted.predict(folder).tolist() == sorted(names)
    assert fitted.predict_proba([]).shape == (0, 3)
    assert fitted.score(folder) == 1
    assert fitted.score(NEW, ["red"] * 6, sample_weight=[1, 1, 1, 1, 2, 2]) == 0.5


@pytest.mark.parametrize("head", gp.list_heads())
def test_every_head_fits_from_one_photo_grows_and_reloads(head, tmp_path):
    if head_abilities(head).transductive:
        with pytest.raises(ValueError, match=f"{head} is transductive"):
            classifier(head).fit(*labelled(count=1))
        return
    model = classifier(QUICK.get(head, head)).fit(*labelled(count=1))
    assert model.report_.interval is None
    assert model.predict_proba(NEW).max(1).min() > 0.5
    model.partial_fit(*labelled(count=1, first=1)).set_params(reject=0.1).save(tmp_path / "model")
    loaded = gp.ImageClassifier.load(tmp_path / "model")
    photos = [*NEW, photo("yellow")]
    np.testing.assert_array_equal(loaded.predict_proba(photos), model.predict_proba(photos))
    assert loaded.predict(photos).tolist() == model.predict(photos).tolist()
    assert loaded.report_ == model.report_
    assert loaded.set_params(reject=None).score(NEW, TRUTH) == 1


def test_it_works_inside_scikit_learn(fitted):
    pictures, names = labelled()
    numbers = [{"blue": 30, "green": -2, "red": 7}[name] for name in names]
    grid = {"head": ["protonet", "rfs"], "folds": np.array([0])}
    search = GridSearchCV(classifier(), grid, cv=2, scoring="neg_log_loss").fit(pictures, numbers)
    assert search.best_score_ > -0.2
    assert search.classes_.tolist() == [-2, 7, 30]
    assert search.predict(NEW).tolist() == [30, 30, -2, -2, 7, 7]
    with pytest.raises(NotFittedError, match="fit"):
        clone(fitted).predict(NEW)
    assert pickle.loads(pickle.dumps(fitted)).predict(NEW).tolist() == TRUTH


def test_numpy_scalars_among_the_settings_are_stored_as_numbers(tmp_path):
    head = gp.create_head("protonet", 16, scale=np.float32(2))
    settings = {"image_size": np.int64(24), "crop": np.True_, "reject": np.float32(0.25), "folds": np.int32(2)}
    model = classifier(head, **settings).fit(*labelled(count=2))
    model.save(tmp_path / "model")
    loaded = gp.ImageClassifier.load(tmp_path / "model")
    values = [*(getattr(loaded, name) for name in settings), loaded.model_.head.options["scale"]]
    assert [(value, type(value)) for value in values] == [(24, int), (True, bool), (0.25, float), (2, int), (2, float)]
    assert loaded.predict(NEW).tolist() == model.predict(NEW).tolist()


def test_the_users_modules_are_left_alone_and_reload(tmp_path):
    network, head = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8)), gp.create_head("rfs", 8)
    with torch.device("meta"):  # a tensor made without its input's device would fail here
        model = gp.ImageClassifier(network, head, reject=0.05, verbose=False).fit(*labelled())
        expected = model.predict_proba(NEW)
    assert network.training and not network[1].num_batches_tracked and not hasattr(head, "classes_")
    model.save(tmp_path / "model")
    with pytest.raises(DataError, match="module of your own"):
        gp.ImageClassifier.load(tmp_path / "model")
    fresh = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8))
    loaded = gp.ImageClassifier.load(tmp_path / "model", backbone=fresh)
    np.testing.assert_array_equal(loaded.predict_proba(NEW), expected)


def test_adding_embeds_only_what_is_new_and_equals_one_fit(fitted, tmp_path):
    classifier().fit(*labelled(("green", "red"), 2)).save(tmp_path / "model")
    model = gp.ImageClassifier.load(tmp_path / "model", verbose=False)
    embedded = count_embedded(model)
    pictures, names = labelled()
    model.partial_fit(pictures[:-4] + pictures[-2:], names[:-4] + names[-2:])
    assert sum(embedded) == 12 - 4
    np.testing.assert_allclose(model.predict_proba(NEW), fitted.predict_proba(NEW), atol=1e-4)


def test_a_mislabelled_photo_is_named_and_can_be_moved(tmp_path, capsys):
    folder = class_folders(tmp_path, count=5)
    stray = (folder / "red" / "0.png").rename(folder / "blue" / "stray.png")
    model = classifier(verbose=True).fit(folder)
    assert model.report_.suspects[0][:3] == (str(stray), "blue", "red")
    printed = capsys.readouterr().out
    assert "68% to 100%" in printed and "14 of 15" in printed and f"{stray}: labelled blue" in printed
    stray.rename(folder / "red" / "0.png")
    with pytest.warns(UserWarning, match="another label"):
        model.partial_fit(folder)
    assert (model.report_.photos, model.report_.accuracy, model.report_.suspects) == (15, 1, ())


def test_copies_do_not_inflate_the_accuracy():
    pictures, names = labelled(count=1)
    with pytest.warns(UserWarning, match="repeat another"):
        assert classifier().fit(pictures * 3, names * 3).report_.tested == 0


@pytest.mark.parametrize("head", ["gemd_multi", "gemd_t", "gemd_m", "deepbdc", "rfs"])
@pytest.mark.parametrize("count", [1, 2])
def test_classes_of_the_same_photos_are_equally_likely(head, count, tmp_path):
    pictures = labelled(count=1)[0][:count]
    with pytest.warns(UserWarning, match="two labels"):
        twins = classifier(QUICK.get(head, head)).fit(pictures * 2, ["a"] * count + ["b"] * count)
    twins.save(tmp_path / "twins.safetensors")
    for model in (twins, gp.ImageClassifier.load(tmp_path / "twins.safetensors", backbone=tiny_backbone())):
        np.testing.assert_allclose(model.predict_proba(NEW), 0.5, atol=1e-6)


def test_cross_validation_is_at_chance_on_meaningless_labels():
    pictures, _ = labelled(["red"], 60)
    model = classifier().fit(pictures, [place % 3 for place in range(60)])
    assert model.score(pictures, [place % 3 for place in range(60)]) > 0.8
    assert model.report_.interval[0] < 1 / 3 < model.report_.interval[1]
    assert model.predict_proba(labelled(["red"], 20, 100)[0]).max(1).mean() < 0.55


def test_the_interval_is_the_exact_binomial_one():
    entries = [PhotoEntry(0, "", str(place)) for place in range(10)] + [PhotoEntry(1, "", "alone")]
    report = fit_report(entries, [0, 1], torch.tensor([[0.9, 0.1]] * 10 + [[torch.nan] * 2]))
    assert report.interval == pytest.approx((0.025**0.1, 1))
    assert "69% to 100%" in str(report) and "leaves out 1 class" in str(report)


@given(st.lists(st.integers(1, 12), min_size=2, max_size=6), st.integers(2, 7))
def test_every_fold_keeps_every_class(sizes, folds):
    targets = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    numbers = fold_numbers(targets, folds)
    assert (numbers < 0).tolist() == [sizes[target] == 1 for target in targets]
    for fold in range(int(numbers.max()) + 1):
        assert (numbers == fold).any() and len(targets[numbers != fold].unique()) == len(sizes)
    assert numbers.max() < folds


def test_a_slow_structured_layer_is_trained_once(monkeypatch):
    calls, train = [], StructuredLayer.take_steps_
    monkeypatch.setattr(StructuredLayer, "take_steps_", lambda *given: calls.append(1) or train(*given))
    assert classifier("gemd_m").fit(*labelled()).report_.tested == 12
    assert len(calls) == 1


def gaussian_classes(centres, count):
    targets = torch.arange(len(centres)).repeat_interleave(count)
    return centres[targets] + torch.randn(len(targets), centres.shape[1]), targets


@pytest.mark.parametrize("separation", [1.0, 2.5])
def test_probabilities_approach_the_true_posterior(separation):
    centres, head = separation * torch.eye(4), gp.create_head("protonet", 4, scale=1e4)
    support, targets = gaussian_classes(centres, 150)
    decision = decide(head, support, targets, folds=5)
    query, _ = gaussian_classes(centres, 250)
    posterior = (-torch.cdist(query, support.view(4, 150, 4).mean(1)).square() / 2).softmax(1)
    assert (decision.probabilities(head, query) - posterior).abs().mean() < 0.02


@given(st.floats(-6, 6), st.integers(1, 4))
def test_probabilities_do_not_depend_on_the_scale_of_the_logits(exponent, shots):
    torch.manual_seed(shots)
    (support, targets), (query, _) = (gaussian_classes(2 * torch.eye(3), count) for count in (shots, 5))
    heads = [gp.create_head("protonet", 3, scale=scale) for scale in (1.0, 10.0**exponent)]
    plain, scaled = (decide(head, support, targets, 5).probabilities(head, query) for head in heads)
    torch.testing.assert_close(scaled, plain, atol=1e-4, rtol=0)


def test_known_distances_leave_each_photo_out():
    vectors, targets = torch.randn(7, 5), torch.tensor([0, 1, 1, 2, 2, 2, 1])
    cosines = torch.cosine_similarity(vectors[:, None], vectors, dim=2)
    expected = [
        1 - max(cosines[i, (targets == k) & (torch.arange(7) != i)].mean() for k in range(3)) for i in range(1, 7)
    ]
    found = fit_familiarity(gp.create_head("protonet", 5), vectors, targets, 3).known
    torch.testing.assert_close(found.float(), torch.tensor(sorted(expected)))


@pytest.mark.parametrize(("shots", "rate"), [(4, 0.05), (20, 0.05), (20, 0.2)])
def test_rejection_loses_the_share_that_was_asked_for(shots, rate):
    centres, head, lost, kept = 5 * torch.eye(64)[:5], gp.create_head("protonet", 64), [], []
    for _ in range(40):
        familiarity = fit_familiarity(head, *gaussian_classes(centres[:4], shots), 4)
        beyond = familiarity.distances(head, gaussian_classes(centres, 50)[0]) > familiarity.limit(rate)
        lost.append(beyond[:200].float().mean())
        kept.append(1 - beyond[200:].float().mean())
    assert 0.4 * rate < np.mean(lost) < 1.3 * rate
    assert np.mean(kept) < 0.25


def test_one_photo_per_class_is_enough_to_reject_another_subject():
    subjects = torch.eye(256)
    centres, head = 16 * (subjects[0] + subjects[1:4]), gp.create_head("protonet", 256)
    familiarity = fit_familiarity(head, *gaussian_classes(centres, 1), 3)
    known, foreign = (gaussian_classes(near, 50)[0] for near in (centres, 22 * subjects[9:10]))
    limit = familiarity.limit(0.05)
    assert familiarity.distances(head, known).max() < limit < familiarity.distances(head, foreign).min()


def test_none_of_these():
    model = classifier().fit(*labelled(count=8))
    stranger = Image.fromarray(np.kron(np.indices((8, 8)).sum(0) % 2, np.full((5, 5), 255)).astype(np.uint8))
    assert model.predict(stranger)[0] in model.classes_
    model.set_params(reject=0.01)
    assert model.predict([stranger, *NEW]).tolist() == [None, *TRUTH]
    assert model.score([stranger, stranger], ["board", "red"]) == 0.5


def test_streaming_reads_no_further_than_a_batch(fitted):
    read = []

    def endless():
        while True:
            read.append(1)
            yield b"junk" if len(read) == 2 else NEW[0]

    stream = fitted.stream(endless())
    first, second, third = next(stream), next(stream), next(stream)
    assert (first.label, second.label, third.label) == ("blue", None, "blue")
    assert "Photo 1 is damaged" in str(second.error)
    assert len(read) <= 256
    with pytest.raises(DataError, match="Photo 1 is damaged"):
        fitted.predict([NEW[0], b"junk"])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((NEW,), "one sub-folder per class"),
        ((NEW, TRUTH[1:]), "6 photo.s. and 5 label"),
        (([], []), "0 photo"),
        ((NEW, ["a"] * 6), "at least two classes"),
        ((NEW, ["a", 1] * 3), "mix strings and numbers"),
        ((NEW, [None, "a"] * 3), "not None"),
        ((NEW, [float("nan"), 1] * 3), "finite"),
        ((NEW, [0.5, 1.5] * 3), "continuous"),
        ((np.full((2, 8, 8, 3), -1.0), [0, 1]), "normalisation"),
        ((np.zeros((6, 64)), TRUTH), "holds no photos"),
        (([NEW[0], float("nan")], [0, 1]), "Photo 1 is nan"),
        (([io.StringIO("a"), NEW[0]], [0, 1]), '"rb"'),
        (([b"junk", NEW[0], b"more"], [0, 1, 2]), "(?s)2 photos cannot be read.*Photo 0.*Photo 2"),
        (("absent",), "absent does not exist"),
    ],
)
def test_bad_data_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        classifier().fit(*data)


@pytest.mark.parametrize("setting", [{"reject": 5}, {"reject": True}, {"folds": 1}, {"checkpoint": "also"}])
def test_bad_settings_are_refused(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        classifier(**setting).fit(NEW, TRUTH)


def test_a_failed_addition_loses_nothing():
    model = classifier().fit(*labelled(count=2))
    before, cut = model.predict_proba(NEW), io.BytesIO()
    NEW[0].save(cut, "PNG")
    for data in (([photo("yellow"), cut.getvalue()[:200]], ["yellow"] * 2), ([photo("yellow")], [3])):
        with pytest.raises(ValueError, match=r"damaged|mix"):
            model.partial_fit(*data)
    np.testing.assert_array_equal(model.predict_proba(NEW), before)


def test_damaged_newer_and_other_files_are_refused(fitted, tmp_path):
    path = tmp_path / "model.safetensors"
    fitted.save(path)
    whole = path.read_bytes()
    tensors, description = read_tensor_file(path, "classifier", 3)
    faults = [
        (lambda: path.write_bytes(whole[:-9]), "cut short"),
        (lambda: path.write_bytes(whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]), "checksum"),
        (lambda: write_tensor_file(path, "classifier", 4, tensors, description), "Upgrade"),
        (lambda: write_tensor_file(path, "classifier", 1, tensors, description | {"photos": []}), "Fit it again"),
        (lambda: path.unlink() or gp.save_checkpoint(fitted.model_, path), "holds a checkpoint"),
    ]
    for spoil, message in faults:
        spoil()
        with pytest.raises(DataError, match=f"model.safetensors.*{message}"):
            gp.ImageClassifier.load(path)


def test_a_subject_at_the_edge_of_a_wide_frame_counts():
    def frame(colour, seed):
        picture = Image.new("RGB", (160, 90), "grey")
        picture.paste(photo(colour, seed, (32, 90)), (0, 0))
        return picture

    new = [frame(colour, 9) for colour in TRUTH]
    data = [frame(colour, seed) for colour in ("blue", "green", "red") for seed in range(2)], TRUTH
    backbone = tiny_backbone()
    backbone.preprocessing = replace(backbone.preprocessing, resize="crop")
    whole, cropped = (gp.ImageClassifier(backbone, crop=crop, verbose=False).fit(*data) for crop in (False, True))
    assert whole.predict(new).tolist() == TRUTH
    assert len(set(cropped.predict(new))) == 1
    assert backbone.preprocessing.resize == "crop"


def test_more_photos_of_one_class_do_it_no_harm():
    centres, head = 2.5 * torch.eye(64)[:2] + 1, gp.create_head("gemd_multi", 64)

    def described(count):
        vectors, targets = gaussian_classes(centres, count)
        return head.describe(vectors[:, :, None, None] + torch.randn(len(vectors), 64, 3, 3)), targets

    (query, truth), right = described(100), {2: [], 40: []}
    for _ in range(5):
        support, targets = described(40)
        for shots, found in right.items():
            rows = [0, 1, *range(40, 40 + shots)]
            answers = decide(head, support[rows], targets[rows], 5).probabilities(head, query).argmax(1)
            found.append((answers == truth).float().mean())
    assert np.mean(right[40]) > np.mean(right[2])


@given(st.lists(st.integers(1, 60), min_size=2, max_size=8), st.integers(5, 40))
def test_shards_use_and_test_every_photo(sizes, limit):
    targets = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    with mock.patch.object(partitions, "SHARD_PHOTOS", limit):
        masks = shard_masks(targets)
    assert masks.any(0).all()
    assert masks.all(0).tolist() == [sizes[target] == 1 for target in targets]
    assert all(len(targets[mask].unique()) == len(sizes) for mask in masks)
    assert masks.sum(1).max() <= 2 * limit + len(sizes)


def test_shards_come_close_to_one_fit_and_stay_calibrated(monkeypatch):
    centres, head = 2 * torch.eye(4), gp.create_head("rfs", 4)
    (support, targets), (query, truth) = gaussian_classes(centres, 100), gaussian_classes(centres, 250)
    whole = decide(head, support, targets, 5).probabilities(head, query)
    monkeypatch.setattr(partitions, "SHARD_PHOTOS", 80)
    with mock.patch.object(head, "fit", wraps=head.fit) as fit:
        sharded = decide(head, support, targets, 5)
    confidence, answers = sharded.probabilities(head, query).max(1)
    assert [len(call.args[0]) for call in fit.call_args_list] == [80] * 5
    assert (answers == whole.argmax(1)).float().mean() > 0.97
    assert float(confidence.mean()) == pytest.approx(float((answers == truth).float().mean()), abs=0.04)
    assert not sharded.held_out.isnan().any()


def test_a_large_gallery_takes_half_the_memory_and_answers_alike(fitted, monkeypatch, tmp_path):
    monkeypatch.setattr(gallery, "_COMPACT_BYTES", 0)
    classifier().fit(*labelled(count=3)).save(tmp_path / "model")
    compact = gp.ImageClassifier.load(tmp_path / "model", verbose=False).partial_fit(*labelled(count=1, first=3))
    assert 2 * fitted_state(compact).gallery.descriptions.nbytes == fitted_state(fitted).gallery.descriptions.nbytes
    np.testing.assert_allclose(compact.predict_proba(NEW), fitted.predict_proba(NEW), atol=0.01)


def test_a_heads_limit_is_met_before_any_photo_is_embedded():
    head = gp.create_head("protonet", 16)
    limited = mock.patch.object(type(head.classifier), "check_support", side_effect=ValueError("too many"))
    with limited, pytest.raises(ValueError, match="too many"):
        classifier(head).fit([b"junk", b"more"], [0, 1])


def test_an_unlabelled_pool_is_stored_and_serves_every_later_fit(tmp_path):
    pool, names = labelled(count=4, first=10)
    model = classifier().fit(*labelled(count=1), unlabelled=pool)
    alone = classifier().fit(*labelled(count=1))
    assert not torch.allclose(model.model_.head.state_["weight"], alone.model_.head.state_["weight"])
    assert model.predict(NEW).tolist() == TRUTH and "12 unlabelled" in str(model.report_)
    model.save(tmp_path / "model")
    loaded = gp.ImageClassifier.load(tmp_path / "model", verbose=False)
    np.testing.assert_array_equal(loaded.predict_proba(NEW), model.predict_proba(NEW))

    embedded = count_embedded(loaded)
    loaded.partial_fit(pool[:1], names[:1]).remove(pool[1:3])
    assert (embedded, loaded.report_.photos, loaded.report_.unlabelled) == ([], 4, 9)
    pictures, labels = labelled(count=1)
    afresh = classifier().fit([*pictures, pool[0]], [*labels, names[0]], unlabelled=pool[3:])
    np.testing.assert_allclose(loaded.predict_proba(NEW), afresh.predict_proba(NEW), atol=1e-4)
    with pytest.raises(ValueError, match="protonet makes no use of unlabelled"):
        classifier("protonet").fit(pictures, labels, unlabelled=pool)


def test_many_classes_warn_of_the_size_before_any_photo_is_embedded():
    photos = [number.to_bytes(2, "little") for number in range(2000)]  # none of them can be decoded
    wide = gp.ImageClassifier(
        torch.nn.Conv2d(3, 512, 8, 8), "gemd_t:dim=512,rotation=none", image_size=16, verbose=False
    )
    with pytest.warns(SpeedWarning, match="With 2,000 classes.*about 3.2 GB.*rfs"), pytest.raises(DataError):
        wide.fit(photos, range(2000))
