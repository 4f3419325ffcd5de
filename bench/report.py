"""Medians, spreads and goals as Markdown, ready for docs/performance.md."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import median

from bench.harness import Comparison, Goal, Measurement

Results = Mapping[str, Sequence[Measurement]]

_METRICS = {"rate": ("Rate", " a second"), "cpu": ("CPU", " s"), "memory": ("Memory", " MiB")}


def report(comparison: Comparison, results: Results) -> str:
    figures = list(dict.fromkeys(name for runs in results.values() for name in runs[0].figures))
    rate = ["A second"] if comparison.items else []
    headings = ["", *rate, "Wall s", "CPU s", "Peak MiB", *figures]
    lines = [f"### {comparison.title}", "", _row(headings), "|---" * len(headings) + "|"]
    for name, runs in results.items():
        cells = [
            name,
            *(f"{_median(comparison, runs, 'rate'):,.0f}" for _ in rate),
            _spread((run.wall_s for run in runs), 2),
            _spread((run.cpu_s for run in runs), 2),
            _spread((run.peak_mib for run in runs), 0),
            *(_spread((run.figures[figure] for run in runs), 1) for figure in figures),
        ]
        lines.append(_row(cells))
    lines += ["", "| Measure | Result | Goal | |", "|---|---|---|---|"]
    for goal in comparison.goals:
        if goal.subject in results and (goal.peer is None or goal.peer in results):
            lines.append(_verdict(comparison, results, goal))
    return "\n".join(lines) + "\n"


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _spread(values: Iterable[float | None], digits: int) -> str:
    known = sorted(value for value in values if value is not None)
    if not known:
        return "in the server"
    return f"{median(known):.{digits}f} ({known[0]:.{digits}f}–{known[-1]:.{digits}f})"


def _median(comparison: Comparison, runs: Sequence[Measurement], metric: str) -> float:
    if metric == "rate":
        return (comparison.items or 1) / median(run.wall_s for run in runs)
    if metric in runs[0].figures:
        return median(run.figures[metric] for run in runs)
    values = (run.cpu_s if metric == "cpu" else run.peak_mib for run in runs)
    return median(value for value in values if value is not None)


def _verdict(comparison: Comparison, results: Results, goal: Goal) -> str:
    value = _median(comparison, results[goal.subject], goal.metric)
    heading, unit = _METRICS.get(goal.metric, (goal.metric, ""))
    what = f"{heading} of {goal.subject}"
    if goal.peer and goal.adds:
        value -= _median(comparison, results[goal.peer], goal.metric)
        what, shown = f"{what} − {goal.peer}", f"{value:.1f}{unit}"
    elif goal.peer:
        value /= _median(comparison, results[goal.peer], goal.metric)
        what, shown = f"{what} ÷ {goal.peer}", f"{value:.2f}"
    else:
        shown = f"{value:,.1f}{unit}"
    sign, met = ("≥", value >= goal.bound) if goal.metric == "rate" else ("≤", value <= goal.bound)
    return f"| {what} | {shown} | {sign} {goal.bound:g} | {'met' if met else '**missed**'} |"
