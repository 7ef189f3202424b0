import csv
import json
import os
import shutil
import time
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

import gemd_plugin as gp
from gemd_plugin import plugins
from gemd_plugin.data.episodes import EpisodeSampler, default_protocol
from gemd_plugin.describing.disk_cache import DiskCache
from gemd_plugin.errors import DataError, ModelWarning, SpeedWarning
from gemd_plugin.evaluation import first_episodes, forecast
from gemd_plugin.evaluation.episodes import EpisodeLoop
from gemd_plugin.evaluation.journal import Journal
from gemd_plugin.evaluation.results import parse_results, read_results
from gemd_plugin.finetuning.settings import FineTuning
from tests.evaluation_helpers import COUNTS, Counting, clusters, evaluated, run, tinted_folders


class Nearest(gp.Classifier):
    """Nearest class mean, with a log of what it was given."""

    fits, batches, queries = [], [], []

    def __init__(self, room=99, most=99, pause=0.0):
        super().__init__()
        self.room, self.most, self.pause = room, most, pause
        self.fits.clear(), self.batches.clear(), self.queries.clear()

    def check_support(self, count, ways):
        if count > self.most:
            raise ValueError("too many to fit")

    def fit(self, support, targets, ways):
        self.fits.append((support, targets))
        time.sleep(self.pause)
        return {"means": torch.stack([support[targets == target].mean(0) for target in range(ways)])}

    def fit_batch(self, episodes):
        if len(episodes) > self.room:
            raise torch.OutOfMemoryError
        self.batches.append([len(episode.targets) for episode in episodes])
        return [self.fit(*episode) for episode in episodes]

    def score(self, state, query):
        self.queries.append(len(query))
        return -torch.cdist(query, state["means"])


def nearest(classifier=None, **abilities):
    return {"nearest": gp.Head(8, torch.nn.Flatten(), classifier or Nearest(), **abilities)}


@pytest.fixture
def folder(tmp_path):
    return tinted_folders(tmp_path / "data")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("head", ["gemd_t", "gemd_multi", "rfs", "deepemd:variant=grid,refine_steps=1"])
def test_equals_a_plain_loop_over_the_model(folder, head, device):
    images = gp.open_dataset(folder)
    sampler, model = (
        EpisodeSampler(images, default_protocol(images, **COUNTS), 0),
        gp.FewShotModel(Counting(), head, image_size=16),
    )
    expected = []
    for episode in map(sampler.__getitem__, range(5)):
        support, query = (
            torch.stack([model.preprocessing(images.load(i)) for i in ids]) for ids in (episode.support, episode.query)
        )
        logits = model.eval().fit_(support, episode.support_targets)(query)
        expected.append(100 * (logits.argmax(1) == torch.tensor(episode.query_targets)).double().mean().item())
    for _ in ("cold", "cached"):
        assert run(folder, head, episodes=5, device=device)[0][0] == pytest.approx(expected)


def test_each_image_passes_the_backbone_once_across_episodes_heads_and_runs(folder):
    assert run(folder, ["protonet", "rfs"], memory_gb=0)[1] == 20
    assert run(folder, ["deepbdc", "gemd_multi"], seed=1)[1] == 0
    assert run(folder, ["protonet", "gemd_multi"], cache=False)[1] == 20


