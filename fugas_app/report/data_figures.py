"""Figures that show the clients' data."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from safetensors.numpy import load_file

from clients.common.errors import natural_order
from fugas_app.report.figure_style import RED, WIDTH, label
from fugas_app.store.files import read_stored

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
