"""The figures of a run's data and of its outcomes."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from safetensors.numpy import load_file

from clients.common.errors import natural_order
from fugas_app.report.figure_style import GREY, RED, WIDTH, Styles, label, panels, shared_legend
from fugas_app.report.results import Line
from fugas_app.store.files import read_stored
from fugas_app.store.phase import PhaseFolder
from fugas_app.store.tensors import read_arrays
from strategies import RETRAIN

MOST_CLIENTS, MOST_NAMED_CLASSES = 30, 20


def mix_figure(
    counts: Mapping[str, Mapping[str, int]], classes: Sequence[str], forgetting: Collection[str]
) -> Figure | None:
    """Draw each client's training samples per class as a heat map, forgetting clients first."""
    if len(classes) < 2:
        return None
    ordered = sorted(counts, key=lambda client: (client not in forgetting, natural_order(client)))
    if not (clients := [client for client in ordered if counts[client]][:MOST_CLIENTS]):
        return None
    table = np.array([[counts[client].get(name, 0) for name in classes] for client in clients])
    figure = Figure(figsize=(WIDTH * 0.8, 1.3 + 0.24 * len(clients)), layout="constrained")
    axes = figure.add_subplot(xlabel="class", ylabel="client")
    image = axes.imshow(table, cmap="Blues", aspect="auto", vmin=0, interpolation="nearest")
    figure.colorbar(image, label="training samples")
    axes.set_yticks(range(len(clients)), [label(client, 24) for client in clients])
    for tick, client in zip(axes.get_yticklabels(), clients, strict=True):
        if client in forgetting:
            tick.set(color=RED, fontweight="bold")
    if len(classes) <= MOST_NAMED_CLASSES:
        axes.set_xticks(
            range(len(classes)), [label(name, 16) for name in classes], rotation=30, ha="right"
        )
        for row, column in np.argwhere(table):
            shade = "white" if table[row, column] > 0.6 * table.max() else "black"
            axes.text(
                column,
                row,
                str(table[row, column]),
                ha="center",
                va="center",
                fontsize=7,
                color=shade,
            )
    return figure


def samples_figure(file: Path) -> Figure | None:
    """Show the sample images that a client sent for the report, if there are any."""
    if not file.exists():
        return None
    rows = sorted(read_stored(file, load_file).items())
    figure = Figure(figsize=(WIDTH * 0.8, 1.05 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), len(rows[0][1]), squeeze=False)
    for (name, images), row in zip(rows, grid, strict=True):
        for axes, image in zip(row, images, strict=True):
            axes.imshow(image.squeeze(), cmap="gray", vmin=0, vmax=255, interpolation="nearest")
            axes.set(xticks=[], yticks=[], frame_on=False)
        row[0].set_ylabel(name)
    return figure


_PARTS = {"keep": "retained", "forget": "forgotten"}

_FORGETTING = {
    "ulira_auc": "U-LiRA AUC",
    "tracer_z": "tracer z",
    "canary_z": "canary z",
    "asr": "ASR",
    "forget_loss": "loss on the forgotten data",
    "js_to_retrain": "JS divergence to Retrain",
    "mia_auc": "MIA AUC",
}


def tradeoff_figure(lines: Sequence[Line], styles: Styles) -> Figure | None:
    """Plot up to two measures of forgetting against utility, with a mark for each stage."""
    utility = "loss" if any(line.values("loss") for line in lines) else "accuracy"
    lines = [line for line in lines if line.stage != "returned" and line.values(utility)]
    columns = [column for column in _FORGETTING if any(line.values(column) for line in lines)][:2]
    if not columns:
        return None
    figure = Figure(figsize=(WIDTH, 4), layout="constrained")
    for place, column in enumerate(columns, start=1):
        axes = figure.add_subplot(
            1, len(columns), place, xlabel=utility, ylabel=_FORGETTING[column]
        )
        axes.xaxis.set_major_locator(MaxNLocator(4))
        for method, style in styles.items():
            points = [
                (n.mean(utility), n.mean(column))
                for n in lines
                if n.method == method and n.values(column)
            ]
            if not points:
                continue
            x, y = np.array(points).T
            size = 14 if method == RETRAIN else 7
            hollow: dict[str, Any] = style | {"label": None, "markerfacecolor": "white"}
            axes.plot(x, y, markersize=size, linewidth=0.7, **hollow)
            axes.plot(x[-1], y[-1], linestyle="", markersize=size, **style)
            if method == RETRAIN:
                axes.axvline(x[-1], color=GREY, linewidth=0.6, linestyle=":", zorder=0)
                axes.axhline(y[-1], color=GREY, linewidth=0.6, linestyle=":", zorder=0)
    shared_legend(figure, "outside right upper", columns=1)
    return figure