def test_the_cache_is_never_stale(folder):
    run(folder)
    victim = folder / "b" / "0.png"
    stamp = victim.stat()
    Image.new("RGB", (16, 16), "red").save(victim)
    os.utime(victim, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert run(folder)[1] == 1
    assert run(folder, image_size=20)[1] == 20
    cropping = gp.create_backbone(Counting(), image_size=12)
    cropping.preprocessing = replace(cropping.preprocessing, resize="crop", crop_fraction=0.5)
    decoded = [run(folder, backbone=cropping, image_size=12, decoding=way) for way in ("backbone", "official")]
    assert decoded[0][0] != decoded[1][0] and decoded[0][1] == decoded[1][1] == 20
    assert decoded[1][0] == run(folder, image_size=12, cache=False)[0]
    retrained = Counting()
    retrained.second.bias.data += 1e-3
    assert run(folder, backbone=retrained)[1] == 20
    rewritten = Counting()
    rewritten.second.register_forward_hook(lambda _, __, maps: maps * 2)
    assert run(folder, backbone=rewritten)[1] == 20


def test_damaged_entries_are_recomputed_and_the_cache_clears(folder, gemd):
    expected, _ = run(folder)
    for number, path in enumerate(DiskCache().folder.glob("*/*")):
        content = path.read_bytes()
        path.write_bytes([b"", content[:50], content[:40] + bytes([content[40] ^ 1]) + content[41:]][number % 3])
    assert run(folder) == (expected, 20)
    assert "40 feature maps" in gemd("cache", "clear")[1]
    assert DiskCache().usage() == (0, 0)


def test_a_cache_that_is_too_small_says_which_flag_to_raise(folder):
    with pytest.warns(UserWarning, match=r"pass the backbone again.*--memory-gb"):
        run(folder, cache=False, memory_gb=1e-5, episodes=200)
    with pytest.warns(UserWarning) as caught:
        run(folder, disk_gb=2e-6, memory_gb=3e-6, episodes=200)
    said = " ".join(str(warning.message) for warning in caught)
    assert "Raise --disk-gb" in said and "are described again" in said


def test_an_unusable_cache_folder_only_warns(folder, monkeypatch):
    monkeypatch.setenv("GEMD_CACHE", str(folder / "b" / "0.png"))
    with pytest.warns(UserWarning, match="GEMD_CACHE"):
        assert run(folder, ["protonet", "rfs"])[1] == 20


def test_an_interrupted_run_goes_on_where_it_stopped(folder, tmp_path, monkeypatch):
    out, append, appended = tmp_path / "results.json", Journal.append, []
    out.write_text(older := '{"format_version": 1, "results": []}')

    def interrupted(journal, job, outcome):
        appended.append(outcome.index)
        if len(appended) == 8:
            raise KeyboardInterrupt
        append(journal, job, outcome)

    monkeypatch.setattr(Journal, "append", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(folder, out=out)
    assert out.read_text() == older
    with next(tmp_path.glob("*.partial/*")).open("a") as file:
        file.write('{"index": 7, "con')
    assert run(folder, out=out)[0] == run(folder)[0]
    assert appended == [*range(8), *range(7, 20)]
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.filterwarnings("ignore:resnet12 has no pretrained")
def test_the_command_writes_results_and_predictions(folder, tmp_path, gemd):
    out, answers = tmp_path / "new" / "results.json", tmp_path / "answers.csv"
    status, table, _ = gemd(
        *("eval", folder, "--head", "protonet", "gemd_t:dim=8", "--backbone", "resnet12", "--image-size", 16),
        *("--ways", 4, "--shots", 1, "--queries", 3, "--episodes", 4, "--out", out, "--predictions", answers),
    )
    rows = json.loads(out.read_bytes())["results"]
    assert status == 0 and f"{rows[1]['mean']:.2f}" in table and rows[1]["options"]["dim"] == 8
    assert rows[0]["ci95"] == pytest.approx(1.96 * np.std(rows[0]["accuracies"]) / 2)
    with answers.open(encoding="utf-8") as file:
        lines = [line for line in csv.DictReader(file) if line["head"] == "protonet"]
    assert 100 * np.mean([line["label"] == line["true_label"] for line in lines]) == pytest.approx(rows[0]["mean"])
    assert {line["true_label"] for line in lines} == {"'=cmd", "b", "c", "é"}
    assert all(line["path"].endswith(".png") for line in lines)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--shots", "9"], "has 5 images"),
        (["--ways", "9"], "fewer ways"),
        (["--episodes", "0"], "episodes"),
        (["--head", "gemd"], "Choose from"),
        (["--head", "rfs", "rfs"], "twice"),
        (["--head", "rfs:cc=1"], "Did you mean 'c'"),
        (["--device", "tpu"], "Unknown device"),
        (["--out", "."], "not a regular file"),
        (["--sampler-options", "max_way=3"], "max_ways"),
        (["--episode", "3"], "unrecognized"),
        (["--episodes", "1000000000"], "from 1 to 1000000"),
        (["--memory-gb", "1e300"], "below 1000000"),
        (["--shots", "x"], "invalid int"),
        (["--shots", "1", "1"], "twice"),
        (["--dirichlet", "0"], "dirichlet"),
        (["--views", "flip"], "mirror"),
        (["--tune"], "no validation classes"),
    ],
)
def test_bad_flags_get_one_clear_line(tmp_path, gemd, words, message):
    np.savez(tmp_path / "features.npz", *clusters(4, 5))
    common = ["--ways", 2, "--shots", 1, "--queries", 1]
    status, _, error = gemd("eval", tmp_path / "features.npz", *common, "--out", tmp_path / "r.json", *words)
    assert status and message in error and "Traceback" not in error


