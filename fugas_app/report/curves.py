"""Figures that follow a run round by round."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from fugas_app.audit.probes.tracer import ALARM
from fugas_app.report.figure_style import (
    BLUE,
    GREEN,
    GREY,
    RED,
    WIDTH,
    label,
    panels,
    shared_legend,
)
from fugas_app.store.phase import Row

TRACER_CAPTION = (
    "How strongly the model shows the noise on the data to forget. For a model that never saw it, "
    "z is N(0, 1), and lies in the band. Far below the band is a trace too."
)
CANARY_CAPTION = (
    "How well the model knows the labels of the leaving clients' made-up samples. For a model that "
    "never saw them, z is N(0, 1), and lies in the band. Far below the band is a trace too."
)
LOSS_CAPTION = "On the retained clients' held-out data."
_PHASES = {
    "unlearned": ("unlearn", "#fdf0e3"),
    "recovered": ("recover", "#e6f1f9"),
    "returned": ("return", "#ececec"),
}
_METRICS = (
    ("accuracy", "accuracy", BLUE),
    ("asr", "ASR", RED),
    ("trigger_accuracy", "trigger accuracy", GREEN),
)


@dataclass(frozen=True)
class Curve:
    """The rounds of one method or request: per seed, rows that also name their stage."""

    name: str
    runs: Sequence[Sequence[Row]]
    start: Mapping[str, float | None] = field(default_factory=dict)
    """The metrics before its first round."""

    def series(self, read: Callable[[Row], float | None]) -> tuple[list[int], list[float]]:
        """Return the rounds at which `read` gives a value, and its mean over seeds at each."""
        values: dict[int, list[float]] = {}
        for rows in self.runs:
            for number, row in enumerate(rows, start=1):
                if (value := read(row)) is not None:
                    values.setdefault(number, []).append(value)
        return sorted(values), [fmean(values[number]) for number in sorted(values)]

    def metric(self, key: str) -> tuple[list[int], list[float]]:
        """Return the rounds and mean values of one metric, from round 0 if its start is known."""
        rounds, values = self.series(lambda row: row.get(key))
        first = self.start.get(key)
        return (rounds, values) if first is None else ([0, *rounds], [first, *values])

    def has_line(self, key: str) -> bool:
        """Tell whether a metric has two points or more. One alone is better read in a table."""
        return any(self.runs) and len(self.metric(key)[0]) > 1

    def angles(
        self, key: str, pick: Callable[[list[float]], float]
    ) -> tuple[list[int], list[float]]:
        """Return the series of one statistic, `pick`, of each round's angles to the clients."""
        return self.series(lambda row: pick(list(row[key].values())) if row.get(key) else None)


def aligned(runs: Sequence[Sequence[Row]]) -> list[list[Row]]:
    """Pad each seed's rounds so that every stage has one length.

    Where a seed's stage ended early, its last model stands for the rounds that others ran on.
    """
    staged = [{s: list(rows) for s, rows in groupby(run, itemgetter("stage"))} for run in runs]
    result: list[list[Row]] = [[] for _ in runs]
    for stage in dict.fromkeys(stage for stages in staged for stage in stages):
        longest = max(len(stages.get(stage, ())) for stages in staged)
        for padded, stages in zip(result, staged, strict=True):
            rows = stages.get(stage, [])
            kept = {"stage", "loss", "tracer_z", "canary_z", *(key for key, *_ in _METRICS)}
            last = {k: v for k, v in rows[-1].items() if k in kept} if rows else {"stage": stage}
            padded += [*rows, *[last] * (longest - len(rows))]
    return result


def _by_round(axes: Any, curve: Curve) -> None:
    axes.set_title(label(curve.name))
    axes.set_xlabel("round")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def _shade_stages(axes: Any, curve: Curve) -> None:
    stages = [row["stage"] for row in max(curve.runs, key=len)]
    for stage, (name, shade) in _PHASES.items():
        if stage in stages:
            begin = stages.index(stage)
            axes.axvspan(begin, begin + stages.count(stage), color=shade, zorder=0, label=name)
    axes.set(xlim=(0, len(stages)))


