"""The notes below a table. They say what the numbers were measured with, and where they cannot be compared."""

from collections.abc import Iterator, Sequence

from gemd_plugin.errors import a_few
from gemd_plugin.printing import counted
from gemd_plugin.reporting.grid import META_DATASET, TASK_TRAITS, Grid, Method, Task, known_name, varying


def differences(grid: Grid, *, papers: bool) -> list[str]:
    """Say how the results differ. The `papers` layout shows protocols in its tables, so those get no note there."""
    return [*_on_tasks(grid, papers), *_on_heads(grid, papers), *_on_episodes(grid)]


def backbones(methods: Sequence[Method], *, papers: bool) -> Iterator[str]:
    """Name each backbone with its training data, and the methods that use it unless the table shows them."""
    groups: dict[tuple[bool, str, str], list[str]] = {}
    for method in methods:
        groups.setdefault((method.published, method.backbone, method.training_data), []).append(method.label)
    for (published, backbone, data), labels in groups.items():
        text = f"{'Quoted' if published else 'Measured'} with {backbone}, trained on {data}"
        yield f"{text}." if papers and not published else f"{text}: {', '.join(labels)}."


def coverage(methods: Sequence[Method], tasks: Sequence[Task]) -> Iterator[str]:
    """Say what the averages and ranks over `tasks` leave out."""
    for method in methods:
        if missing := [task.label for task in tasks if task not in method.cells]:
            yield f"{method.label} is missing {', '.join(missing)}, so its rank and some averages are blank."
    if any(known_name(task.dataset) in META_DATASET and task.protocol.startswith("official") for task in tasks):
        present = {known_name(task.dataset) for task in tasks}
        if absent := [name for name in META_DATASET if name not in present]:
            yield f"These averages are not the whole of Meta-Dataset. Missing: {', '.join(absent)}."
    if any(method.published for method in methods):
        yield "Ranks are among the measured methods only."


def _on_tasks(grid: Grid, papers: bool) -> Iterator[str]:
    datasets = dict.fromkeys(task.dataset for task in grid.tasks)
    traits = {name: text_of for name, text_of in TASK_TRAITS.items() if not (papers and name == "protocol")}
    for dataset in datasets:
        runs = grid.runs(task for task in grid.tasks if task.dataset == dataset)
        if differing := [name for name, text_of in traits.items() if len(set(map(text_of, runs))) > 1]:
            lines = "columns" if papers else "rows"
            yield f"Results on {dataset} differ in {' and '.join(differing)}, so they have separate {lines}."

    names_by_limit: dict[int, list[str]] = {}
    for task in grid.tasks:
        yield from _on_one_task(grid, task)
        if limit := grid.runs([task])[0].images_per_class:
            names_by_limit.setdefault(limit, []).append(task.name)
    for limit, names in names_by_limit.items():
        yield f"Episodes on {', '.join(dict.fromkeys(names))} draw on at most {limit} images of each class."

    if papers:
        datasets_differ = len({task.split for task in grid.tasks}) > 1
    else:
        one_row_each = len(datasets) == len(grid.tasks)  # otherwise the first note above is given instead
        datasets_differ = one_row_each and len({(task.split, task.protocol) for task in grid.tasks}) > 1
    if datasets_differ:
        details = "; ".join(f"{task.label}: {task.split}, {task.protocol}" for task in grid.tasks)
        yield f"The datasets differ in split or protocol ({details})."