def test_a_corrupt_image_is_named(folder):
    (folder / "c" / "3.png").write_text("<html>404</html>")
    with pytest.raises(DataError, match=r"3\.png"):
        run(folder)


def results_with(**changes):
    return json.dumps({"format_version": 1, "results": [{"dataset": "a", "head": "b", "accuracies": [50]} | changes]})


def test_unknown_keys_are_passed_over_and_missing_ones_get_defaults():
    (result,) = parse_results(json.loads(results_with(remark="mine", split=None, options={"new": 1})), "r.json")
    assert (result.split, result.options, result.untrained_weights, result.tuning) == ("test", {"new": 1}, [], None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "no list of results"),
        (json.dumps({"format_version": 99, "results": []}), "Upgrade"),
        (json.dumps({"format_version": 1, "results": [{"head": "a"}]}), "result 1"),
        (results_with(accuracies=[50, 101]), r"r\.json.*each of accuracies must be a number from 0 to 100, not 101"),
        (results_with(accuracies=[]), "accuracies must not be empty"),
        (results_with(seed=True), "seed must be a whole number"),
        (results_with(tuning={"summary": 3}), "tuning.summary must be text"),
        (results_with(protocol={"way": 5}), "Did you mean 'ways'"),
        (results_with(protocol=[5]), "protocol must be a mapping"),
        (results_with(checkpoint={"training_data": "cub"}), "training_data must be a list"),
    ],
)
def test_damaged_results_are_refused(tmp_path, content, message):
    (tmp_path / "r.json").write_text(content)
    with pytest.raises(DataError, match=message):
        read_results(tmp_path / "r.json")


def test_real_birds_are_told_apart(real_images):
    options = {"protocol": {"ways": 5, "shots": 1, "queries": 2}, "episodes": 3, "image_size": 128}
    rows = gp.evaluate(real_images("cub40"), ["gemd_t", "gemd_multi"], progress=False, **options)["results"]
    assert all(row["mean"] > 60 for row in rows)


def test_a_checkpoint_meets_omniglot_in_the_colours_that_it_was_trained_on(folder, tmp_path, gemd):
    for alphabet in ("images_background/Greek", "images_background/Tagalog", "images_evaluation/Keble"):
        shutil.copytree(folder, tmp_path / "omniglot" / alphabet)
    assert gemd("convert", tmp_path / "omniglot", tmp_path / "records" / "omniglot", "--lossless")[0] == 0
    model = gp.FewShotModel(gp.create_backbone("resnet12", widths=(4, 4, 8, 8), image_size=16), "protonet")
    gp.save_checkpoint(model, tmp_path / "model.safetensors", {"omniglot_strokes": "black"})
    score = partial(gp.evaluate, checkpoint=tmp_path / "model.safetensors", protocol=COUNTS, episodes=8, progress=False)
    expected = score(tmp_path / "omniglot")["results"][0]["accuracies"]
    with pytest.warns(UserWarning, match="negatives"):
        assert score(tmp_path / "records" / "omniglot")["results"][0]["accuracies"] == expected


def test_a_mended_image_costs_only_the_episodes_that_met_a_change(folder, tmp_path, capsys):
    out, images = tmp_path / "results.json", gp.open_dataset(folder)
    sampler = EpisodeSampler(images, default_protocol(images, **COUNTS))
    met = [{images.image_name(image) for image in (*own.support, *own.query)} for own in (sampler[0], sampler[1])]
    late, early = folder / min(met[1] - met[0]), folder / min(met[0])
    late.write_text("<html>")
    with pytest.raises(DataError):
        run(folder, out=out)
    Image.new("RGB", (16, 16), "red").save(late)
    shutil.copytree(tmp_path / "results.json.partial", tmp_path / "kept")
    assert run(folder, out=out, progress="notes")[0] == run(folder)[0]
    assert "resuming after 1 of 20 episodes\n" in capsys.readouterr().err and not list(tmp_path.glob("*.partial"))
    (tmp_path / "kept").rename(tmp_path / "results.json.partial")
    Image.new("RGB", (16, 16), "blue").save(early)
    assert run(folder, out=out, progress="notes")[0] == run(folder)[0]
    assert "after 0 of 20 episodes; 1 more had finished, but their images have changed" in capsys.readouterr().err


