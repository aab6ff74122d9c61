"""The loss around each model, on the retained and on the forgotten data."""

from collections.abc import Mapping

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from fugas_app.report.figure_style import label
from fugas_app.store.phase import PhaseFolder
from fugas_app.store.tensors import read_arrays

_PARTS = {"keep": "retained", "forget": "forgotten"}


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
