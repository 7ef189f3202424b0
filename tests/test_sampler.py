import json
import math
import shutil
from collections import Counter
from functools import cache

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from gemd_plugin.data.episodes import EpisodeSampler, Protocol, default_protocol, share_shots, support_budget
from gemd_plugin.data.source import Hierarchy, ImageSet
from gemd_plugin.data.subset import limit_images
from gemd_plugin.errors import DataError
from gemd_plugin.plugins import open_dataset
from gemd_plugin.reporting.grid import META_DATASET

UPSTREAM_NAMES = {
    "num_ways": "ways",
    "num_support": "shots",
    "num_query": "queries",
    "max_ways_upper_bound": "max_ways",
    "max_support_set_size": "max_support",
    "max_support_size_contrib_per_class": "max_support_per_class",
    "min_examples_in_class": "min_class_size",
    "ignore_dag_ontology": "ignore_hierarchy",
}


class Sizes(ImageSet):
    def __init__(self, sizes, name="set", split="test", hierarchy=None):
        self.name, self.split, self.class_sizes, self.hierarchy = name, split, sizes, hierarchy
        self.class_names = [f"c{label}" for label in range(len(sizes))]

    def read(self, image):
        raise AssertionError("sampling reads no image")


def from_upstream(overrides):
    return Protocol(**{UPSTREAM_NAMES.get(name, name): value for name, value in overrides.items()})


@pytest.fixture(scope="module")
def upstream(shared):
    return json.loads((shared / "reference" / "meta-dataset" / "sampler_reference.json").read_text())


@pytest.fixture(scope="module")
def official(shared, upstream, tmp_path_factory):
    """Opens an official spec beside empty class files."""
    root = tmp_path_factory.mktemp("specs")
    for number in range(1623):
        (root / f"{number}.tfrecords").touch()
    mnist = upstream["about"]["constructed_specs"]["mnist"]
    typed = {"mnist": mnist, "cifar10": [1000] * 10, "cifar100": [100] * 100}

    @cache
    def open_spec(name, split="test"):
        if name in typed:
            return Sizes(typed[name], name)
        specs = shared / "reference" / "meta-dataset" / "specs" / "dataset_specs"
        shutil.copyfile(specs / f"{name}_dataset_spec.json", root / "dataset_spec.json")
        return open_dataset(root, split)

    return open_spec


def assert_same_statistics(images, protocol, expected, count):
    sampler, seen = EpisodeSampler(images, protocol, 0), {}
    for index in range(count):
        episode = sampler[index]
        shots, ways = Counter(episode.support_targets).values(), len(episode.classes)
        facts = {
            "ways": ways,
            "support_size": sum(shots),
            "shots_episode_mean": sum(shots) / ways,
            "shot_max_over_min": max(shots) / min(shots),
            "query_per_class": len(episode.query) // ways,
        }
        for name, value in facts.items():
            seen.setdefault(name, []).append(value)
    assert len(images.class_sizes) == expected["classes_in_split"]
    assert set(map(str, seen["ways"])) <= set(expected["ways_histogram"])
    assert set(map(str, seen["query_per_class"])) <= set(expected["query_histogram"])
    for name, values in seen.items():
        allowed = 4.5 * expected[name]["std"] * math.sqrt(1 / count + 1 / expected["episodes"]) + 1e-3
        assert np.mean(values) == pytest.approx(expected[name]["mean"], abs=allowed), name


@pytest.mark.parametrize("name", META_DATASET)
def test_episodes_agree_with_the_official_sampler(name, official, upstream):
    assert_same_statistics(official(name), Protocol(), upstream["datasets"][name], 800)


@pytest.mark.parametrize("mode", ["url_1shot", "url_5shot"])
def test_fixed_modes_agree_with_the_official_sampler(mode, official, upstream):
    for name, expected in upstream[mode]["datasets"].items():
        assert_same_statistics(official(name), from_upstream(upstream[mode]["config_override"]), expected, 500)