def test_an_interruption_shows_the_finished_rows_and_the_report_reads_them(tmp_path, gemd, monkeypatch):
    np.savez(tmp_path / "features.npz", *clusters())
    out, append, count = tmp_path / "r.json", Journal.append, iter(range(99))

    def interrupted(*arguments):
        if next(count) == 7:
            raise KeyboardInterrupt
        append(*arguments)

    monkeypatch.setattr(Journal, "append", interrupted)
    command = ["eval", tmp_path / "features.npz", "--head", "protonet", "rfs", "--queries", 2, "--episodes", 5]
    status, table, said = gemd(*command, "--out", out)
    assert status == 130 and "protonet" in table and "rfs" not in table and "same command resumes" in said
    for path in (out, f"{out}.partial"):
        status, report, said = gemd("report", path)
        assert status == 0 and table.split()[-4] in report and "unfinished" in said
    assert gemd(*command, "--out", out)[0] == 0 and [row.head for row in read_results(out)] == ["protonet", "rfs"]


def test_another_head_under_the_same_label_does_not_resume(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Journal, "discard", lambda journal: None)
    for room, fits in ((9, 20), (9, 0), (8, 20)):
        run(folder, nearest(Nearest(room)), out=tmp_path / "r.json")
        assert len(Nearest.fits) == fits


def test_no_output_replaces_an_input_or_another_kind_of_file(tmp_path, gemd):
    np.savez(data := tmp_path / "features.npz", *clusters())
    (notes := tmp_path / "notes.json").write_text("{}")
    before, out = data.read_bytes(), tmp_path / "r.json"
    for flags in (
        ["--out", data],
        ["--out", notes],
        ["--out", out, "--predictions", out],
        ["--out", out, "--predictions", notes],
    ):
        assert gemd("eval", data, "--queries", 1, "--episodes", 1, *flags)[0] == 1
    assert data.read_bytes() == before and notes.read_text() == "{}" and not out.exists()


def test_several_protocols_in_one_run_equal_their_own_runs(tmp_path, gemd):
    np.savez(data := tmp_path / "features.npz", *clusters())
    common = ["--head", "protonet", "--queries", 3, "--episodes", 6, "--out", out := tmp_path / "r.json"]
    status, table, said = gemd("eval", *common, "--dirichlet", "even", 2, "--shots", 1, 5, data)
    assert status == 0 and "features 1-shot" in table and "Dirichlet(2)" in table and "6 classes, 48 images" in said
    together = [row.accuracies for row in read_results(out)]
    for place, flags in enumerate([[1], [5], [1, "--dirichlet", 2], [5, "--dirichlet", 2]]):
        assert gemd("eval", data, *common, "--shots", *flags)[0] == 0
        assert [row.accuracies for row in read_results(out)] == [together[place]]
    assert together[0] != together[2]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_ragged_episodes_are_gathered_and_memory_running_out_changes_nothing(folder, device):
    options = {"protocol": {"sampler": "official", "min_ways": 2}, "device": device}
    alone, _ = run(folder, nearest(), **options)
    assert max(map(len, Nearest.batches)) == 1
    assert run(folder, nearest(batches=True), **options)[0] == alone
    assert len(Nearest.batches[-1]) >= 19 and len(set(Nearest.batches[-1])) > 2
    assert run(folder, nearest(Nearest(room=5), batches=True), **options)[0] == alone


def test_fewer_episodes_are_described_at_once_after_memory_ran_out(folder, monkeypatch):
    monkeypatch.setattr("gemd_plugin.budgets.MAX_EPISODES_PER_BATCH", 8)
    sizes, begin = [], EpisodeLoop._begin
    monkeypatch.setattr(EpisodeLoop, "_begin", lambda loop, indices: sizes.append(len(indices)) or begin(loop, indices))
    run(folder, nearest(Nearest(room=2), batches=True), episodes=40)
    assert max(sizes) == 8 and max(sizes[-6:]) == 2


