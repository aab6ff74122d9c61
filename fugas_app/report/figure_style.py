"""The look that all figures share, and their way into files."""

import base64
import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from fugas_app.events import printable
from fugas_app.store.files import write_whole
from strategies import RETRAIN

WIDTH = 10
BLUE, RED, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#777777"
_COLOURS = (
    BLUE,
    RED,
    GREEN,
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#882255",
    "#999933",
    "#332288",
    "#44aa99",
    "#8c564b",
    "#9400d3",
    "#6b8e23",
    "#ff69b4",
    "#2f4f4f",
)
_MARKERS = "osD^vP<d>hp"
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "lines.markersize": 3,
    "pdf.fonttype": 42,  # Many publishers refuse the default, Type 3.
    "text.parse_math": False,  # A "$" in a user's label is text.
}


@dataclass(frozen=True)
class Picture:
    """A saved figure, as the page shows it."""

    title: str
    caption: str
    png: Path
    encoded: str
    width: int


Styles = Mapping[str, dict[str, Any]]
"""Each method's arguments for `plot`."""
Drawing = tuple[str, str, str, Callable[[], Figure | None]]
"""File name, title, caption, and the function that draws it, or returns None if it has no data."""


def label(text: str, width: int = 24) -> str:
    """Wrap a user's text for an axis or a legend.

    A space goes before a leading "_", since Matplotlib hides labels that start with one.
    """
    text = textwrap.fill(printable(text).replace("\n", " ")[:200], width)
    return " " + text if text.startswith("_") else text


def method_styles(methods: Sequence[str], names: Mapping[str, str]) -> Styles:
    """Give each method its colour, marker and legend label, alike in all figures."""
    others = [method for method in methods if method not in ("original", RETRAIN)]
    styles: dict[str, dict[str, Any]] = {
        method: {"color": _COLOURS[i % len(_COLOURS)], "marker": _MARKERS[i % len(_MARKERS)]}
        for i, method in enumerate(others)
    }
    styles |= {
        "original": {"color": GREY, "marker": "X"},
        RETRAIN: {"color": "black", "marker": "*"},
    }
    return {m: style | {"label": label(names.get(m, m))} for m, style in styles.items()}


def panels(count: int, height: float = 2.1, **subplot: Any) -> tuple[Figure, list[Any]]:
    """Make a figure with `count` axes, in rows of up to four."""
    columns = min(count, 4)
    rows = math.ceil(count / columns)
    width = WIDTH if columns > 2 else WIDTH * (0.2 + 0.3 * columns)
    figure = Figure(figsize=(width, rows * height + 0.6), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1, **subplot) for i in range(count)]


def shared_legend(figure: Figure, place: Any = "outside lower center", columns: int = 6) -> None:
    """Add one legend for all of a figure's axes, with each label once."""
    entries = {
        name: handle
        for axes in figure.axes
        for handle, name in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if entries:
        figure.legend(list(entries.values()), list(entries), loc=place, ncols=columns)


def draw_all(folder: Path, drawings: Iterable[Drawing]) -> list[Picture]:
    """Draw each figure that has data, and save it in `folder` as PNG and as PDF."""
    pictures = []
    # The warnings are about glyphs that the font lacks; the page's tables show those texts whole.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        for name, title, caption, draw in drawings:
            if (figure := draw()) is None:
                for suffix in ("png", "pdf"):  # An older one may show a client that has left.
                    (folder / f"{name}.{suffix}").unlink(missing_ok=True)
                continue
            png, pdf = io.BytesIO(), io.BytesIO()
            figure.savefig(png, format="png", dpi=150)
            figure.set_layout_engine("none")
            figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
            write_whole(folder / f"{name}.png", png.getvalue())
            write_whole(folder / f"{name}.pdf", pdf.getvalue())
            encoded = base64.b64encode(png.getvalue()).decode()
            width = round(110 * figure.get_figwidth())
            pictures.append(Picture(title, caption, folder / f"{name}.png", encoded, width))
    return pictures
