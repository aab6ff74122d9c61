"""Add the sites' sums, and refuse sums that do not go together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from clients.common.errors import InputError, natural_order, quoted, quoted_list
from clients.protocol.exact import MOST_FEATURES, FeatureSpace, Sums, SumsFacts
from clients.protocol.schema import Kind
from strategies.core.updates import Vector

_BROADEST_FIRST: tuple[Kind, ...] = ("category", "date", "number", "truth", "empty")


@dataclass(frozen=True, eq=False)
class Pooled:
    """The sums over all retained samples, as one site that held them all would have them."""

    space: FeatureSpace
    inputs: Vector
    kinds: tuple[Kind, ...]
    classes: tuple[str, ...]
    counts: Vector
    gram: Vector
    """Σ φφᵀ, as a whole matrix."""
    by_class: Vector
    by_target: Vector | None = None


def _difference(ours: FeatureSpace, theirs: FeatureSpace) -> str:
    if differing := set(ours.columns) ^ set(theirs.columns):
        return f"differ in the columns {quoted_list(differing)}. Give all sites the same."
    if ours.backbone != theirs.backbone:
        return "have different files for the pretrained model. Give all sites the same."
    return f"have samples of the shapes {ours.shape} and {theirs.shape}. Give all sites one kind."


def require_addable(sites: Mapping[str, SumsFacts]) -> None:
    """Refuse sums whose features mean different things, or are too many together."""
    (first, ours), *others = sorted(sites.items())
    for client, theirs in others:
        if theirs.has_targets != ours.has_targets:
            raise InputError(f"clients {quoted(first)} and {quoted(client)} differ in the task.")
        if theirs.space != ours.space or len(theirs.kinds) != len(ours.kinds):
            difference = _difference(ours.space, theirs.space)
            raise InputError(f"clients {quoted(first)} and {quoted(client)} {difference}")
    width = len({i for facts in sites.values() for i in facts.inputs}) + ours.space.random
    if width > MOST_FEATURES:
        raise InputError(
            f"the sites' samples give {width:,} features, and the limit is {MOST_FEATURES:,}. "
            "Begin a run with fewer columns of categories, or with a lower exact.features."
        )


def _add_triangle(total: Vector, triangle: Vector, places: Vector) -> None:
    """Add a site's packed triangle to that of all sites, in which its features lie at `places`."""
    if len(triangle) == len(total):
        total += triangle
        return
    starts = places * (places + 1) // 2
    for row, start in enumerate(starts):
        low = row * (row + 1) // 2
        total[start + places[: row + 1]] += triangle[low : low + row + 1]


def pool(
    sites: Mapping[str, SumsFacts], sums: Mapping[str, Sums], order: Sequence[str] = ()
) -> Pooled:
    """Add the sums of `sites`, one at a time. `order` is that of the classes, if they have one.

    They are added afresh, since subtracting a leaver's sums would leave their rounding behind.
    """
    sites = {client: facts for client, facts in sorted(sites.items()) if facts.counts}
    space = next(iter(sites.values())).space
    inputs = np.array(sorted({i for facts in sites.values() for i in facts.inputs}), np.int64)
    held = {name for facts in sites.values() for name in facts.counts}
    classes = [name for name in order if name in held] or sorted(held, key=natural_order)
    width, number = len(inputs) + space.random, {name: n for n, name in enumerate(classes)}
    triangle = np.zeros(width * (width + 1) // 2)
    counts, by_class = np.zeros(len(classes)), np.zeros((len(classes), width))
    by_target = np.zeros(width + 2) if any(f.has_targets for f in sites.values()) else None
    for client, facts in sites.items():
        own, rows = sums[client], [number[name] for name in facts.counts]
        places = np.r_[np.searchsorted(inputs, facts.inputs), np.arange(len(inputs), width)]
        _add_triangle(triangle, own.gram, places)
        by_class[np.ix_(rows, places)] += own.by_class
        if by_target is not None and own.by_target is not None:
            by_target[np.r_[places, -2, -1]] += own.by_target
        counts[rows] += list(facts.counts.values())
    gram, lower = np.zeros((width, width)), np.tri(width, dtype=bool)
    gram[lower] = gram.T[lower] = triangle
    by_column = zip(*(facts.kinds for facts in sites.values()), strict=True)
    kinds = tuple(min(found, key=_BROADEST_FIRST.index) for found in by_column)
    return Pooled(space, inputs, kinds, tuple(classes), counts, gram, by_class, by_target)
