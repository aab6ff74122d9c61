"""Read a table's numbers, written with a decimal point or a decimal comma, without guessing."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from clients.common.errors import InputError, quoted
from clients.data.samples import Array

_SPACES = "'’ \u00a0\u202f"


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands}{_SPACES}][0-9]{{3}})+"
    return re.compile(
        rf"[-+−]?(?:(?:{whole})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    )


_PATTERNS = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}
_PLAIN = {
    "point": str.maketrans({"−": "-"} | dict.fromkeys("," + _SPACES, "")),
    "comma": str.maketrans({"−": "-", ",": "."} | dict.fromkeys("." + _SPACES, "")),
}


def parse_numbers(
    cells: Sequence[str], place: Callable[[int], str], decimal: str | None, usual: str | None
) -> Array:
    """Parse all cells in one style: `decimal` if given, else the one that the cells prove.

    Where they prove none, `usual` settles it for cells that hold only its own mark, such as 1.234
    in a comma-separated file. `place` words a cell's position for an error.
    """
    style, proof = decimal, "data.decimal"
    doubtful = []
    for index, cell in enumerate(cells):
        fits = [name for name, pattern in _PATTERNS.items() if pattern.fullmatch(cell)]
        if not fits:
            problem = f"{quoted(cell)} is not a number" if cell else "the cell is empty"
            raise InputError(
                f"{place(index)}: {problem}. Mend it, or list the column in data.ignore-columns."
            )
        if len(fits) == 1:
            if style is None:
                style, proof = fits[0], f"{quoted(cell)} at {place(index)}"
            elif style != fits[0]:
                raise InputError(
                    f"{place(index)}: {quoted(cell)} has a decimal {fits[0]}, "
                    f"but {proof} has a decimal {style}. Use one style in the file."
                )
        elif "," in cell or ("." in cell and usual != "point"):
            doubtful.append(index)
    if style is None and doubtful:
        raise InputError(
            f"{place(doubtful[0])}: {quoted(cells[doubtful[0]])} could have a decimal mark or a "
            'thousands mark. Set data.decimal to "point" or "comma".'
        )
    plain = _PLAIN[style or "point"]
    with np.errstate(over="ignore"):
        values = np.array([float(cell.translate(plain)) for cell in cells], dtype=np.float32)
    for position in np.flatnonzero(~np.isfinite(values))[:1]:
        raise InputError(f"{place(int(position))}: the number is too large for 32 bits.")
    return values