@pytest.mark.parametrize("finetune", [None, "all:steps=1"])
def test_a_transductive_head_gets_each_episodes_queries_whole_and_is_marked(folder, finetune):
    (row,) = evaluated(folder, nearest(transductive=True), episodes=2, batch_size=2, finetune=finetune)
    assert row["transductive"] is True and Nearest.queries[-1] == 6


def test_views_join_the_support_and_the_row_says_so(folder):
    (row,) = evaluated(folder, nearest(), episodes=1, views=["mirror"])
    ((support, targets),) = Nearest.fits
    images, model = gp.open_dataset(folder), gp.FewShotModel(Counting(), nearest()["nearest"], image_size=16)
    episode = EpisodeSampler(images, default_protocol(images, **COUNTS))[0]
    pixels = torch.stack([model.preprocessing(images.load(image)) for image in episode.support])
    torch.testing.assert_close(support, model.describe(torch.cat([pixels, pixels.flip(3)])))
    assert targets.tolist() == [0, 0, 1, 1, 2, 2] * 2 and (row["head"], row["views"]) == (
        "nearest+views:mirror",
        ["mirror"],
    )


def test_a_heads_limit_is_met_before_any_image_is_embedded(folder):
    for options in ({"views": "mirror"}, {"protocol": {"ways": 3, "shots": (1, 3), "queries": 1}}):
        with pytest.raises(ValueError, match="too many"):
            run(folder, {"first": gp.create_head("protonet", 8)} | nearest(Nearest(most=6)), **options)
        assert Counting.seen == 0


def test_two_torch_datasets_of_one_type_are_told_apart():
    sets = [TensorDataset(torch.rand(15, 3, 16, 16), torch.arange(15) % 3) for _ in range(2)]
    rows = evaluated(sets, episodes=3)
    assert [row["dataset"] for row in rows] == ["TensorDataset", "TensorDataset 2"]
    assert rows[0]["accuracies"] == run(sets[0], episodes=3)[0][0]


def test_the_callers_generators_are_untouched(folder, monkeypatch):
    class Drawing(Nearest):
        def score(self, state, query):
            return super().score(state, query) + torch.rand(())

    heads, seeded = nearest(Drawing()), []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeded.append)
    before = torch.get_rng_state()
    run(folder, heads, episodes=1), run(folder, "gemd_t:dim=4,reduction=conv_bn", episodes=1)
    assert torch.equal(torch.get_rng_state(), before) and not seeded


def test_copies_are_warned_of_and_counted(folder):
    assert evaluated(folder)[0]["copied_queries"] == 0
    for number in range(1, 5):
        shutil.copy(folder / "b" / "0.png", folder / "b" / f"{number}.png")
    with pytest.warns(UserWarning, match="b/0.png and b/1.png.*support and query"):
        (row,) = evaluated(folder, protocol=COUNTS | {"ways": 4})
    assert row["copied_queries"] == 2 * 20


def test_sets_that_share_their_first_images_and_sizes_are_not_paired(tmp_path):
    results = []
    for seed in (0, 1, 1):
        root = tinted_folders(tmp_path / str(len(results)) / "data", "abc", seed=seed, suffix=".bmp")
        for name in "abc":
            Image.new("RGB", (16, 16), (ord(name), 0, 0)).save(root / name / "0.bmp")
        results += parse_results({"format_version": 1, "results": evaluated(root, episodes=2 + len(results))}, "run")
    assert not results[0].same_episodes(results[1]) and results[1].same_episodes(results[2])


def test_a_long_run_says_so_before_its_quick_heads_have_run(folder, recwarn, monkeypatch):
    run(folder, nearest(), episodes=3, progress="notes")
    assert not recwarn.list

    class Costly(Nearest):
        """Each fit moves the clock on by an hour."""

        def fit(self, support, targets, ways):
            skipped.append(3600)
            return super().fit(support, targets, ways)

    skipped, clock = [], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(skipped))
    heads = {"quick": gp.create_head("protonet", 8), "slow": nearest(Costly(), shortcuts=["steps=0"])["nearest"]}
    heads["slow"].name = "slow"
    with pytest.raises(SpeedWarning, match=r"about 30.0 hours.* in slow.*--episodes.*--head slow:steps=0"):
        warnings.simplefilter("error")
        run(folder, heads, episodes=30, progress="notes")
    assert len(Nearest.fits) == 1


