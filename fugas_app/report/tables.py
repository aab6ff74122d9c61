"""A table as Markdown and as LaTeX. Every cell stays plain text."""

import re
from collections.abc import Sequence

from fugas_app.events import printable

Cells = Sequence[Sequence[str]]

_LATEX = str.maketrans(
    {c: f"\\{c}" for c in "&%$#_{}"}
    | {c: f"{{{c}}}" for c in "[]*"}  # After a line's "\\", these would be read as its arguments.
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)


def _one_line(cell: str) -> str:
    return printable(cell).replace("\n", " ")


def markdown(cells: Cells) -> str:
    """Format rows of cells as a Markdown table. The first row is the heading."""
    rows = [[re.sub(r"([\\`*_\[\]<>|&~$!#])", r"\\\1", _one_line(c)) for c in row] for row in cells]
    rows.insert(1, ["---"] * len(rows[0]))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def latex(cells: Cells) -> str:
    """Format rows of cells as a LaTeX tabular environment, which needs the booktabs package."""
    heading, *rows = (
        " & ".join(_one_line(c).translate(_LATEX) for c in row) + r" \\" for row in cells
    )
    words = ("Run", "Request", "Method", "Stage", "Verdict")
    begin = rf"\begin{{tabular}}{{{''.join('l' if c in words else 'r' for c in cells[0])}}}"
    return "\n".join(
        [begin, r"\toprule", heading, r"\midrule", *rows, r"\bottomrule", "\\end{tabular}\n"]
    )