def _merits(line: Line, slowest: float) -> dict[str, float]:
    """Scale a method's measures to run from 0 to 1, where 1 is best."""
    scales = {
        "accuracy": ("accuracy", lambda v: v),
        "worst client": ("worst_accuracy", lambda v: v),
        "1 − ASR": ("asr", lambda v: 1 - v),
        "like Retrain": ("js_to_retrain", lambda v: 1 - v / math.log(2)),
        "privacy": ("mia_auc", lambda v: 1 - 2 * abs(v - 0.5)),
        "time saved": ("seconds", lambda v: 1 - v / slowest),
    }
    means = {name: (line.mean(column), scale) for name, (column, scale) in scales.items()}
    return {name: scale(mean) for name, (mean, scale) in means.items() if mean is not None}


def radar_figure(lines: Sequence[Line], styles: Styles) -> Figure | None:
    """Draw one radar chart per method, of its final model's measures beside Retrain's."""
    last = {line.method: line for line in lines if line.stage in ("unlearned", "recovered")}
    slowest = max((line.mean("seconds") or 0 for line in last.values()), default=0) or 1
    merits = {method: _merits(line, slowest) for method, line in last.items()}
    shown = [method for method in merits if method != RETRAIN and len(merits[method]) >= 3]
    if not shown:
        return None
    tallest = max(styles[method]["label"].count("\n") for method in shown)
    figure, grid = panels(len(shown), height=2.3 + 0.2 * tallest, projection="polar")
    for axes, method in zip(grid, shown, strict=True):
        names = list(merits[method])
        angles = np.linspace(0, 2 * np.pi, len(names), endpoint=False)
        if RETRAIN in merits:
            outline = [merits[RETRAIN].get(name, 0) for name in names]
            axes.fill(
                angles,
                outline,
                fill=False,
                linestyle=":",
                edgecolor="black",
                label=styles[RETRAIN]["label"],
            )
        colour = styles[method]["color"]
        axes.fill(angles, list(merits[method].values()), facecolor=(colour, 0.3), edgecolor=colour)
        axes.set(
            theta_offset=np.pi / 2, theta_direction=-1, ylim=(0, 1), yticks=[0.5], yticklabels=[]
        )
        axes.set_xticks(
            angles,
            [name.replace(" ", "\n") if name[0] != "1" else name for name in names],
            fontsize=7.5,
        )
        axes.spines["polar"].set_color("#cccccc")
        axes.grid(color="#dddddd")
        axes.set_title(styles[method]["label"])
    shared_legend(figure)
    return figure


def landscape_figure(phases: Mapping[str, PhaseFolder]) -> Figure | None:
    """Draw the stored loss surfaces as contours, in one column per model that has them."""
    found = {
        name: read_arrays(p.landscape)[0] for name, p in phases.items() if p.landscape.exists()
    }
    if not found:
        return None
    every = np.concatenate([s.ravel() for parts in found.values() for s in parts.values()])
    low, high = np.clip([every.min(), every.max()], [1e-3, 2e-3], [1e3, 2e3])
    levels = np.geomspace(low, high * 1.001, 16)
    figure = Figure(figsize=(1.2 + 2.2 * len(found), 4.8), layout="constrained")
    grid = figure.subplots(2, len(found), squeeze=False, sharex=True, sharey=True)
    for column, (name, parts) in zip(grid.T, found.items(), strict=True):
        column[0].set_title(label(name))
        for axes, part in zip(column, _PARTS, strict=True):
            steps = np.linspace(-1, 1, len(parts[part]))
            drawn = axes.contourf(steps, steps, parts[part].clip(low, high), levels, norm=LogNorm())
            axes.plot(0, 0, "w+", markersize=7)
    for axes, word in zip(grid[:, 0], _PARTS.values(), strict=True):
        axes.set_ylabel(f"{word} data")
    figure.colorbar(drawn, ax=grid, label="loss", ticks=levels[::3], format="%.2g")
    return figure
