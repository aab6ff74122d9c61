"""Read a table's numbers, written with a decimal point or a decimal comma, without guessing."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clients.common.errors import quoted
from clients.data.samples import Array
from clients.data.tables.table_file import Cells, has, where

_SPACES = "'’ \u00a0\u202f"
_MARKS = {"point": (".", ","), "comma": (",", ".")}
"""By style, the decimal mark and the thousands mark."""


def _pattern(decimal: str, thousands: str) -> str:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands}{_SPACES}][0-9]{{3}})+"
    return rf"^[-+−]?(?:(?:{whole})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?$"


def _fits(cells: Cells, style: str) -> Cells:
    return pc.fill_null(pc.match_substring_regex(cells, _pattern(*_MARKS[style])), True)


def floats(cells: Cells) -> Array:
    with np.errstate(over="ignore"):
        return (
            pc.cast(cells, pa.float64(), safe=False)
            .to_numpy(zero_copy_only=False)
            .astype(np.float32)
        )


def plainly(cells: Cells) -> tuple[Array, str] | None:
    """If it is numbers with no thousands marks: those, and the style of its decimal marks."""
    with suppress(pa.ArrowInvalid):
        point, comma = has(cells, b"."), has(cells, b",")
        floats(pc.replace_substring(cells[:1000], ",", "."))  # Arrow is slow to fail at length.
        if not comma:
            return floats(cells), "point" * point
        if not point:
            return floats(pc.replace_substring(cells, ",", ".")), "comma"
    return None


def non_numbers(cells: Cells) -> Array:
    return where(pc.invert(pc.or_(_fits(cells, "point"), _fits(cells, "comma"))))


@dataclass
class NumberFormat:
    """The one style of a file: the given one, or the one that its cells prove."""

    name: str | None
    usual: str | None
    """Where nothing is proved, this settles cells that hold only its own mark, such as 1.234."""
    proof: str = "data.decimal"
    doubts: list[str] = field(default_factory=list)

    @staticmethod
    def _proves(cells: Cells, style: str) -> bool:
        return not pc.all(_fits(cells, "comma" if style == "point" else "point")).as_py()

    def hear(self, cells: Cells, plain: str | None, place: Callable[[int], str]) -> Iterator[str]:
        """Take one column's evidence, and give its faults. `plain` is as from `plainly`."""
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
            cell = quoted(cells[row].as_py())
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
            self.doubts.append(
                f"{place(int(rows[0]))}: {quoted(cells[int(rows[0])].as_py())} could have a "
                'decimal mark or a thousands mark. Set data.decimal to "point" or "comma".'
            )

    def read(self, cells: Cells) -> Array:
        decimal, thousands = _MARKS[self.name or "point"]
        bare = pc.replace_substring_regex(cells, f"[+{thousands}{_SPACES}]", "")
        return floats(pc.replace_substring(pc.replace_substring(bare, decimal, "."), "−", "-"))