def test_exact_cases(upstream):
    assert upstream["exact_cases"]
    for case in upstream["exact_cases"]:
        sizes = case["class_sizes"]
        queries = Counter(EpisodeSampler(Sizes(sizes), Protocol(ways=len(sizes)))[0].query_targets)
        assert set(queries.values()) == {case["query"]}
        remaining = [size - case["query"] for size in sizes]
        assert support_budget(remaining, case["beta"], Protocol()) == case["budget"]
        assert share_shots(sizes, remaining, case["budget"], case["alpha"]) == case["shots"]


def test_error_cases(official, upstream):
    for case in upstream["error_cases"]:
        images, outcome = official(case["dataset"]), "ValueError at construction"
        try:
            sampler = EpisodeSampler(images, from_upstream(case["config_override"]))
            outcome = "ValueError at sampling"
            for index in range(500):
                sampler[index]
            outcome = "ok"
        except ValueError:
            pass
        # The official sampler refuses any least class size on Omniglot; ours, only one that excludes a class.
        harmless = case["dataset"] == "omniglot" and 0 < case["config_override"].get("min_examples_in_class", 0) <= 20
        assert outcome == ("ok" if harmless else case["outcome_within_500_episodes"]), case


def test_imagenet_nodes(official, upstream):
    for key, expected in upstream["imagenet_ontology"].items():
        images = official(*key.split("/"))
        groups = EpisodeSampler(images, Protocol())._groups
        assert [len(group) for group in groups] == expected["leaf_counts_in_wn_id_order"]
        assert len(set().union(*groups)) == expected["reachable_leaves"]
        assert len(images.class_sizes) == expected["leaves"]


@given(st.lists(st.integers(2, 300), min_size=5, max_size=60), st.integers(0, 2**40))
def test_support_and_query_are_distinct_images_of_their_targets_class(sizes, index):
    episode = EpisodeSampler(Sizes(sizes), Protocol())[index]
    images, targets = episode.support + episode.query, episode.support_targets + episode.query_targets
    assert len(set(images)) == len(images) and len(episode.support) <= 500
    assert all(0 <= image.position < sizes[image.label] for image in images)
    assert [image.label for image in images] == [episode.classes[target] for target in targets]
    for own in (episode.support_targets, episode.query_targets):
        assert list(own) == sorted(own) and set(own) == set(range(len(episode.classes)))


def test_an_episode_depends_on_seed_name_split_and_index_alone():
    def draw(seed=0, name="set", split="test", index=3):
        return EpisodeSampler(Sizes([50] * 20, name, split), Protocol(2, 1, 1), seed)[index]

    assert len({draw(), draw(), draw(seed=1), draw(name="b"), draw(split="train"), draw(index=4)}) == 5
    # Saved results are paired by seed, so the stream must be the same under every release and Python.
    assert draw().support + draw().query == ((0, 24), (13, 33), (0, 2), (13, 45))


@pytest.mark.parametrize("integer", [np.int64, np.uint8])
def test_numpy_numbers_draw_and_are_recorded_as_pythons_do(integer):
    def outcome(number, real):
        images = limit_images(Sizes([400] * 9), number(250), number(3))
        fixed = default_protocol(images, number(3), number(100), number(100), min_class_size=number(2))
        uneven = Protocol(shots=[number(1), number(4)], max_ways=number(7), ignore_hierarchy_probability=real(0.5))
        samplers = [EpisodeSampler(images, protocol, number(7)) for protocol in (fixed, uneven)]
        recorded = json.dumps([[sampler.seed, sampler.protocol.recorded()] for sampler in samplers])
        names = [images.image_name(image) for image in images.ids()]
        return recorded, names, [(sampler[number(2)], list(sampler.shapes(3))) for sampler in samplers]

    assert outcome(integer, np.float32) == outcome(int, float)


def test_images_come_from_the_whole_class():
    sampler = EpisodeSampler(Sizes([100_000] * 5), Protocol(5, 5, 5))
    for part in ("support", "query"):
        positions = [image.position for index in range(200) for image in getattr(sampler[index], part)]
        assert np.histogram(positions, 5, (0, 100_000))[0] == pytest.approx([1000] * 5, rel=0.12)