@pytest.mark.parametrize("batches", [False, True])
def test_the_timed_episodes_count_and_are_batched_alike_however_long_they_take(folder, monkeypatch, batches):
    expected, _ = run(folder, nearest(batches=batches), episodes=4, progress="notes")
    sizes = list(Nearest.batches)
    monkeypatch.setattr(forecast, "LONG_SECONDS", 0.05)
    with pytest.warns(UserWarning, match="This run will take about"):
        assert run(folder, nearest(Nearest(pause=0.02), batches=batches), episodes=4, progress="notes")[0] == expected
    assert len(Nearest.fits) == 4 and Nearest.batches == sizes


def test_a_slow_first_episode_is_announced_while_it_runs(folder, monkeypatch, recwarn):
    class Waiting(Nearest):
        def fit(self, support, targets, ways):
            deadline = time.monotonic() + 30
            while not recwarn.list and time.monotonic() < deadline:
                time.sleep(0.01)
            raise KeyboardInterrupt

    monkeypatch.setattr(forecast, "PATIENCE_SECONDS", 0.1)
    with pytest.raises(KeyboardInterrupt):
        run(folder, nearest(Waiting()), episodes=6000, progress="notes")
    assert "at least 10 minutes, much of it in nearest" in str(recwarn.pop(SpeedWarning).message)


def test_a_head_that_is_quick_in_batches_is_not_called_slow(folder, recwarn, monkeypatch):
    class SlowToStart(Nearest):
        def fit_batch(self, episodes):
            skipped.append(first_episodes._RELIABLE_SECONDS / 2)
            return super().fit_batch(episodes)

    skipped, clock = [], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(skipped))
    run(folder, nearest(SlowToStart(), batches=True), episodes=200, progress="notes")
    assert not recwarn.list


def test_a_cpu_takes_few_episodes_at_once_if_descriptions_are_matrices(tmp_path):
    class Patches(Nearest):
        def fit(self, support, targets, ways):
            return super().fit(support.flatten(1), targets, ways)

        def score(self, state, query):
            return super().score(state, query.flatten(1))

    np.savez(tmp_path / "maps.npz", *clusters(5, 20, (640, 5, 5)))
    head = gp.Head(640, torch.nn.Flatten(2), Patches(), batches=True)
    gp.evaluate(tmp_path / "maps.npz", {"patches": head}, episodes=3, progress=False, device="cpu")
    assert [len(batch) for batch in Nearest.batches] == [1, 1, 1]


def test_untrained_weights_are_recorded_and_warned_of_once_for_each_head(tmp_path):
    for name in ("first", "second"):
        features, labels = clusters(8, 6, (12, 2, 2))
        np.savez(tmp_path / f"{name}.npz", features=features, labels=labels, split=np.where(labels < 4, "val", "test"))
    heads = ["covnet:reduction=conv_bn", "gemd_t:dim=4,reduction=conv_bn,steps=2", "protonet"]
    protocols = [COUNTS, COUNTS | {"shots": 1}]
    options = {"protocol": protocols, "episodes": 1, "tune": {"trials": 3, "episodes": 2}, "progress": False}
    with pytest.warns(ModelWarning) as caught:
        gp.evaluate(sorted(tmp_path.glob("*.npz")), heads, out=tmp_path / "r.json", **options)
    said = [str(warning.message) for warning in caught if "untrained" in str(warning.message)]
    assert len(said) == 2 and heads[1] in said[0] and heads[0] in said[1]  # covnet has weights once tuning picks a dim
    rows = json.loads((tmp_path / "r.json").read_bytes())["results"]
    for row, result in zip(rows, read_results(tmp_path / "r.json"), strict=True):
        trains_a_reduction = row["head"] != "protonet" and row["options"]["dim"] is not None
        assert row["untrained_weights"] == result.untrained_weights == ["reduction.0.weight"] * trains_a_reduction


