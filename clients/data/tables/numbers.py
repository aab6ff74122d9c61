"""Read a table's numbers, written with a decimal point or a decimal comma, without guessing."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clients.common.errors import quoted_data
from clients.data.samples import Array
from clients.data.tables.table_file import Cells, any_cell_contains, where

_SPACES = "'’ \u00a0\u202f"
_MARKS = {"point": (".", ","), "comma": (",", ".")}
"""By style, the decimal mark and the thousands mark."""


def _pattern(decimal: str, thousands: str) -> str:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands}{_SPACES}][0-9]{{3}})+"
    return rf"^[-+−]?(?:(?:{whole})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?$"


def _fits(cells: Cells, style: str) -> Cells:
    return pc.fill_null(pc.match_substring_regex(cells, _pattern(*_MARKS[style])), True)


def floats(cells: Cells) -> Array:
    """Convert numbers, or texts that Arrow can parse as numbers, to float32."""
    with np.errstate(over="ignore"):
        return (
            pc.cast(cells, pa.float64(), safe=False)
            .to_numpy(zero_copy_only=False)
            .astype(np.float32)
        )


def plain_numbers(cells: Cells) -> tuple[Array, str] | None:
    """Read a column of numbers that have no thousands marks, or return None.

    The result also names the decimal mark that was seen: "point", "comma", or "" for none.
    """
    with suppress(pa.ArrowInvalid):
        point, comma = any_cell_contains(cells, b"."), any_cell_contains(cells, b",")
        if len(cells) > 1000:  # Arrow is slow to fail at length.
            floats(pc.replace_substring(cells[:1000], ",", "."))
        if not comma:
            return floats(cells), "point" if point else ""
        if not point:
            return floats(pc.replace_substring(cells, ",", ".")), "comma"
    return None


def non_numbers(cells: Cells) -> Array:
    """Return the rows whose cells are numbers neither with a decimal point nor with a comma."""
    return where(pc.invert(pc.or_(_fits(cells, "point"), _fits(cells, "comma"))))


@dataclass
class NumberFormat:
    """Tracks a file's decimal mark: the one in `data.decimal`, or the one that its cells prove."""

    name: str | None
    usual: str | None
    """Where nothing is proved, this settles cells that hold only its own mark, such as 1.234."""
    proof: str = "data.decimal"
    doubts: list[str] = field(default_factory=list)

    @staticmethod
    def _proves(cells: Cells, style: str) -> bool:
        return not pc.all(_fits(cells, "comma" if style == "point" else "point")).as_py()

    def learn_from(
        self, cells: Cells, plain: str | None, place: Callable[[int], str]
    ) -> Iterator[str]:
        """Learn the decimal mark from a column, and yield a fault for a cell that has the other.

        `plain` is the mark that `plain_numbers` found in the column, if it could read it.
        """
        if plain == "" or (plain and plain == self.name):
            return
        if plain and self.name is None and self._proves(cells[:1000], plain):
            cells = cells[:1000]
        fits = {style: _fits(cells, style) for style in _MARKS}
        proving = {
            s: where(pc.and_not(fits[s], fits[other]))
            for s, other in (tuple(_MARKS), tuple(_MARKS)[::-1])
        }
        for row, style in sorted(
            (int(rows[0]), style) for style, rows in proving.items() if len(rows)
        ):
            cell = quoted_data(cells[row].as_py(), "the number")
            if self.name is None:
                self.name, self.proof = style, f"{cell} at {place(row)}"
            elif self.name != style:
                yield (
                    f"{place(row)}: {cell} has a decimal {style}, but {self.proof} has a decimal "
                    f"{self.name}. Use one style in the file."
                )
        marked = "[,]" if self.usual == "point" else "[,.]"
        if self.name is None and len(
            rows := where(pc.fill_null(pc.match_substring_regex(cells, marked), False))
        ):
            cell = quoted_data(cells[int(rows[0])].as_py(), "the number")
            self.doubts.append(
                f"{place(int(rows[0]))}: {cell} could have a "
                'decimal mark or a thousands mark. Set data.decimal to "point" or "comma".'
            )

    def read(self, cells: Cells) -> Array:
        """Read a column's numbers with the file's decimal and thousands marks."""
        decimal, thousands = _MARKS[self.name or "point"]
        bare = pc.replace_substring_regex(cells, f"[+{thousands}{_SPACES}]", "")
        return floats(pc.replace_substring(pc.replace_substring(bare, decimal, "."), "−", "-"))
