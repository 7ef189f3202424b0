"""A note wherever neighbouring figures are not comparable."""

from collections.abc import Iterator, Sequence

from gemd_plugin.reporting.grid import TASK_TRAITS, Grid, Method, Task, varying


def differences(grid: Grid, *, papers: bool) -> list[str]:
    """In the `papers` layout, protocols and backbones are in the table itself, and need no note."""
    return [*_of_tasks(grid, papers), *_of_methods(grid, papers)]


def backbones(methods: Sequence[Method], *, papers: bool) -> list[str]:
    groups: dict[tuple[bool, str, str], list[str]] = {}
    for method in methods:
        groups.setdefault((method.published, method.backbone, method.training_data), []).append(method.label)
    return [
        f"{'Quoted' if published else 'Measured'} with {backbone}, trained on {data}"
        + ("." if papers and not published else f": {', '.join(labels)}.")
        for (published, backbone, data), labels in groups.items()
    ]


def _of_tasks(grid: Grid, papers: bool) -> Iterator[str]:
    datasets = dict.fromkeys(task.dataset for task in grid.tasks)
    for dataset in datasets:
        runs = [run for cell in grid.cells(t for t in grid.tasks if t.dataset == dataset) for run in cell.runs]
        differing = [name for name, show in TASK_TRAITS.items() if len(set(map(show, runs))) > 1]
        if differing := [name for name in differing if not papers or name != "protocol"]:
            places = "columns" if papers else "rows"
            yield f"Results on {dataset} differ in {' and '.join(differing)}, so they have separate {places}."
    limited: dict[int, dict[str, None]] = {}
    for task in grid.tasks:
        yield from _of_task(grid, task)
        if limit := grid.cells([task])[0].runs[0].images_per_class:
            limited.setdefault(limit, {})[task.name] = None
    for limit, names in limited.items():
        yield f"Episodes on {', '.join(names)} draw on at most {limit} images of each class."
    kinds = {(task.split, papers or task.protocol) for task in grid.tasks}
    if len(kinds) > 1 and (papers or len(datasets) == len(grid.tasks)):
        each = "; ".join(f"{task.label}: {task.split}, {task.protocol}" for task in grid.tasks)
        yield f"The datasets differ in split or protocol ({each})."


def _of_task(grid: Grid, task: Task) -> Iterator[str]:
    cells = grid.cells([task])
    runs = [run for cell in cells for run in cell.runs]
    differing = varying(runs, ["preprocessing"])
    differing += ["seed"] * (len({frozenset(run.seed for run in cell.runs) for cell in cells}) > 1)
    firsts = {run.seed: run for run in runs}
    if not differing and not all(run.same_episodes(firsts[run.seed]) for run in runs if run.episodes_fingerprint):
        differing = ["episodes"]
    if differing:
        yield f"Results on {task.label} differ in {' and '.join(differing)}."
    if copies := max(run.copied_queries for run in runs):
        yield f"On {task.label}, {copies:,} queries were copies of a support image, which inflates the accuracy."


def _of_methods(grid: Grid, papers: bool) -> Iterator[str]:
    cells = grid.cells()
    runs = [run for cell in cells for run in cell.runs]
    if varying(runs, ("backbone", "weights")):
        yield f"The {'rows' if papers else 'columns'} differ in backbone or weights, not only in head."
    for head in dict.fromkeys(run.head for run in runs):
        if differing := varying([run for run in runs if run.head == head and not run.tuning], ("options", "finetune")):
            yield f"The runs of {head} differ in {' and '.join(differing)}."
    for tuning in dict.fromkeys(filter(None, (run.tuning for run in runs))):
        tuned = [
            m.label
            for m in grid.methods
            if any(cell.runs and cell.runs[0].tuning == tuning for cell in m.cells.values())
        ]
        whose = "all measured heads" if all(run.tuning == tuning for run in runs) else ", ".join(tuned)
        yield f"Options were chosen in {tuning}, for {whose}."
    if any(run.transductive for run in runs):
        yield "A transductive head learns from each episode's queries together, so it is ranked only among its kind."
    if pooled := {run.seed for cell in cells if cell.runs[1:] for run in cell.runs}:
        seeds = ", ".join(sorted(map(str, pooled)))
        yield f"Runs that differ in seed alone are pooled, episode by episode (seeds {seeds})."
    if len({cell.episodes for cell in cells}) > 1:
        each = "; ".join(
            f"{method.label}: {_episode_counts(method)}" for method in grid.methods if not method.published
        )
        yield f"The numbers of episodes differ ({each})."


def _episode_counts(method: Method) -> str:
    if len(distinct := {cell.episodes for cell in method.cells.values()}) == 1:
        return str(distinct.pop())
    return ", ".join(f"{cell.episodes} on {task.label}" for task, cell in method.cells.items())