def _on_one_task(grid: Grid, task: Task) -> Iterator[str]:
    runs = grid.runs([task])
    comparable = [run for run in runs if run.preprocessing or not run.classes_fingerprint]  # features have none
    differing = varying(comparable, ["preprocessing"])
    seeds_of_cells = {frozenset(run.seed for run in cell.runs) for cell in grid.cells([task])}
    if len(seeds_of_cells) > 1:
        differing.append("seed")
    run_of_seed = {run.seed: run for run in runs}
    if not differing and not all(run.same_episodes(run_of_seed[run.seed]) for run in runs if run.episodes_fingerprint):
        differing.append("episodes")
    if differing:
        yield f"Results on {task.label} differ in {' and '.join(differing)}."
    if task.is_unofficial:
        yield f"{task.dataset} does not have Meta-Dataset's split, so it cannot be compared with published figures."
    if copies := max(run.copied_queries for run in runs):
        copied = counted(copies, "query was a copy", "queries were copies")
        yield f"On {task.label}, {copied} of a support image, which inflates the accuracy."


def _on_heads(grid: Grid, papers: bool) -> Iterator[str]:
    runs = grid.runs()
    models = [{tuple(sorted(run.seed_means)) or run.training_run for run in grid.runs([task])} for task in grid.tasks]
    if varying(runs, ("backbone", "weights")) or any(len(of_task) > 1 for of_task in models):
        yield f"The {'rows' if papers else 'columns'} differ in backbone or weights, not only in head."
    for head in dict.fromkeys(run.head for run in runs):
        untuned = [run for run in runs if run.head == head and not run.tuning]
        if differing := varying(untuned, ("options", "finetune")):
            yield f"The runs of {head} differ in {' and '.join(differing)}."
    for method in grid.methods:
        if weights := dict.fromkeys(name for run in method.runs for name in run.untrained_weights):
            yield (
                f"{method.label} ran without trained values for {a_few(weights)}. "
                "Its accuracy does not show what the trained head can do."
            )
    for tuning in dict.fromkeys(run.tuning for run in runs if run.tuning):
        tuned = [method.label for method in grid.methods if any(run.tuning == tuning for run in method.runs)]
        yield f"Options were chosen in {tuning}, for {_heads(tuned, grid)}."
    if any(run.transductive for run in runs):
        yield "A transductive head learns from each episode's queries together, so it is ranked only among its kind."


def _on_episodes(grid: Grid) -> Iterator[str]:
    cells = grid.cells()
    if pooled_seeds := {str(run.seed) for cell in cells if len(cell.runs) > 1 for run in cell.runs}:
        seeds = ", ".join(sorted(pooled_seeds))
        yield f"Runs that differ in seed alone are pooled, episode by episode (seeds {seeds})."
    for method in grid.methods:
        if any(run.seed_means for run in method.runs):
            seed_counts = sorted({len(run.seed_means) or 1 for run in method.runs})
            yield (
                f"{method.label} is the mean of {' or '.join(map(str, seed_counts))} training seeds. Its interval is "
                "that of the episodes, and sd is the standard deviation between the seeds."
            )
        unofficial = [(run.checkpoint or {}).get("unofficial_splits") for run in method.runs]
        if names := {str(name) for each in unofficial if isinstance(each, list) for name in each}:
            yield f"{method.label} was trained on {', '.join(sorted(names))} without Meta-Dataset's split."
    if len({cell.episodes for cell in cells}) > 1:
        labels_by_counts: dict[str, list[str]] = {}
        for method in grid.methods:
            if not method.published:
                labels_by_counts.setdefault(_episode_counts(method), []).append(method.label)
        details = "; ".join(f"{_heads(labels, grid)}: {counts}" for counts, labels in labels_by_counts.items())
        yield f"The numbers of episodes differ ({details})."


def _heads(labels: list[str], grid: Grid) -> str:
    """Name these heads, or the other measured heads if that list is much shorter."""
    others = [method.label for method in grid.methods if not method.published and method.label not in labels]
    if not others:
        return "all measured heads"
    if len(labels) > 2 * len(others):
        return f"all measured heads except {', '.join(others)}"
    return ", ".join(labels)


def _episode_counts(method: Method) -> str:
    counts = {cell.episodes for cell in method.cells.values()}
    if len(counts) == 1:
        return str(counts.pop())
    return ", ".join(f"{cell.episodes} on {task.label}" for task, cell in method.cells.items())
