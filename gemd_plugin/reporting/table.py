"""From results to a paper's tables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gemd_plugin.errors import check_choice
from gemd_plugin.evaluation.results import Result, parse_results
from gemd_plugin.reporting import notes
from gemd_plugin.reporting.comparisons import average, average_ranks, paired_difference
from gemd_plugin.reporting.formats import TITLE, Line, Table, render
from gemd_plugin.reporting.grid import META_DATASET, Grid, Method, Task, arrange, known_name
from gemd_plugin.reporting.published import published_methods

_WIDEST = 6  # heads that fit side by side


def suits_papers(results: Sequence[Result]) -> bool:
    """Whether there are too many heads for a column each, or several shot counts or seeds on one dataset."""
    grid = arrange(results, pool_seeds=True)
    shots = len({(task.name, task.family) for task in grid.tasks}) < len(grid.tasks)
    seeds = any(not run.same_episodes(cell.runs[0]) for cell in grid.cells() for run in cell.runs)
    return shots or seeds or len(grid.methods) > _WIDEST


def format_results(contents: Sequence[Mapping[str, Any]], format: str = "markdown") -> str:
    """The contents of results files as a plain table: mean ± 95% interval."""
    parsed = (parse_results(content, f"results {number}") for number, content in enumerate(contents, 1))
    return format_rows([result for own in parsed for result in own], format)


def format_rows(results: Sequence[Result], format: str = "markdown") -> str:
    papers = suits_papers(results)
    grid = arrange(results, pool_seeds=papers)
    parts = _parts(grid, papers)
    tables = [
        Table(part.tasks[0].family if parts[1:] else "", part.methods, _lines(part), papers=papers) for part in parts
    ]
    return render(tables, notes.differences(grid, papers=papers), format)


@dataclass
class Report:
    """Tables of accuracies with averages and ranks, then of paired differences if there are two heads; and notes.

    Attributes:
        papers: a row for each method, a table for each kind of episode, and seeds pooled.
        baseline: the label that differences start from. By default the first.
        in_domain: the datasets that the measured backbones were trained on, if their files do not tell.
    """

    papers: bool = False
    published: Sequence[str] = ()
    baseline: str | None = None
    in_domain: Sequence[str] | None = None
    _notes: list[str] = field(default_factory=list, init=False)

    def build(self, results: Sequence[Result]) -> tuple[Grid, list[Table], list[str]]:
        grid = arrange(results, pool_seeds=self.papers)
        self._notes = notes.differences(grid, papers=self.papers)
        baseline = self._baseline(grid)
        for name in set(map(known_name, self.in_domain or ())) - set(META_DATASET):
            check_choice("--in-domain dataset", name, [known_name(task.dataset) for task in grid.tasks])
        for name in dict.fromkeys(self.published):
            tag = f"published, {name}" if len(self.published) > 1 else "published"
            methods, remarks = published_methods(name, grid.tasks, tag)
            grid.methods += methods
            self._notes += remarks
        parts = _parts(grid, self.papers)
        tables = [
            Table(_title(part), part.methods, _lines(part), self._summary(part), papers=self.papers, bold=self.papers)
            for part in parts
        ]
        tables += [table for part in parts if (table := self._differences(part, baseline))]
        return grid, tables, list(dict.fromkeys([*notes.backbones(grid.methods, papers=self.papers), *self._notes]))

    def _baseline(self, grid: Grid) -> Method:
        """By its label, or by its head where that leaves no doubt."""
        named = {method.label: method for method in grid.methods}
        heads = [next(iter(method.cells.values())).runs[0].head for method in grid.methods]
        named = {h: method for h, method in zip(heads, grid.methods, strict=True) if heads.count(h) == 1} | named
        if self.baseline is None:
            return grid.methods[0]
        check_choice("--baseline", self.baseline, named)
        return named[self.baseline]

    def _groups(self, grid: Grid) -> list[list[Task]]:
        """The tasks that may be averaged together: in the papers' layout, those of one shot count."""
        protocols = dict.fromkeys(task.protocol for task in grid.tasks)
        groups = [[task for task in grid.tasks if task.protocol == own] for own in protocols]
        groups = groups if self.papers else [grid.tasks]
        if any(len({known_name(task.dataset) for task in tasks}) < len(tasks) for tasks in groups):
            self._notes.append("There are no averages or ranks, because a dataset has more than one row.")
            return []
        return [tasks for tasks in groups if len(tasks) > 1 or not self.papers]

    def _summary(self, grid: Grid) -> list[Line]:
        by_group = [list(self._averages(grid.methods, tasks)) for tasks in self._groups(grid)]
        names = [line.name for lines in by_group for line in lines]
        return sorted((line for lines in by_group for line in lines), key=lambda line: names.index(line.name))

    def _averages(self, methods: Sequence[Method], tasks: list[Task]) -> Iterator[Line]:
        """Averages and ranks; what they leave out goes into the notes."""
        inside = [[task for task in tasks if known_name(task.dataset) in self._trained_on(own)] for own in methods]
        outside = [[task for task in tasks if task not in own] for own in inside]
        scopes = {"Average, in-domain": inside, "Average, out-of-domain": outside}
        if self.papers and not (any(inside) and any(outside)):
            scopes = {}
        else:
            self._notes += self._domain_notes(methods, inside)
        self._notes += _coverage_notes(methods, tasks)
        for name, scope in {**scopes, f"Average, all {len(tasks)}": [tasks] * len(methods)}.items():
            cells = [[method.cells.get(task) for task in own] for method, own in zip(methods, scope, strict=True)]
            if any(scope):
                yield self._line(name, [average(own, interval=self.papers) for own in cells], tasks)
        yield self._line("Average rank", average_ranks(methods, tasks), tasks)._replace(best=min)

    def _line(self, name: str, figures: Sequence[Any], tasks: list[Task]) -> Line:
        return Line(f"{name} ({tasks[0].protocol})" if self.papers else name, figures, name, tasks[0].shots)

    def _trained_on(self, method: Method) -> frozenset[str]:
        if self.in_domain is not None and not method.published:
            return frozenset(map(known_name, self.in_domain))
        return frozenset({"ilsvrc_2012"}) if method.in_domain is None else method.in_domain

    def _domain_notes(self, methods: Sequence[Method], inside: list[list[Task]]) -> Iterator[str]:
        listed = [", ".join(task.name for task in own) or "none" for own in inside]
        if len(set(listed)) > 1:
            each = "; ".join(f"{method.label}: {own}" for method, own in zip(methods, listed, strict=True))
            yield f"The methods differ in what is in-domain, so only 'all' compares them ({each})."
        else:
            yield f"In-domain, among these datasets: {listed[0]}."
        if self.in_domain is None and any(method.in_domain is None for method in methods):
            yield "Where training data is unrecorded, ImageNet alone counts as in-domain (--in-domain)."

    def _differences(self, grid: Grid, baseline: Method) -> Table | None:
        others = [method for method in grid.methods if not method.published and method is not baseline]
        found = {
            task: [paired_difference(m.cells.get(task), baseline.cells.get(task)) for m in others]
            for task in grid.tasks
        }
        for task, figures in found.items():
            unpaired = [m.label for m, figure in zip(others, figures, strict=True) if not figure and task in m.cells]
            if unpaired and task in baseline.cells:
                names = f"{', '.join(unpaired)} and {baseline.label}"
                self._notes.append(f"On {task.label}, {names} ran different episodes: unpaired.")
        if not any(map(any, found.values())):
            return None
        title = f"Paired differences from {baseline.label} in points, with 95% intervals, on the episodes that both ran"
        lines = [Line(task.label, figures, task.name, task.shots) for task, figures in found.items()]
        table = Table(
            title + f" ({grid.tasks[0].family})" * self.papers, others, lines, [], baseline.label, self.papers
        )
        for tasks in self._groups(grid) if self.papers else ():
            means = [average(own, interval=True) for own in zip(*map(found.__getitem__, tasks), strict=True)]
            table.summary.append(self._line(f"Average, all {len(tasks)}", means, tasks))
        return table