def test_a_checkpoint_serves_other_heads_without_the_plugin_of_its_head(folder, tmp_path, gemd):
    backbone, path = gp.create_backbone("resnet12", widths=(4, 8), image_size=16), tmp_path / "model.safetensors"
    records = tmp_path / "records" / "data"
    assert gemd("convert", folder, records)[0] == 0
    command = ["eval", records, "--split", "all", "--checkpoint", path, "--out", tmp_path / "r.json", "--episodes", 3]
    command += ["--ways", 3, "--shots", 1, "--queries", 1]
    with pytest.MonkeyPatch.context() as patch:
        stranger = {"a test": lambda in_channels: gp.Head(in_channels, torch.nn.Flatten(), Nearest())}
        patch.setitem(plugins._registry().heads, "stranger", stranger)
        gp.save_checkpoint(gp.FewShotModel(backbone, "stranger"), path)
        assert gemd(*command, "--head", "protonet")[0] == 0
    (expected,) = read_results(tmp_path / "r.json")
    assert gemd(*command, "--head", "protonet")[0] == 0
    (result,) = read_results(tmp_path / "r.json")
    assert (result.accuracies, result.preprocessing) == (expected.accuracies, expected.preprocessing)
    status, _, said = gemd(*command)
    assert status == 1 and "'stranger', which is not installed" in said and "--head" in said


def test_a_broken_link_that_no_episode_draws_does_not_stop_the_run(folder):
    (folder / "b" / "9.png").symlink_to(folder / "nowhere.png")
    counts = {"ways": 2, "shots": 1, "queries": 1}
    run(folder, nearest(), protocol=counts, episodes=1)
    assert len(Nearest.fits) == 1
    with pytest.raises(DataError, match=r"9\.png"):  # now an episode draws it
        run(folder, nearest(), protocol=counts, episodes=100)


def test_numpys_scalars_give_the_results_of_pythons(folder, tmp_path):
    def results(whole, real, flag):
        backbone = gp.create_backbone("resnet12", widths=(4, 8), image_size=whole(16))
        for parameter in backbone.parameters():
            parameter.data.copy_(torch.arange(parameter.numel()).sin().view_as(parameter))
        protocol = {"ways": whole(3), "shots": (whole(1), whole(2)), "queries": whole(1), "ignore_hierarchy": flag(1)}
        returned = gp.evaluate(
            folder,
            {"rfs": gp.create_head("rfs", 8, c=real(0.5))},
            backbone,
            protocol=protocol,
            finetune=[None, FineTuning("all", steps=whole(1), lr=real(0.5))],
            **{"episodes": whole(2), "seed": whole(7), "images_per_class": whole(4), "image_size": whole(16)},
            out=tmp_path / "r.json",
            progress=False,
        )
        stored = json.loads((tmp_path / "r.json").read_bytes())
        assert json.loads(json.dumps(returned)) == stored
        return stored["settings"], [row | {"seconds_per_episode": 0} for row in stored["results"]]

    assert json.dumps(results(np.int64, np.float32, np.bool_)) == json.dumps(results(int, float, bool))


def test_the_columns_of_a_table_can_be_named(folder, tmp_path, gemd):
    rows = [f"{path.parent.name}/{path.name},{path.parent.name},n{path.stem}" for path in folder.glob("[bc]/*")]
    (table := folder / "labels.csv").write_text("\n".join(["file,label,number", *rows]), encoding="utf-8")
    protocol = {"ways": 5, "shots": 1, "queries": 1}
    assert evaluated(table, protocol=protocol, episodes=1, image_column=1, label_column="number")
    words = ["--label-column", "number", "--shots", 1, "--queries", 1, "--episodes", 1, "--head", "protonet"]
    words += ["--backbone", "resnet12", "--image-size", 16, "--out", tmp_path / "r.json"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ModelWarning)
        status, _, said = gemd("eval", table, *words)
    assert status == 0 and "5 classes" in said


def test_a_protocol_that_is_no_mapping_is_refused():
    with pytest.raises(ValueError, match="protocol must be a mapping"):
        gp.evaluate("digits", protocol="dirichlet")


@pytest.mark.parametrize("width", [5, 8])
def test_a_head_given_as_a_module_reads_what_it_would_by_name(width):
    layers = [torch.nn.Conv2d(3, 8, 3), torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten(), torch.nn.Linear(32, width)]
    settings = {"backbone": torch.nn.Sequential(*layers), "image_size": 8, "episodes": 3, "progress": False}
    (named,) = gp.evaluate("digits", "protonet", **settings)["results"]
    (given,) = gp.evaluate("digits", {"mine": gp.create_head("protonet", width)}, **settings)["results"]
    assert given["accuracies"] == named["accuracies"]
