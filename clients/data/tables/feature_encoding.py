"""From a table's values to a model's inputs, by the features that all sites have agreed on.

A category is known only by a hash, so no site ever names one, and a new one needs no agreement.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence

import numpy as np

from clients.common.errors import InputError, quoted
from clients.data.samples import Array
from clients.protocol.schema import Column, Feature

TRUTHS = {"no": 0, "n": 0, "false": 0, "yes": 1, "y": 1, "true": 1}
SERVING = {
    "number": ("number", "truth", "empty"),
    "date": ("date", "empty"),
    "category": ("category", "truth", "empty"),
}
"""By agreed kind, the kinds that a site's own column may have."""
_ABSENT = 2


def category_code(text: str) -> int:
    """Hash a category to 24 bits, which a float32 holds exactly. False is 0, and true is 1."""
    word = re.sub(r"^(-?)0*([0-9]+?)(?:[.,]0+)?$", r"\1\2", " ".join(text.casefold().split()))
    code = int.from_bytes(hashlib.sha256(word.encode()).digest()[:3], "big")
    return (TRUTHS | {"0": 0, "1": 1}).get(word, code)


def _category(codes: Array, width: int) -> Array:
    """Encode categories with a 1 in each half of the row, so that two hardly ever look alike."""
    codes, half = np.nan_to_num(codes, nan=_ABSENT).astype(np.int64), width // 2
    inputs, rows = np.zeros((len(codes), width), np.float32), np.arange(len(codes))
    inputs[rows, codes % half] = inputs[rows, half + codes // half % half] = 1
    return inputs


def encoded(raw: Array, features: Sequence[Feature]) -> Array:
    """Turn a table's values into a model's inputs: encode categories, and fill missing cells."""
    parts = []
    for values, feature in zip(raw.T, features, strict=True):
        if feature.kind == "category":
            parts.append(_category(values, feature.width))
        else:
            gaps = np.isnan(values)
            parts.append(np.c_[np.where(gaps, feature.fill, values), gaps][:, : feature.width])
    return np.hstack(parts, dtype=np.float32)


def described_anew(column: Column, values: Array) -> Column:
    """Describe a column by some of its rows, given the values that were read for them."""
    known = values[~np.isnan(values)]
    if not len(known):
        return Column(kind="empty", known=float(not len(values)))
    kind, distinct = column.kind, 0
    if kind in ("category", "truth"):
        kind = "truth" if np.isin(known, (0, 1)).all() else "category"
        distinct = len(np.unique(known))
    return Column(kind=kind, known=len(known) / len(values), distinct=distinct)


def require_kinds(
    names: Sequence[str], kinds: Sequence[Column], features: Sequence[Feature]
) -> None:
    """Refuse a site's columns if they cannot be encoded as the run's features."""
    for place, (name, own) in enumerate(zip(names, kinds, strict=True)):
        agreed = features[place].kind if features else "number"
        if own.kind not in SERVING.get(agreed, ()):
            raise InputError(
                f"its column {quoted(name)} is a {own.kind}, and the run's a {agreed}."
            )
        if own.known < 1 and not features:
            raise InputError(
                f"its column {quoted(name)} has missing cells, and no site had any when the model "
                "was last trained from the start. Fill them, or drop those rows."
            )


def common_column(name: str, columns: Mapping[str, Column]) -> Column:
    """Describe a column across several tables. `columns` is keyed by a name for each table."""
    kinds = {column.kind: place for place, column in columns.items()}
    serving = (kind for kind in kinds if kinds.keys() <= {kind, *SERVING.get(kind, ("empty",))})
    if (kind := next(serving, None)) is None:
        found = " and ".join(f"a {own} in {at}" for own, at in kinds.items() if own != "empty")
        raise InputError(f"the column {quoted(name)} is {found}. Mend it, or see data.categories.")
    known = min(column.known for column in columns.values())
    return Column(kind=kind, known=known, distinct=max(c.distinct for c in columns.values()))
