"""Both papers' ablations on a frozen backbone, with paired intervals over the episodes of all datasets.

python -m benchmarks.ablations cub40 dtd10 cifar100
"""

import argparse
from functools import cache
from statistics import fmean

import gemd_plugin as gp
from benchmarks.measure import print_table
from gemd_plugin.evaluation.results import mean_and_interval

PLAIN_EMD = "deepemd:refine_steps=0"
DIVERGENCES = ("adm:dim=128", "gjsd:dim=128", "gjsd:dim=128,dual=true")

# (title, shots, the head that the others are compared with, the others)
STUDIES = [
    ("GEMD-T: dimension", 5, "gemd_t", [f"gemd_t:dim={dim}" for dim in (128, 256, 320)]),
    ("GEMD-M: dimension", 5, "gemd_m", [f"gemd_m:dim={dim}" for dim in (192, 256, 320)]),
    ("GEMD-T: Newton-Schulz steps", 5, "gemd_t", [f"gemd_t:iterations={steps}" for steps in (3, 7, 10, 15)]),
    ("GEMD-M: Newton-Schulz steps", 5, "gemd_m", [f"gemd_m:iterations={steps}" for steps in (3, 5, 15, "none")]),
    ("GEMD-T: U", 5, "gemd_t", ["gemd_t:rotation=classwise", "gemd_t:rotation=none"]),
    ("Solvers", 5, PLAIN_EMD, [f"{PLAIN_EMD},solver=ipot", f"{PLAIN_EMD},solver=exact", "gemd_m", "gemd_t"]),
    ("Divergences", 5, "gemd_m", [*DIVERGENCES, "gemd_t"]),
    ("Divergences with a tuned ridge", 5, "gemd_m", [f"{head},ridge=100" for head in DIVERGENCES]),
    ("Meta DeepBDC: dimension", 5, "deepbdc:dim=256", ["deepbdc:dim=64", "deepbdc:dim=128", "deepbdc", "protonet"]),
    ("STL DeepBDC: dimension", 5, "deepbdc_stl", ["deepbdc_stl:dim=64", "deepbdc_stl:dim=256", "rfs"]),
    *(
        ("Meta DeepBDC: similarity", shots, "deepbdc:dim=256", [f"deepbdc:dim=256,similarity={kind}" for kind in kinds])
        for shots, kinds in ((1, ("cosine", "euclidean")), (5, ("cosine", "inner")))
    ),
    *(
        (
            "STL DeepBDC: classifier",
            shots,
            "deepbdc_stl",
            [f"deepbdc_stl:classifier={kind}" for kind in ("svm", "softmax")],
        )
        for shots in (1, 5)
    ),
]


def main(data, episodes, image_size):
    @cache
    def run(head, shots, downsample=None):
        rows = gp.evaluate(
            data,
            head,
            image_size=image_size,
            downsample=downsample,
            images_per_class=20,
            protocol={"ways": 5, "shots": shots, "queries": 10},
            episodes=episodes,
            progress=False,
        )["results"]
        return [value for row in rows for value in row["accuracies"]]

    def row(label, result, base):
        gaps = [ours - theirs for ours, theirs in zip(result, base, strict=True)]
        difference = "" if result is base else "{:+.2f} ± {:.2f}".format(*mean_and_interval(gaps))
        return label, f"{fmean(result):.2f}", difference

    def rows():
        for title, shots, first, others in STUDIES:
            for head in (first, *others):
                study = f"{title}, {shots}-shot" if head == first else ""
                yield study, *row(f"`{head}`", run(head, shots), run(first, shots))
        for head in ("gemd_t", "gemd_m"):
            yield "Map size, 5-shot", *row(f"`{head} --downsample keep`", run(head, 5, "keep"), run(head, 5))

    print_table(("Study", "Head", "Accuracy", "Paired difference"), rows())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--episodes", type=int, default=30)
    parser.add_argument("--image-size", type=int, default=128)
    main(**vars(parser.parse_args()))
