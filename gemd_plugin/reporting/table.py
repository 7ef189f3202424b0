"""From results to the tables of a paper.

There are two layouts. The "datasets" layout is one table with a row for each task and a column for each method. The
"papers" layout has a row for each method and a table for each family of protocols, and it pools the seeds.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gemd_plugin.errors import check_choice
from gemd_plugin.evaluation.results import Result, parse_results
from gemd_plugin.reporting import notes
from gemd_plugin.reporting.comparisons import average, average_ranks, paired_difference
from gemd_plugin.reporting.formats import TITLE, ReportTable, Series, render
from gemd_plugin.reporting.grid import META_DATASET, Estimate, Grid, Method, Task, arrange, known_name
from gemd_plugin.reporting.published import published_methods

_MAX_METHOD_COLUMNS = 6


def suits_papers(results: Sequence[Result]) -> bool:
    """Whether the papers layout is better: there are many heads, or several shot counts or seeds on one dataset."""
    grid = arrange(results, pool_seeds=True)
    several_shots = len({(task.name, task.family) for task in grid.tasks}) < len(grid.tasks)
    several_seeds = any(not run.same_episodes(cell.runs[0]) for cell in grid.cells() for run in cell.runs)
    return several_shots or several_seeds or len(grid.methods) > _MAX_METHOD_COLUMNS


def format_results(contents: Sequence[Mapping[str, Any]], format: str = "markdown") -> str:
    """Like `format_rows`, for the contents of whole results files."""
    results = []
    for number, content in enumerate(contents, 1):
        results += parse_results(content, f"results {number}")
    return format_rows(results, format)


def format_rows(results: Sequence[Result], format: str = "markdown") -> str:
    """Format results as `gemd eval` prints them: mean ± 95% interval, without averages, ranks or differences."""
    papers = suits_papers(results)
    grid = arrange(results, pool_seeds=papers)
    parts = _split_into_tables(grid, papers)
    tables = []
    for part in parts:
        title = part.tasks[0].family if len(parts) > 1 else ""
        tables.append(ReportTable(title, part.methods, _accuracies(part), papers=papers))
    return render(tables, notes.differences(grid, papers=papers), format)


@dataclass
class Report:
    """The options of `gemd report`.

    Attributes:
        papers: Whether to use the papers layout.
        published: The names of the published tables to show beside the results.
        baseline: The method that the others are compared with, by its label or its head. The default is the first.
        in_domain: The datasets that the measured backbones were trained on. This overrides what the results record.
    """

    papers: bool = False
    published: Sequence[str] = ()
    baseline: str | None = None
    in_domain: Sequence[str] | None = None
    _notes: list[str] = field(default_factory=list, init=False)  # the steps of `build` add to these

    def build(self, results: Sequence[Result]) -> tuple[Grid, list[ReportTable], list[str]]:
        """Return the grid, the tables of accuracies followed by those of paired differences, and the notes."""
        grid = arrange(results, pool_seeds=self.papers)
        self._notes = notes.differences(grid, papers=self.papers)
        baseline = self._find_baseline(grid)
        for name in set(map(known_name, self.in_domain or ())) - set(META_DATASET):
            check_choice("--in-domain dataset", name, [known_name(task.dataset) for task in grid.tasks])
        for name in dict.fromkeys(self.published):
            tag = f"published, {name}" if len(set(self.published)) > 1 else "published"
            methods, source_notes = published_methods(name, grid.tasks, tag)
            grid.methods += methods
            self._notes += source_notes

        parts = _split_into_tables(grid, self.papers)
        tables = [self._accuracy_table(part) for part in parts]
        for part in parts:
            if table := self._difference_table(part, baseline):
                tables.append(table)
        all_notes = [*notes.backbones(grid.methods, papers=self.papers), *self._notes]
        return grid, tables, list(dict.fromkeys(all_notes))

    def _find_baseline(self, grid: Grid) -> Method:
        if self.baseline is None:
            return grid.methods[0]
        heads = [method.runs[0].head for method in grid.methods]
        choices = {head: method for head, method in zip(heads, grid.methods, strict=True) if heads.count(head) == 1}
        choices |= {method.label: method for method in grid.methods}
        check_choice("--baseline", self.baseline, choices)
        return choices[self.baseline]

    def _accuracy_table(self, grid: Grid) -> ReportTable:
        summary = [series for tasks in self._averaged_groups(grid) for series in self._summary(grid.methods, tasks)]
        names = [series.name for series in summary]
        summary.sort(key=lambda series: names.index(series.name))  # puts one average's shot counts side by side
        return ReportTable(_title(grid), grid.methods, _accuracies(grid), summary, papers=self.papers, bold=self.papers)

    def _averaged_groups(self, grid: Grid) -> list[list[Task]]:
        """Group the tasks that are averaged together: all of them, or in the papers layout those of one protocol."""
        groups = [grid.tasks]
        if self.papers:
            protocols = dict.fromkeys(task.protocol for task in grid.tasks)
            groups = [[task for task in grid.tasks if task.protocol == protocol] for protocol in protocols]
            groups = [tasks for tasks in groups if len(tasks) > 1]
        if any(len({known_name(task.dataset) for task in tasks}) < len(tasks) for tasks in groups):
            self._notes.append("There are no averages or ranks, because a dataset has more than one row.")
            return []
        return groups

    def _summary(self, methods: Sequence[Method], tasks: list[Task]) -> list[Series]:
        """Compute the averages and the mean rank over `tasks`, and note what they leave out."""
        # Each average has its own list of tasks for each method, since the methods differ in their training data.
        inside = [[task for task in tasks if self._is_in_domain(method, task)] for method in methods]
        outside = [[task for task in tasks if not self._is_in_domain(method, task)] for method in methods]
        averages = {}
        if not self.papers or (any(inside) and any(outside)):
            averages = {"Average, in-domain": inside, "Average, out-of-domain": outside}
            self._notes += self._domain_notes(methods, inside)
        averages[f"Average, all {len(tasks)}"] = [tasks] * len(methods)
        self._notes += notes.coverage(methods, tasks)

        summary = []
        for name, task_lists in averages.items():
            if any(task_lists):
                means = [
                    average([method.cells.get(task) for task in method_tasks], interval=self.papers)
                    for method, method_tasks in zip(methods, task_lists, strict=True)
                ]
                summary.append(self._summary_series(name, means, tasks))
        mean_ranks = self._summary_series("Average rank", average_ranks(methods, tasks), tasks)
        return [*summary, mean_ranks._replace(best=min)]

    def _summary_series(self, name: str, estimates: Sequence[Estimate | None], tasks: list[Task]) -> Series:
        label = f"{name} ({tasks[0].protocol})" if self.papers else name
        return Series(label, estimates, name, tasks[0].shots)

    def _is_in_domain(self, method: Method, task: Task) -> bool:
        dataset = known_name(task.dataset)
        if self.in_domain is not None and not method.published:
            return dataset in map(known_name, self.in_domain)
        if method.in_domain is None:
            return dataset == "ilsvrc_2012"
        return dataset in method.in_domain

    def _domain_notes(self, methods: Sequence[Method], inside: list[list[Task]]) -> Iterator[str]:
        domains = [", ".join(task.name for task in tasks) or "none" for tasks in inside]
        if len(set(domains)) > 1:
            details = "; ".join(f"{method.label}: {names}" for method, names in zip(methods, domains, strict=True))
            yield f"The methods differ in what is in-domain, so only 'all' compares them ({details})."
        else:
            yield f"In-domain, among these datasets: {domains[0]}."
        if self.in_domain is None and any(method.in_domain is None for method in methods):
            yield "Where training data is unrecorded, ImageNet alone counts as in-domain (--in-domain)."

    def _difference_table(self, grid: Grid, baseline: Method) -> ReportTable | None:
        """Compare each measured method with the baseline. Return `None` if none shares an episode with it."""
        others = [method for method in grid.methods if not method.published and method is not baseline]
        differences = {task: self._paired_differences(task, others, baseline) for task in grid.tasks}
        if not any(map(any, differences.values())):
            return None
        title = f"Paired differences from {baseline.label} in points, with 95% intervals, on the episodes that both ran"
        summary = []
        if self.papers:
            title += f" ({grid.tasks[0].family})"
            for tasks in self._averaged_groups(grid):
                by_method = zip(*(differences[task] for task in tasks), strict=True)
                means = [average(estimates, interval=True) for estimates in by_method]
                summary.append(self._summary_series(f"Average, all {len(tasks)}", means, tasks))
        body = [_task_series(task, estimates) for task, estimates in differences.items()]
        return ReportTable(title, others, body, summary, baseline=baseline.label, papers=self.papers)

    def _paired_differences(self, task: Task, others: list[Method], baseline: Method) -> list[Estimate | None]:
        differences, unpaired = [], []
        for method in others:
            difference = paired_difference(method.cells.get(task), baseline.cells.get(task))
            differences.append(difference)
            if difference is None and task in method.cells and task in baseline.cells:
                unpaired.append(method.label)
        if unpaired:
            names = f"{', '.join(unpaired)} and {baseline.label}"
            self._notes.append(f"On {task.label}, {names} ran different episodes: unpaired.")
        return differences


def _split_into_tables(grid: Grid, papers: bool) -> list[Grid]:
    """In the papers layout, the tasks of one table differ only in their dataset and their shots."""
    if not papers:
        return [grid]
    parts = []
    for family in dict.fromkeys(task.family for task in grid.tasks):
        tasks = [task for task in grid.tasks if task.family == family]
        methods = [method for method in grid.methods if any(task in method.cells for task in tasks)]
        parts.append(Grid(tasks, methods))
    return parts


def _accuracies(grid: Grid) -> list[Series]:
    return [_task_series(task, [method.cells.get(task) for method in grid.methods]) for task in grid.tasks]


def _task_series(task: Task, estimates: Sequence[Estimate | None]) -> Series:
    return Series(task.label, estimates, task.name, task.shots)


def _title(grid: Grid) -> str:
    """The title names the protocol, the split and the number of episodes, if all results share them."""
    protocols = {task.protocol for task in grid.tasks}
    if len(protocols) > 1:
        protocols = {task.family for task in grid.tasks}
    splits = {f"{task.split} split" for task in grid.tasks}
    episodes = {f"{cell.episodes} episodes" for cell in grid.cells()}
    shared = "; ".join(values.pop() for values in (protocols, splits, episodes) if len(values) == 1)
    title = f"{TITLE}, with 95% intervals"
    return f"{title} ({shared})" if shared else title