def _parts(grid: Grid, papers: bool) -> list[Grid]:
    """What goes into each table. In the papers' layout, the tasks of one differ only in dataset and shots."""
    if not papers:
        return [grid]
    families = [[t for t in grid.tasks if t.family == own] for own in dict.fromkeys(t.family for t in grid.tasks)]
    return [Grid(tasks, [method for method in grid.methods if method.cells.keys() & set(tasks)]) for tasks in families]


def _lines(grid: Grid) -> list[Line]:
    return [Line(task.label, [m.cells.get(task) for m in grid.methods], task.name, task.shots) for task in grid.tasks]


def _title(grid: Grid) -> str:
    """With the protocol, split and number of episodes, where all results share them."""
    protocols = {task.protocol for task in grid.tasks}
    facts = (
        protocols if len(protocols) == 1 else {task.family for task in grid.tasks},
        {f"{task.split} split" for task in grid.tasks},
        {f"{cell.episodes} episodes" for cell in grid.cells()},
    )
    shared = "; ".join(fact.pop() for fact in facts if len(fact) == 1)
    return f"{TITLE}, with 95% intervals" + (f" ({shared})" if shared else "")


def _coverage_notes(methods: Sequence[Method], tasks: Sequence[Task]) -> Iterator[str]:
    for method in methods:
        if missing := [task.label for task in tasks if task not in method.cells]:
            yield f"{method.label} is missing {', '.join(missing)}, so its rank and some averages are blank."
    names = {known_name(task.dataset) for task in tasks}
    benchmark = any(known_name(t.dataset) in META_DATASET and t.protocol.startswith("official") for t in tasks)
    if benchmark and (absent := [name for name in META_DATASET if name not in names]):
        yield f"These averages are not the whole of Meta-Dataset. Missing: {', '.join(absent)}."
    if any(method.published for method in methods):
        yield "Ranks are among the measured methods only."
