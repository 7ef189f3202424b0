"""Decoding, the backbone, the head and the cache's writes overlap, with the results of doing them in turn."""

import contextvars
import sqlite3
import subprocess
import sys
import threading
from itertools import count, islice

import numpy as np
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
from tests.photo_helpers import tiny_backbone

FILES = [encoded(noise(seed, (16, 16))) for seed in range(120)]
PATIENCE = 20  # seconds; only a failing test waits so long


def photo(number, on_read=lambda number: None):
    return Photo(f"{number}.png", lambda: on_read(number) or FILES[number], thread_safe=True)


class Watched(nn.Conv2d):
    on_pass = None

    def forward(self, images):
        if Watched.on_pass:
            Watched.on_pass(images)
        return super().forward(images)


@pytest.fixture(autouse=True)
def _nobody_watches():
    yield
    Watched.on_pass = None


def embedder(on_pass=None, **options):
    backbone = gp.FewShotModel(Watched(3, 4, 3), "protonet", image_size=16).backbone
    built = Embedder(backbone, **{"batch_size": 2} | options)
    built.identity()
    Watched.on_pass = on_pass
    return built


def assert_threads_end(before):
    for thread in set(threading.enumerate()) - before:
        thread.join(PATIENCE)
        assert not thread.is_alive()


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
    before, read = set(threading.enumerate()), []
    batches = embedder(cache=MapCache()).map(dict, (photo(number % 120, read.append) for number in count()), [-1])
    assert len(list(islice(batches, 5))) == 5
    batches.close()
    assert 10 <= len(read) <= 2 * (5 + budgets.BATCHES_AHEAD)
    assert_threads_end(before)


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


def test_a_stream_that_is_dropped_in_one_of_its_own_threads_does_not_block():
    before, has_begun, was_dropped = set(threading.enumerate()), threading.Event(), threading.Event()

    def drop_as_the_collector_might(number):
        if number == 4:
            has_begun.wait(PATIENCE)
            streams.clear()
            was_dropped.set()

    streams = [iter(embedder().map(dict, [photo(number, drop_as_the_collector_might) for number in range(20)], [-1]))]
    next(streams[0])
    has_begun.set()
    assert was_dropped.wait(PATIENCE)
    assert_threads_end(before)


def test_closing_does_not_wait_for_a_slow_read():
    may_end, ended = threading.Event(), []
    slow = [photo(number, lambda number: ended.append(may_end.wait(PATIENCE))) for number in range(6)]
    embedder().map(dict, slow, [-1]).close()
    assert not ended
    may_end.set()


def test_hooks_the_profiler_and_context_variables_see_every_batch():
    variable, seen, photos = contextvars.ContextVar("variable"), [], list(map(photo, range(8)))
    variable.set("set")
    built = embedder(lambda _: seen.append(variable.get(None)))
    last_maps(built.map(dict, photos, [-1]))
    assert seen == ["set"] * 4
    with torch.autograd.profiler.profile() as profile:
        last_maps(built.map(dict, photos, [-1]))
    assert sum(event.name == "aten::conv2d" for event in profile.function_events) == 4
    passes = []
    network = next(module for module in built.backbone.modules() if isinstance(module, Watched))
    network.register_forward_hook(lambda *_: passes.append(threading.current_thread()))
    assert [len(passes) for _ in built.map(dict, photos, [-1])] == [1, 2, 3, 4]
    assert set(passes) == {threading.current_thread()}


def test_a_users_iterator_is_answered_before_it_goes_on(monkeypatch):
    monkeypatch.setattr("gemd_plugin.describing.embedder.images_per_batch", lambda *_: 1)
    colours = (255 * np.eye(3)).astype(np.uint8)
    classifier = gp.ImageClassifier(tiny_backbone(), "protonet", verbose=False)
    classifier.fit([np.tile(colour, (16, 16, 1)) for colour in colours], [0, 1, 2])

    def camera():
        frame = np.empty((16, 16, 3), np.uint8)
        for label in (2, 0, 1, 2):
            frame[:] = colours[label]
            yield frame
        raise ConnectionError

    answers = []
    with pytest.raises(ConnectionError):
        answers.extend(prediction.label for prediction in classifier.stream(camera()))
    assert answers == [2, 0, 1, 2]


def test_a_servers_thread_can_work_after_the_main_thread_has_ended():
    script = """
import threading
from gemd_plugin.maths.threads import thread_pool

def serve():
    threading.main_thread().join()
    print(thread_pool(2, cores=1).submit(abs, -7).result())

threading.Thread(target=serve).start()
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert run.stdout.strip() == "7", run.stderr
