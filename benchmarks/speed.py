"""Every head beside a plain implementation of its paper and the installable peers, on this machine.

python -m benchmarks.speed cub40 cifar100
"""

import argparse
import platform
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from matplotlib.figure import Figure

from benchmarks import peers, plain, pretraining_step
from benchmarks.measure import make_head, measure, measure_sampled, print_table, real_episode
from gemd_plugin import budgets
from gemd_plugin.contract import Support
from gemd_plugin.devices import choose_device
from gemd_plugin.heads.structured import Group

# head: [(rival, function, queries that it is timed on; None for all)]
RIVALS = {
    "gemd_multi": [],
    "gemd_t": [("plain", plain.gemd_t, None)],
    "gemd_m:refine_steps=0": [("plain", plain.gemd_m, None), ("POT", peers.pot_bures, 50)],
    "gemd_m": [],
    "deepemd:refine_steps=0": [
        ("plain", plain.deepemd, 50),
        ("POT per pair", peers.pot_sinkhorn, 20),
        ("POT batched", peers.pot_batched, 50),
    ],
    "deepbdc": [("plain", plain.deepbdc, None)],
    "deepbdc_stl": [("plain", plain.deepbdc_stl, None), ("scikit-learn", peers.scikit_stl, None)],
    "rfs": [("plain", plain.rfs, None), ("scikit-learn", peers.scikit_rfs, None)],
    "protonet": [
        ("plain", plain.protonet, None),
        ("easyfsl", peers.easyfsl_protonet, None),
        ("learn2learn", peers.learn2learn_protonet, None),
    ],
    "covnet": [("plain", plain.covnet, None)],
    "frn": [("plain", plain.frn, None)],
    "adm": [("plain", plain.adm, 10)],
    "gjsd:dim=128": [("plain", plain.gjsd, 20)],
}
MULTI_STAGES = (-3, -2, -1)
COLUMNS = ("Head", "Code", "Seconds", "Peak MB", "Ours is faster by", "Same predictions", "Relative error")


def compare(spec, rivals, episode, device, title=None):
    """Table rows for one head, from maps to logits, and its (seconds, accuracy)."""
    support, targets, query, answers = episode
    stages = MULTI_STAGES if spec == "gemd_multi" else (-1,)
    head = make_head(spec, [support[stage].shape[1] for stage in stages], device)
    inputs = [[maps[stage] for stage in stages] if len(stages) > 1 else maps[-1] for maps in (support, query)]
    ours = measure(lambda: head.fit_(inputs[0], targets)(inputs[1]), device, 3)
    rows = [(f"`{spec}`{title or ''}", "ours", f"{ours.seconds:.3g}", f"{ours.megabytes:.0f}", "", "", "")]
    for name, function, sample in rivals:

        def work(maps, function=function):
            return function(head.reduction(support[-1]), targets, head.reduction(maps))

        try:
            other = measure_sampled(work, query[-1], sample, device)
        except ImportError:
            rows.append(("", f"{name} (not installed)", *[""] * 5))
            continue
        mine = ours.value[: len(other.value)]
        same = (mine.argmax(1) == other.value.argmax(1)).float().mean()
        gap = (mine - other.value).norm() / other.value.norm()
        label = name if sample is None else f"{name} ({sample} queries)"
        ratio = f"{other.seconds / ours.seconds:.1f}x"
        rows.append(("", label, f"{other.seconds:.3g}", f"{other.megabytes:.0f}", ratio, f"{same:.1%}", f"{gap:.0e}"))
    return rows, (ours.seconds, 100 * (ours.value.argmax(1) == answers).float().mean().item())


def gemd(arguments, device):
    """GEMD's two heads alone, and the part of GEMD-T's time that goes to describing the images."""
    episode = support, _, query, _ = real_episode(arguments.data, device, stages=MULTI_STAGES)
    specs, head = ("gemd_t", "gemd_m:refine_steps=0"), make_head("gemd_t", 512, device)
    rows = [row for spec in specs for row in compare(spec, RIVALS[spec][:1], episode, device)[0]]
    found = measure(lambda: [head.describe(maps[-1]) for maps in (support, query)], device)
    print_table(COLUMNS, [*rows, ("`gemd_t`", "ours, describing alone", f"{found.seconds:.3g}", *[""] * 4)])


