"""Agree on how a table's columns become inputs, from the sites' counts and means alone."""

from collections.abc import Collection, Sequence

import numpy as np

from clients.common.errors import InputError, quoted
from clients.data.tables.feature_encoding import common_column
from clients.protocol.problems import REGRESSION
from clients.protocol.run_setup import HandshakeReply
from clients.protocol.schema import Column, Feature, Schema

Scaling = list[tuple[float, float]]


def _coarse_scaling(handshakes: Sequence[HandshakeReply]) -> Scaling:
    """Each column's centre and scale. They are rounded coarsely, since they outlive unlearning."""
    told = [g for g in handshakes if g.column_means and g.profile]
    if not told:
        return []
    means = np.array([g.column_means for g in told])
    counts = np.array([[g.profile.count("all")] for g in told if g.profile], float)
    counts = counts * np.array([[c.known for c in g.columns] or [1] for g in told]) + 1e-12
    mean, square = ((means * counts[..., None]).sum(axis=0) / counts.sum(axis=0)[:, None]).T
    spread = np.sqrt(np.maximum(square - mean**2, 0))
    # A smaller spread is lost in the rounding of the mean square, but may be there.
    least = 1e-6 * np.abs(mean)
    scale = 2.0 ** np.round(np.log2(np.where(spread > least, spread, np.maximum(least, 1))))
    return list(zip((np.round(2 * mean / scale) * scale / 2).tolist(), scale.tolist(), strict=True))


def target_level(
    handshakes: Sequence[HandshakeReply], may_be_constant: bool = False
) -> tuple[float, float]:
    """A regression target's centre and scale.

    The scale is rounded less than a column's, so that a loss hardly depends on the target's units.
    """
    told = [
        (h.target_means, h.profile.count("all")) for h in handshakes if h.target_means and h.profile
    ]
    mean, square = np.average([means for means, _ in told], 0, [count for _, count in told])
    spread = np.sqrt(max(square - mean**2, 0))
    if not spread > 1e-6 * abs(mean):
        if not may_be_constant:
            raise InputError(
                "the target is the same in all samples, to six digits. Check data.label-column, or "
                "subtract what all its values share."
            )
        spread = abs(mean) or 1
    scale = float(2 ** (np.round(8 * np.log2(spread)) / 8))
    return float(np.round(2 * mean / scale) * scale / 2), scale


def canary_levels(form: Schema, scaling: Scaling, handshakes: Sequence[HandshakeReply]) -> Scaling:
    """The centre and scale of the inputs around which canaries are made. A table has `scaling`."""
    if form.columns:
        return scaling
    told = [g.model_copy(update={"column_means": g.input_means, "columns": ()}) for g in handshakes]
    return _coarse_scaling(told)


def _feature(column: Column, centre: float) -> Feature:
    if column.kind == "category":
        return Feature(
            kind="category",
            width=int(np.clip(2 ** np.ceil(np.log2(4 * column.distinct + 1)), 64, 512)),
        )
    return Feature(
        kind="date" if column.kind == "date" else "number",
        fill=centre,
        width=1 + (column.known < 1),
    )


def with_features(
    form: Schema, handshakes: Sequence[HandshakeReply], categories: Collection[str] = ()
) -> tuple[Schema, Scaling]:
    """Add the columns' encodings to the schema. Also returns each input's centre and scale."""
    told = {
        f"client {quoted(g.profile.client)}": g.columns
        for g in handshakes
        if g.profile and g.columns
    }
    columns = [
        common_column(name, {client: own[place] for client, own in told.items()})
        for place, name in enumerate(form.columns)
    ]
    columns = [
        column.model_copy(update={"kind": "category"}) if name in categories else column
        for name, column in zip(form.columns, columns, strict=True)
    ]
    if any(column.kind == "text" for column in columns):
        return form.model_copy(update={"features": (Feature(kind="text"),)}), []
    scaling = _coarse_scaling(handshakes)
    if all(column.kind == "number" and column.known == 1 for column in columns):
        return form, scaling
    features = [
        _feature(column, centre) for column, (centre, _) in zip(columns, scaling, strict=True)
    ]
    inputs = _per_input(features, scaling)
    return form.model_copy(update={"features": tuple(features), "shape": (len(inputs),)}), inputs


def rescaled(form: Schema, handshakes: Sequence[HandshakeReply]) -> tuple[Schema, Scaling]:
    """Give a schema the centres and scales that these sites report. Its inputs stay the same."""
    scaling = _coarse_scaling(handshakes)
    if form.features and not form.is_text:
        features = [
            feature if feature.kind == "category" else feature.model_copy(update={"fill": centre})
            for feature, (centre, _) in zip(form.features, scaling, strict=True)
        ]
        form = form.model_copy(update={"features": tuple(features)})
        scaling = _per_input(features, scaling)
    return _with_levels(form, scaling, handshakes), scaling


def reencoded(
    form: Schema, handshakes: Sequence[HandshakeReply], categories: Collection[str]
) -> tuple[Schema, Scaling]:
    """Give a schema the inputs, centres and scales that a new run of these sites would get.

    The columns in `categories` are categories, whatever is left in them.
    """
    if form.columns and not form.is_text:
        form = form.model_copy(update={"features": (), "shape": (len(form.columns),)})
    form, scaling = with_features(form, handshakes, categories)
    return _with_levels(form, scaling, handshakes), scaling


def _with_levels(form: Schema, scaling: Scaling, handshakes: Sequence[HandshakeReply]) -> Schema:
    if form.canary_levels:
        levels = tuple(canary_levels(form, scaling, handshakes))
        form = form.model_copy(update={"canary_levels": levels})
    if form.task == REGRESSION:
        # A request must be honoured, even if it takes all the variety out of the targets.
        centre, scale = target_level(handshakes, may_be_constant=True)
        form = form.model_copy(update={"target_centre": centre, "target_scale": scale})
    return form


def _per_input(features: Sequence[Feature], scaling: Scaling) -> Scaling:
    inputs: Scaling = []
    for feature, own in zip(features, scaling, strict=True):
        inputs += [
            (0.0, 1.0) if feature.kind == "category" else own,
            *[(0.0, 1.0)] * (feature.width - 1),
        ]
    return inputs