@pytest.mark.parametrize("probability", [0, 0.5, 1])
def test_the_hierarchy_is_ignored_as_often_as_asked(probability):
    images = Sizes([4] * 40, hierarchy=Hierarchy("bilevel", (tuple(range(20)), tuple(range(20, 40)))))
    sampler = EpisodeSampler(images, Protocol(min_ways=15, ignore_hierarchy_probability=probability))
    mixed = [min(classes := sampler[index].classes) < 20 <= max(classes) for index in range(300)]
    assert np.mean(mixed) == pytest.approx(probability, abs=0.1)


def test_a_range_of_shots_is_drawn_once_an_episode():
    sampler = EpisodeSampler(Sizes([9] * 5), Protocol(shots=[1, 3]))
    episodes = [sampler[index] for index in range(40)]
    assert {tuple(Counter(e.support_targets).values()) for e in episodes} == {(1,) * 5, (2,) * 5, (3,) * 5}
    assert {len(episode.query) for episode in episodes} == {5 * 6}


def test_a_small_class_is_named_with_its_count_and_a_remedy():
    with pytest.raises(DataError, match=r"'c2' of set .* has 7 images.* needs 20.*fewer shots"):
        EpisodeSampler(Sizes([30, 30, 7, 30, 30]), Protocol(5, 5, 15))[0]


def test_default_protocols():
    folder, records = Sizes([30] * 3), Sizes([30] * 9)
    records.official = True
    assert default_protocol(records) == default_protocol(folder, sampler="official") == Protocol()
    assert default_protocol(records, shots=5, sampler="official") == Protocol(shots=5)
    for fixed in (default_protocol(folder), default_protocol(records, shots=5)):
        assert (fixed.ways, fixed.shots, fixed.queries, fixed.ignore_hierarchy) == (5, 5, 15, True)
    assert len(EpisodeSampler(folder, default_protocol(folder, ways=3))[0].classes) == 3
    with pytest.raises(DataError, match="has 3 classes, but an episode needs 5"):
        EpisodeSampler(folder, default_protocol(folder))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"ways": 1}, "ways"),
        ({"shots": 0}, "shots"),
        ({"shots": (3, 2)}, "shots"),
        ({"queries": 1.5}, "queries"),
        ({"max_suport": 9}, "Did you mean 'max_support'"),
        ({"sampler": "oficial"}, "Did you mean 'official'"),
        ({"ignore_hierarchy_probability": 2}, "ignore_hierarchy_probability"),
        ({"min_log_weight": math.nan}, "log weights"),
    ],
)
def test_bad_options_are_named(options, named):
    with pytest.raises(ValueError, match=named):
        default_protocol(Sizes([9] * 9), **options)


def test_uneven_queries_follow_the_dirichlet_distribution_and_keep_their_total():
    sampler = EpisodeSampler(Sizes([500] * 5), Protocol(5, 1, 15, dirichlet=2))
    counts = np.array([np.bincount(sampler[index].query_targets, minlength=5) for index in range(400)])
    assert set(counts.sum(1)) == {75}
    assert np.std(counts / 75) == pytest.approx(np.sqrt(scipy.stats.dirichlet([2] * 5).var()[0]), rel=0.05)


@given(st.integers(0, 999), st.sampled_from([1e-3, 0.5, 2]))
def test_uneven_queries_never_ask_more_than_a_class_has(index, alpha):
    episode = EpisodeSampler(Sizes([6, 7, 30]), Protocol(3, 2, 4, min_ways=3, dirichlet=alpha))[index]
    assert len(episode.query) == 12 and len({*episode.support, *episode.query}) == 18


def test_a_least_class_size_that_excludes_nothing_leaves_alphabets_alone():
    images = Sizes([4] * 11 + [3], hierarchy=Hierarchy("bilevel", (tuple(range(6)), tuple(range(6, 12)))))
    assert EpisodeSampler(images, Protocol(min_class_size=3))[0] == EpisodeSampler(images, Protocol())[0]
    with pytest.raises(ValueError, match="alphabets"):
        EpisodeSampler(images, Protocol(min_class_size=4))