def heads(arguments, device):
    episode, rows, points = real_episode(arguments.data, device, stages=MULTI_STAGES), [], {}
    for spec, rivals in RIVALS.items():
        found, points[spec] = compare(spec, rivals, episode, device)
        rows += found
    spec = "deepemd:refine_steps=0"
    rows += compare(spec, RIVALS[spec], real_episode(arguments.data, device, size=80), device, ", 25 nodes")[0]
    print_table(COLUMNS, rows)
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for (spec, point), marker in zip(points.items(), "*oDdsv^<>PXph", strict=True):
        axes.scatter(*point, marker=marker, s=70, label=spec)
    axes.set(xscale="log", xlabel="seconds from maps to logits", ylabel="accuracy in this one episode (%)")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(arguments.plot, dpi=110)


def shortlist(arguments, device):
    support, targets, query, _ = real_episode(arguments.many_classes, device, ways=50)
    full, listed = (make_head(f"gemd_m:refine_steps=0,shortlist={n}", 512, device) for n in (None, arguments.shortlist))
    ours = measure(lambda: listed.fit_(support[-1], targets)(query[-1]), device)
    other = measure_sampled(
        lambda maps: plain.gemd_m(full.reduction(support[-1]), targets, full.reduction(maps)), query[-1], 40, device
    )
    same = (ours.value.argmax(1) == full.fit_(support[-1], targets)(query[-1]).argmax(1)).float().mean()
    row = (arguments.shortlist, f"{ours.seconds:.3g}", f"{other.seconds:.3g}", f"{other.seconds / ours.seconds:.1f}x")
    print_table(
        ("Shortlist, 50 ways", "Seconds", "Plain (40 queries)", "Ratio", "Same predictions"), [(*row, f"{same:.1%}")]
    )


def fits(arguments, device):
    """The logistic regressions alone, once described. Errors are from a fully converged fit's probabilities.

    scikit-learn runs at its default tolerance, and at the loosest that comes as close to the optimum as we do.
    """
    support, targets, query, _ = real_episode(arguments.data, device)
    rows = []
    for name, c in (("rfs", 1.0), ("deepbdc_stl", 2.0)):
        head = make_head(name, 512, device)
        vectors, unseen = head.describe(support[-1]), head.describe(query[-1])
        best = peers.scikit_logits(peers.scikit_fit(vectors.double(), targets, c, 1e-10), unseen).softmax(1)
        ours = measure(partial(head.fit_described_, vectors, targets), device, 1)
        error = (head.score_described(unseen).softmax(1) - best).abs().max()
        rows.append((f"`{name}`", "ours", f"{1000 * ours.seconds:.3g}", "", f"{error:.0e}"))
        for tolerance in (1e-4, 5e-5, 2e-5, 1e-5, 5e-6, 2e-6, 1e-6):
            fit = partial(peers.scikit_fit, vectors, targets, c, tolerance)
            theirs = (peers.scikit_logits(fit(), unseen).softmax(1) - best).abs().max()
            if tolerance == 1e-4 or theirs <= error:
                seconds = measure(fit, device, 1).seconds
                figures = f"{1000 * seconds:.3g}", f"{seconds / ours.seconds:.1f}x", f"{theirs:.0e}"
                rows.append(("", f"scikit-learn, tol={tolerance:g}", *figures))
            if theirs <= error:
                break
    print_table(("Fit", "Code", "ms", "Ours is faster by", "Error"), rows)


def described(arguments, device):
    """gemd_multi beside gemd_t once the images are described, fitting four episodes at a time."""
    rows = []
    for shots in (1, 5):
        support, targets, query, _ = real_episode(arguments.data, device, 10, shots, 10, stages=MULTI_STAGES)
        seconds = []
        for spec, stages in (("gemd_multi", MULTI_STAGES), ("gemd_t", (-1,))):
            head = make_head(spec, [support[stage].shape[1] for stage in stages], device)
            vectors, unseen = (head.describe([maps[stage] for stage in stages]) for maps in (support, query))
            seconds.append(measure(partial(_batch, head, Support(vectors, targets, 10), unseen), device, 1).seconds / 4)
        rows.append((shots, *(f"{1000 * time:.1f}" for time in seconds)))
    print_table(("Shots, at 10 ways", "`gemd_multi`, ms", "`gemd_t`, ms"), rows)


