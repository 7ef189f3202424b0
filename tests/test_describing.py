import threading
from itertools import count, islice

import pytest
import torch
from torch import nn

import gemd_plugin as gp
from gemd_plugin.budgets import Batcher, images_per_batch
from gemd_plugin.data.photo import Photo
from gemd_plugin.describing.cache import MapCache
from gemd_plugin.describing.describer import describe
from gemd_plugin.describing.disk_cache import DiskCache
from gemd_plugin.describing.embedder import Embedder
from gemd_plugin.describing.views import VIEWS, viewed
from gemd_plugin.errors import GemdError
from gemd_plugin.files import digest
from tests.data_helpers import encoded, noise

FILES = [encoded(noise(seed, (16, 16))) for seed in range(5)]
PHOTOS = [Photo(f"{place}.png", lambda content=content: content) for place, content in enumerate(FILES)]


class Network(nn.Module):
    """Its `ceiling` is too high for the probing pattern to meet, so only the attribute tells two apart."""

    def __init__(self, ceiling=9.0):
        super().__init__()
        self.ceiling = ceiling

    def forward(self, images):
        return torch.where(images.mean((1, 2, 3), keepdim=True).abs() > 0.004, images.clamp_max(self.ceiling), images)


class Corner(nn.Module):
    def __init__(self, side):
        super().__init__()
        self.side = side

    def forward(self, images):
        return torch.stack([images[..., : self.side, : self.side], images[..., -self.side :, -self.side :]], 1)


def model(network=None, views=None):
    built = gp.FewShotModel(network or Network(), "protonet", image_size=16)
    built.head.views = views
    return built


def described(model, photos=PHOTOS, **options):
    return torch.cat([batch.descriptions for batch in describe(model, photos, **options)])


def test_a_stream_equals_the_model_and_names_what_it_cannot_read():
    built = model()
    photos = [*PHOTOS[:2], Photo("broken.png", lambda: b"<html>"), *PHOTOS[2:]]
    batches = list(describe(built, photos, batch_size=2))
    readings = [reading for batch in batches for reading in batch.readings]
    assert [reading.key for reading in readings if reading.key] == [digest(file) for file in FILES]
    assert "broken.png" in str(readings[2].fault)
    expected = built.describe(torch.stack([built.preprocessing(photo.load()) for photo in PHOTOS]))
    torch.testing.assert_close(torch.cat([batch.descriptions for batch in batches]), expected)
    endless = (PHOTOS[place % 5] for place in count())
    assert len(list(islice(describe(built, endless, batch_size=2), 3))) == 3


def with_hook(factor):
    network = Network()
    network.register_forward_hook(lambda _, __, maps: torch.where(maps.mean() > 0.004, maps * factor, maps))
    return model(network)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda: model(views=Corner(4)), lambda: model(views=Corner(9))),
        (lambda: model(Network(9.0)), lambda: model(Network(0.0))),
        (lambda: with_hook(1), lambda: with_hook(2)),
    ],
    ids=["views", "attribute", "hook"],
)
def test_whatever_shapes_the_maps_is_in_their_key(first, second):
    photos = [Photo("light", lambda: noise(0).point(lambda value: value // 2 + 128))]
    before = described(first(), photos, cache=MapCache())
    held = DiskCache().usage()
    assert torch.equal(described(first(), photos, cache=MapCache()), before) and DiskCache().usage() == held
    after = described(second(), photos, cache=MapCache())
    assert torch.equal(after, described(second(), photos)) and not torch.equal(after, before)


def test_what_cannot_be_seen_is_not_kept_on_disk():
    locked, noisy = Network(), Network()
    locked.lock = threading.Lock()
    noisy.register_forward_hook(lambda _, __, maps: maps + torch.rand(()))
    for network in (locked, noisy):
        with pytest.warns(UserWarning, match="not kept on disk"):
            described(model(network), cache=MapCache())
    assert DiskCache().usage() == (0, 0)


def test_the_key_is_that_of_the_bytes_that_were_decoded():
    versions = iter(FILES)
    (batch,) = describe(model(), [Photo("changing", lambda: next(versions))], cache=MapCache())
    assert batch.readings[0].key == digest(FILES[0])
    assert torch.equal(described(model(), cache=MapCache()), described(model()))


def test_a_batch_of_cached_and_new_photos_keeps_its_order():
    described(model(), PHOTOS[1::2], cache=MapCache())
    assert torch.equal(described(model(), cache=MapCache()), described(model()))


def test_a_callers_autocast_does_not_reach_the_cache():
    built = model(nn.Conv2d(3, 4, 3))
    with torch.autocast("cpu", torch.bfloat16):
        inside = described(built, cache=MapCache())
    assert torch.equal(inside, described(built))


def test_views_are_cached_apart_and_move_the_picture():
    pixels = torch.rand(3, 16, 16)
    torch.testing.assert_close(viewed(pixels, VIEWS["mirror"][0]), pixels.flip(2))
    torch.testing.assert_close(viewed(pixels, VIEWS["shift"][-1])[:, :-1, :-1], pixels[:, 1:, 1:])
    embedder = Embedder(model().backbone, cache=MapCache())

    def last_stage(photos):
        return torch.cat([maps[-1] for _, maps in embedder.map(dict, photos, [-1])])

    plain = last_stage(PHOTOS)
    mirrored = last_stage([photo._replace(view=VIEWS["mirror"][0]) for photo in PHOTOS])
    torch.testing.assert_close(mirrored, plain.flip(3))


def test_batches_halve_when_memory_runs_out():
    def work(batch, room=3):
        if len(batch) > room:
            raise torch.OutOfMemoryError
        return batch

    batches = Batcher(16)
    assert list(batches.map(work, range(7))) == [[0, 1, 2], [3, 4, 5], [6]] and batches.size == 3
    with pytest.raises(GemdError, match="One image does not fit"):
        list(batches.map(lambda batch: work(batch, 0), range(7)))


@pytest.mark.cuda
def test_a_batch_follows_the_free_memory(monkeypatch):
    sizes = []
    for free_gb in (2, 8):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device, free_gb=free_gb: (free_gb * 2**30, 2**35))
        sizes.append(images_per_batch(torch.device("cuda"), 84))
    assert 0 < 3 * sizes[0] < sizes[1]


def test_the_disk_bound_holds_for_two_writers_and_keeps_the_newest():
    limit = 30_000

    def write(writer):
        cache = DiskCache(limit / 2**30)
        for number in range(90):
            cache.put(digest(writer, number), bytes([number % 256]) * 1000)
            cache.put(digest(number), b"both")

    writers = [threading.Thread(target=write, args=(writer,)) for writer in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        for writer in writers:
            action(writer)
    cache = DiskCache()
    assert limit / 2 < cache.usage()[1] < 1.15 * limit
    assert cache.get(digest(89)) == b"both" and cache.get(digest(0, 0)) is None


def test_short_runs_share_one_listing_of_the_disk_cache_and_keep_its_bound(monkeypatch):
    listings, files = [], DiskCache._files
    monkeypatch.setattr(DiskCache, "_files", lambda cache: listings.append(1) or files(cache))
    for run in range(300):
        DiskCache(100_000 / 2**30).put(digest(run), bytes(996))
    assert len(listings) == 30 and 90_000 <= DiskCache().usage()[1] <= 100_000
    DiskCache(20_000 / 2**30).put(digest("a lower limit"), bytes(996))
    assert DiskCache().usage()[1] <= 20_000
