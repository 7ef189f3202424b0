"""Decoding, the backbone, the head and the cache's writes overlap, with the results of doing them in turn."""

import sqlite3
import threading
from itertools import count, islice

import pytest
import torch
from torch import nn

import gemd_plugin as gp
from gemd_plugin import budgets
from gemd_plugin.data.photo import Photo
from gemd_plugin.describing import overlap
from gemd_plugin.describing.cache import MapCache
from gemd_plugin.describing.disk_cache import DiskCache
from gemd_plugin.describing.embedder import Embedder
from gemd_plugin.errors import SpeedWarning
from gemd_plugin.evaluation import recorder
from tests.data_helpers import encoded, noise

FILES = [encoded(noise(seed, (16, 16))) for seed in range(120)]
PATIENCE = 20  # seconds; only a failing test waits so long


def photo(number, on_read=lambda number: None):
    return Photo(f"{number}.png", lambda: on_read(number) or FILES[number], thread_safe=True)


def embedder(on_pass=lambda images: None, **options):
    network = nn.Conv2d(3, 4, 3)
    backbone = gp.FewShotModel(network, "protonet", image_size=16).backbone
    built = Embedder(backbone, **{"batch_size": 2} | options)
    built.identity()
    network.register_forward_pre_hook(lambda _, inputs: on_pass(inputs[0]))
    return built


def last_maps(batches):
    return torch.cat([maps[-1] for _, maps in batches if maps is not None])


class Noise(gp.ImageSet):
    name, split = "noise", "test"
    class_names, class_sizes = list("abcdef"), [20] * 6
    thread_safe = True

    def read(self, image):
        return FILES[20 * image.label + image.position]


def evaluate(images, **options):
    torch.manual_seed(0)
    backbone = gp.create_backbone("resnet12", widths=(4, 8), image_size=16)
    settings = {"protocol": {"ways": 3, "shots": 2, "queries": 2}, "episodes": 12, "batch_size": 3, "cache": False}
    return gp.evaluate(images, "rfs", backbone, device="cpu", progress=False, **settings | options)["results"][0]


def test_all_four_stages_are_at_work_at_one_moment(monkeypatch):
    """The head has batch 0, the writers batch 1, the backbone batch 2, and the decoders batch 3."""
    meeting, passes, writes, results = threading.Barrier(4, timeout=PATIENCE), count(), count(), count()

    def meet_if(condition):
        if condition:
            meeting.wait()

    built = embedder(lambda _: meet_if(next(passes) == 2), cache=MapCache(), batch_size=1)
    put = DiskCache.put
    monkeypatch.setattr(MapCache, "put", lambda cache, batch, put=MapCache.put, **how: put(cache, batch[:1], **how))
    monkeypatch.setattr(DiskCache, "put", lambda *arguments: meet_if(next(writes) == 1) or put(*arguments))
    monkeypatch.setattr(overlap, "core_count", lambda: 8)
    photos = [photo(number, lambda number: meet_if(number == 3)) for number in range(6)]
    assert len(list(built.map(lambda _: meet_if(next(results) == 0), photos, [-1], ahead=3))) == 6


def test_only_a_few_batches_are_read_ahead_and_closing_ends_the_threads():
    before, read = threading.active_count(), []
    batches = embedder(cache=MapCache()).map(dict, (photo(number % 120, read.append) for number in count()), [-1])
    assert len(list(islice(batches, 5))) == 5
    batches.close()
    assert 10 <= len(read) <= 2 * (5 + budgets.BATCHES_AHEAD)
    assert threading.active_count() <= before


def test_a_copy_in_the_next_batch_does_not_pass_the_backbone_again():
    sizes = []
    built = embedder(lambda images: sizes.append(len(images)), cache=MapCache())
    maps = last_maps(built.map(dict, map(photo, [0, 1, 1, 2, 2, 0]), [-1]))
    assert sizes == [2, 1] and torch.equal(maps[[1, 3, 0]], maps[[2, 4, 5]])
    assert DiskCache().usage()[0] >= 3


@pytest.mark.parametrize("where", ["backbone", "head"])
def test_running_out_of_memory_changes_no_result(where):
    def limit(stage, rows):
        if stage == where and len(rows) > 2:
            raise torch.OutOfMemoryError

    photos = [*map(photo, range(4)), Photo("broken.png", lambda: b"?"), *map(photo, range(4, 30))]
    built = embedder(lambda images: limit("backbone", images), batch_size=8)
    batches = list(built.map(lambda maps: limit("head", maps[-1]) or maps, photos, [-1]))
    assert [reading.photo for readings, _ in batches for reading in readings] == photos
    expected = last_maps(Embedder(built.backbone, batch_size=1).map(dict, photos, [-1]))
    torch.testing.assert_close(last_maps(batches), expected)


def test_an_error_of_the_backbone_reaches_the_caller_after_the_earlier_batches():
    passes = count()
    batches = iter(embedder(lambda _: (1 / (2 - next(passes)), None)[1]).map(dict, map(photo, range(20)), [-1]))
    assert len(list(islice(batches, 2))) == 2
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_a_full_disk_warns_once_and_the_maps_stay_in_memory(monkeypatch):
    def full(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr("gemd_plugin.describing.disk_cache._write", full)
    sizes = []
    built = embedder(lambda images: sizes.append(len(images)), cache=MapCache(), batch_size=8)
    with pytest.warns(SpeedWarning, match="without the disk cache") as caught:
        first, second = (last_maps(built.map(dict, map(photo, range(24)), [-1])) for _ in range(2))
    assert len(caught) == 1 and sum(sizes) == 24 and torch.equal(first, second)


def test_a_users_set_is_read_in_the_callers_thread():
    class Database(Noise):
        thread_safe = gp.ImageSet.thread_safe
        connection = sqlite3.connect(":memory:")  # it refuses other threads

        def read(self, image):
            return self.connection.execute("select ?", [super().read(image)]).fetchone()[0]

    assert evaluate(Database())["mean"] == evaluate(Noise())["mean"]
    Database.connection.close()


def test_an_evaluation_gives_the_same_answers_and_times_only_undisturbed_episodes(monkeypatch):
    monkeypatch.setattr(budgets, "MAX_EPISODES_PER_BATCH", 2)
    episodes, add_row = [], recorder.Recorder.add_row
    monkeypatch.setattr(recorder.Recorder, "add_row", lambda *given: episodes.append(given[2]) or add_row(*given))
    row = evaluate(Noise())
    monkeypatch.setattr(overlap, "_has_torch_mode", lambda: True)  # the backbone then stays in this thread
    evaluate(Noise())
    overlapped, in_turn = ([(each.predicted, each.probabilities) for each in run] for run in episodes)
    assert overlapped == in_turn
    alone = [each.seconds for each in episodes[0] if not each.overlapped]
    assert 0 < len(alone) < 12 and row["seconds_per_episode"] == pytest.approx(sum(alone) / len(alone))
