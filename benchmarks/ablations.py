"""Both papers' ablations, on the narrow ResNet-12 and the datasets of benchmarks/rankings.py.

    OMP_NUM_THREADS=1 python -m benchmarks.ablations omniglot quickdraw cifar_fs

A setting that changes the pre-training gets a network of its own. No network is distilled or meta-trained. Every head
chooses the options that are not typed here on validation classes. Networks and results stay in --folder, so the same
command resumes. To use more cores, first run one process for each dataset.
"""

import argparse
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import gemd_plugin as gp
from benchmarks.measure import gain, print_table
from benchmarks.rankings import PROTOCOLS, Study
from gemd_plugin.evaluation.results import read_results
from gemd_plugin.files import digest

SHOTS = (1, 5)
EPISODES, TUNING_EPISODES = 300, 50
NETWORKS: dict[str, tuple[str, dict[str, Any]]] = {  # a method of rankings.py, and what changes in its pre-training
    **{f"gemd-{dim}": ("gemd-t", {"head": f"gemd_t:dim={dim}"}) for dim in (16, 32, 64, 128)},
    **{f"gemd-{count}-steps": ("gemd-t", {"head": f"gemd_t:dim=64,iterations={count}"}) for count in (3, 10)},
    "gemd-2x2": ("gemd-t", {"backbone_options": {"widths": [16, 32, 64, 128], "downsample": "keep"}}),
    **{f"bdc-{dim}": ("deepbdc-stl", {"head": f"deepbdc_stl:dim={dim}"}) for dim in (32, 64, 128)},
}
GEMD_M = "gemd_m:refine_steps=0,iterations="
DEEPEMD = "deepemd:refine_steps=0,solver="


class Setting(NamedTuple):
    head: str
    network: str = "gemd-64"


# In each ablation, the other settings are compared with the first.
ABLATIONS: dict[str, dict[object, Setting]] = {
    "GEMD-T's channels": {dim: Setting("gemd_t", f"gemd-{dim}") for dim in (64, 16, 32, 128)},
    "GEMD-M's channels": {dim: Setting(f"{GEMD_M}10", f"gemd-{dim}") for dim in (64, 16, 32, 128)},
    "GEMD-T's Newton-Schulz steps": {5: Setting("gemd_t")}
    | {count: Setting("gemd_t", f"gemd-{count}-steps") for count in (3, 10)},
    "GEMD-M's Newton-Schulz steps": {count: Setting(f"{GEMD_M}{count}") for count in (10, 3, 5, 15)},
    "GEMD-T's matrix U": {"shared": Setting("gemd_t")}
    | {kind: Setting(f"gemd_t:rotation={kind}") for kind in ("classwise", "none")},
    "GEMD-T's maps": {"4x4": Setting("gemd_t"), "2x2": Setting("gemd_t", "gemd-2x2")},
    "GEMD-M's maps": {"4x4": Setting(f"{GEMD_M}10"), "2x2": Setting(f"{GEMD_M}10", "gemd-2x2")},
    "DeepEMD's solver": {solver: Setting(f"{DEEPEMD}{solver}") for solver in ("sinkhorn", "ipot")},
    "The distance between Gaussians": {
        "EMD": Setting(f"{GEMD_M}10"),
        "KL": Setting("adm"),
        "G-JSD": Setting("gjsd"),
    },
    "STL DeepBDC's channels": {dim: Setting("deepbdc_stl", f"bdc-{dim}") for dim in (64, 32, 128)},
    "STL DeepBDC's classifier": {"logistic": Setting("deepbdc_stl", "bdc-64")}
    | {kind: Setting(f"deepbdc_stl:classifier={kind}", "bdc-64") for kind in ("svm", "softmax")},
    "Meta DeepBDC's similarity": {
        kind: Setting(f"deepbdc:similarity={kind}", "bdc-64") for kind in ("inner", "cosine", "euclidean")
    },
}


def accuracies(study: Study, setting: Setting) -> dict[int, list[float]]:
    """The accuracy of each episode, by the number of shots."""
    network = study.folder / setting.network
    method, changes = NETWORKS[setting.network]
    key = digest(setting, changes, asdict(study.protocol), SHOTS, EPISODES, TUNING_EPISODES)
    results = study.folder / f"{key[:12]}.json"
    if not results.exists():
        study.pretrain(method, study.dropout(method), network, **changes)
        gp.evaluate(
            study.data,
            setting.head,
            checkpoint=network,
            protocol=[{"ways": study.protocol.ways, "shots": shots, "queries": 15} for shots in SHOTS],
            episodes=EPISODES,
            tune={"episodes": TUNING_EPISODES},
            out=results,
        )
    return {row.protocol.shots: row.accuracies for row in read_results(results)}


def rows(studies: list[Study]) -> Iterator[list[str]]:
    def pooled(setting: Setting) -> list[list[float]]:
        found = [accuracies(study, setting) for study in studies]
        return [[value for by_shots in found for value in by_shots[shots]] for shots in SHOTS]

    for title, settings in ABLATIONS.items():
        (first_name, first), *others = ((name, pooled(setting)) for name, setting in settings.items())
        yield [title, str(first_name), *(f"{fmean(episodes):.2f}" for episodes in first)]
        for name, other in others:
            yield ["", str(name), *(gain(new, old, digits=2) for new, old in zip(other, first, strict=True))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--folder", type=Path, default=Path("runs/ablations"), help="where the networks are kept")
    arguments = parser.parse_args()
    if any(data.name not in PROTOCOLS for data in arguments.data):
        parser.error(f"DATA must be folders named {' or '.join(PROTOCOLS)}.")
    studies = [Study(data, arguments.folder, "auto") for data in arguments.data]
    print_table(("Ablation", "Setting", "1 shot", "5 shots"), list(rows(studies)))


if __name__ == "__main__":
    main()