def tracer_figure(curves: Sequence[Curve], column: str = "tracer_z") -> Figure | None:
    """Plot a trace's z by round, in one panel per curve. Returns None if no curve has it."""
    if not (curves := [c for c in curves if c.has_line(column)]):
        return None
    every = [-ALARM, ALARM, *(z for curve in curves for z in curve.metric(column)[1])]
    figure, grid = panels(len(curves))
    for axes, curve in zip(grid, curves, strict=True):
        axes.axhspan(-ALARM, ALARM, color=GREEN, alpha=0.15, linewidth=0, label="no trace seen")
        axes.plot(*curve.metric(column), color=RED, marker="o", markersize=2, clip_on=False)
        axes.set(ylim=(min(every) - 1, max(every) + 1), ylabel="z")
        _shade_stages(axes, curve)
        _by_round(axes, curve)
    shared_legend(figure)
    return figure


def loss_figure(curves: Sequence[Curve]) -> Figure | None:
    """Plot the held-out loss by round, which only tasks without classes have."""
    if not (curves := [c for c in curves if c.has_line("loss")]):
        return None
    figure, grid = panels(len(curves))
    for axes, curve in zip(grid, curves, strict=True):
        axes.plot(*curve.metric("loss"), color=BLUE, marker="o", markersize=2)
        axes.set(ylabel="loss")
        _shade_stages(axes, curve)
        _by_round(axes, curve)
    shared_legend(figure)
    return figure


def progress_figure(curves: Sequence[Curve], targets: Mapping[str, float | None]) -> Figure | None:
    """Plot accuracy, ASR and trigger accuracy by round, with `targets` as dotted lines."""
    if not (curves := [c for c in curves if any(c.has_line(key) for key, *_ in _METRICS)]):
        return None
    figure, grid = panels(len(curves))
    for axes, curve in zip(grid, curves, strict=True):
        for key, name, colour in _METRICS:
            rounds, values = curve.metric(key)
            if values:
                axes.plot(rounds, values, color=colour, label=name, marker="o", markersize=2)
            if (target := targets.get(key)) is not None:
                axes.axhline(target, color=colour, linestyle=":", linewidth=0.9)
        axes.set(ylim=(-0.03, 1.03))
        _shade_stages(axes, curve)
        _by_round(axes, curve)
    shared_legend(figure)
    return figure


def norms_figure(curves: Sequence[Curve], styles: Sequence[dict[str, Any]]) -> Figure | None:
    """Plot the norm of each method's forgetting update by round, on a log scale."""
    figure = Figure(figsize=(WIDTH * 0.8, 3.4), layout="constrained")
    axes = figure.add_subplot(yscale="log", xlabel="round", ylabel="norm of the forgetting update")
    longest = 0
    for curve, style in zip(curves, styles, strict=True):
        rounds, norms = curve.series(lambda row: row.get("forget_norm") or None)
        longest = max(longest, len(norms))
        if norms:
            axes.plot(rounds, norms, markersize=4, **style)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    low, high = axes.get_ylim()
    minor = FuncFormatter(lambda value, _: f"{value:g}") if high < 10 * low else NullFormatter()
    axes.yaxis.set_minor_formatter(minor)
    shared_legend(figure, "outside right upper", columns=1)
    return figure if longest > 1 else None


def angles_figure(curves: Sequence[Curve]) -> Figure | None:
    """Plot the angles to the retained clients' updates, before and after the projection."""
    if not (curves := [c for c in curves if len(c.angles("angles_before", fmean)[0]) > 1]):
        return None
    figure, grid = panels(len(curves))
    for axes, curve in zip(grid, curves, strict=True):
        axes.axhline(90, color=GREY, linewidth=0.8)
        for key, name, colour in (
            ("angles_before", "forgetting update (before)", RED),
            ("angles_after", "step taken (after)", BLUE),
        ):
            rounds, means = curve.angles(key, fmean)
            lowest, highest = curve.angles(key, min)[1], curve.angles(key, max)[1]
            axes.fill_between(rounds, lowest, highest, color=colour, alpha=0.2, linewidth=0)
            axes.plot(rounds, means, color=colour, label=name)
        axes.set(ylim=(0, 180), yticks=[0, 45, 90, 135, 180], ylabel="degrees")
        _by_round(axes, curve)
    shared_legend(figure)
    return figure