def _batch(head, episode, query):
    return head.score_batch(head.fit_batch([episode] * 4), [query] * 4)


def layers(arguments, device):
    """The structured layers at 5 ways and 5 shots; DeepEMD's for 10 of its 100 epochs."""
    support, targets, query, answers = real_episode(arguments.data, device, 5, 5, 1)
    order = make_head("deepemd:refine_steps=10", 512, device)
    group = Group([Support(order.describe(support[-1]), targets, 5)])
    batches = [batch.images[0] for batch in order.classifier.layer.batches(group)]
    rivals = {
        "gemd_m": partial(plain.gemd_m, epochs=5),
        "deepemd:refine_steps=10": partial(plain.deepemd, batches=batches),
    }
    episode = support, targets, query, answers
    found = [
        compare(spec, [("plain", rival, None)], episode, device, ", 5 ways, 5 shots") for spec, rival in rivals.items()
    ]
    print_table(COLUMNS, [row for rows, _ in found for row in rows])


def blocks(arguments, device):
    """The relative error of GEMD-T's chosen blocks, from 48 blocks, in episodes of several sizes."""
    chosen, fine = make_head("gemd_t", 512, device), make_head("gemd_t:landing_steps=48", 512, device)
    rows = []
    for folder, size in ((arguments.data, 168), (arguments.many_classes, 84)):
        errors = []
        for index, (ways, shots) in enumerate([(2, 1), (5, 1), (5, 1), (5, 5), (5, 5), (10, 1), (10, 3), (20, 1)] * 4):
            support, targets, query, _ = real_episode(folder, device, ways, shots, 4, size, index=index)
            found, expected = (_logits(head, support[-1], targets, query[-1]) for head in (chosen, fine))
            errors.append((found - expected).norm() / expected.norm())
        errors = torch.stack(errors)
        rows.append((Path(folder).name, len(errors), f"{errors.median():.1e}", f"{errors.max():.1e}"))
    print_table(("`gemd_t`", "Episodes", "Median error", "Largest error"), rows)


def deepemd(arguments, device):
    """Default DeepEMD at 5 ways, 5 shots and 15 queries, beside finding the flows in every step."""
    rows = []
    for folder, size, episodes in ((arguments.data, 168, 8), (arguments.many_classes, 84, 24)):
        head, ours, every_step, same = make_head("deepemd", 512, device), 0, 0, []
        for index in range(episodes):
            support, targets, query, _ = real_episode(folder, device, 5, 5, 15, size, index=index)
            work = partial(_logits, head, support[-1], targets, query[-1])
            kept = measure(work, device, 0)
            with mock.patch.object(budgets, "MATCHED_ELEMENTS", 0):
                other = measure(work, device, 0)
            ours, every_step = ours + kept.seconds / episodes, every_step + other.seconds / episodes
            same.append(kept.value.argmax(1) == other.value.argmax(1))
        equal = f"{int(torch.cat(same).sum())} of {len(torch.cat(same))}"
        rows.append(
            (f"{Path(folder).name}, {size} px", f"{ours:.2f}", f"{every_step:.2f}", f"{every_step / ours:.1f}x", equal)
        )
    print_table(("`deepemd`", "Seconds", "Flows in every step", "Ratio", "Same predictions"), rows)


def _logits(head, support, targets, query):
    return head.fit_(support, targets)(query)


def training(arguments, device):
    with torch.enable_grad():
        found = pretraining_step.measure(device=device)
    times = (f"{seconds:.3g}" for seconds in found["seconds_per_step"].values())
    print_table(
        ("Pre-training step, average pooling", "GEMD's descriptor", "Ratio"), [(*times, f"{found['ratio']:.2f}x")]
    )


PARTS = {part.__name__: part for part in (gemd, heads, shortlist, fits, described, layers, blocks, deepemd, training)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="class folders: 20 classes of 20 images, 5 of them test classes")
    parser.add_argument("many_classes", help="class folders: 50 classes of 20 images")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS)[1:])
    parser.add_argument("--shortlist", type=int, default=3)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--plot", default="speed.png")
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    print(f"{machine}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    with torch.no_grad():
        for name in arguments.only:
            PARTS[name](arguments, device)
