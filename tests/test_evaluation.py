import csv
import json
import os
import shutil
import threading
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import gemd_plugin as gp
from gemd_plugin.data.episodes import EpisodeSampler, default_protocol
from gemd_plugin.errors import DataError
from gemd_plugin.evaluation.disk_cache import DiskCache
from gemd_plugin.evaluation.journal import Journal
from gemd_plugin.evaluation.results import read_results
from gemd_plugin.files import digest

COUNTS = {"ways": 3, "shots": 2, "queries": 2}


class Counting(nn.Module):
    """Two stages, and a count of the real images seen: the probes come one at a time, before any batch."""

    seen = 0

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Conv2d(3, 6, 3, 2), nn.Conv2d(6, 8, 3, 2)

    def forward(self, images):
        if images.abs().sum() and images.flatten()[1] != torch.tensor(1.0).sin():
            Counting.seen += len(images)
        early = self.first(images).relu()
        return [early, self.second(early).relu()]


@pytest.fixture
def folder(tmp_path):
    rng = np.random.default_rng(0)
    for name in ("=cmd", "b", "c", "é"):
        (tmp_path / "data" / name).mkdir(parents=True)
        colour = rng.integers(0, 12, 3)
        for number in range(5):
            pixels = colour + rng.integers(0, 240, (16, 16, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "data" / name / f"{number}.png")
    return tmp_path / "data"


def run(folder, heads="protonet", backbone=None, **options):
    """The accuracies of each head, and the number of images that passed the backbone."""
    Counting.seen = 0
    options = {"protocol": COUNTS, "episodes": 20, "image_size": 16, "progress": False, "device": "cpu"} | options
    results = gp.evaluate(folder, heads, backbone or Counting(), **options)
    return [row["accuracies"] for row in results["results"]], Counting.seen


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
    assert run(folder, decoding="official")[1] == 0  # this backbone's own is the same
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


def test_the_disk_bound_holds_for_two_writers_and_keeps_the_newest():
    limit = 100_000

    def write(writer):
        cache = DiskCache(limit / 2**30)
        for number in range(300):
            cache.put(digest(writer, number), bytes([number % 256]) * 1000)
            cache.put(digest(number), b"both")

    writers = [threading.Thread(target=write, args=(writer,)) for writer in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        for writer in writers:
            action(writer)
    cache = DiskCache()
    assert limit / 2 < cache.usage()[1] < 1.15 * limit
    assert cache.get(digest(299)) == b"both" and cache.get(digest(0, 0)) is None


def test_an_unusable_cache_folder_only_warns(folder, monkeypatch):
    monkeypatch.setenv("GEMD_CACHE", str(folder / "b" / "0.png"))
    with pytest.warns(UserWarning, match="GEMD_CACHE"):
        assert run(folder, ["protonet", "rfs"])[1] == 20


def test_an_interrupted_run_goes_on_where_it_stopped(folder, tmp_path, monkeypatch):
    out, append, appended = tmp_path / "results.json", Journal.append, []
    out.write_text("older results")

    def interrupted(journal, job, outcome):
        appended.append(outcome.index)
        if len(appended) == 8:
            raise KeyboardInterrupt
        append(journal, job, outcome)

    monkeypatch.setattr(Journal, "append", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(folder, out=out)
    assert out.read_text() == "older results"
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
    rows = read_results(out)["results"]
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
    ],
)
def test_bad_flags_get_one_clear_line(folder, tmp_path, gemd, words, message):
    common = ["--backbone", "resnet12", "--image-size", 16, "--ways", 2, "--shots", 1, "--queries", 1]
    status, _, error = gemd("eval", folder, *common, "--out", tmp_path / "r.json", *words)
    assert status and message in error and "Traceback" not in error


def test_a_corrupt_image_is_named(folder):
    (folder / "c" / "3.png").write_text("<html>404</html>")
    with pytest.raises(DataError, match=r"3\.png"):
        run(folder)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "no list of results"),
        (json.dumps({"format_version": 99, "results": []}), "Upgrade"),
        (json.dumps({"format_version": 1, "results": [{"head": "a"}]}), "result 1"),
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
