"""The first step of `fugas-undo`: what goes out of the model, and what the sums become."""

from collections.abc import Collection

import numpy as np

from strategies.core.contributions import START, Contributions
from strategies.core.layout import Layout, flattened
from strategies.core.unopposed import RIDGE, Unopposed
from strategies.core.updates import Weights

PIECES = 3
"""The sum goes back in this many pieces, with a round of repair after each."""


class TakeBack:
    """Takes the sums of `holders` in `record` out of the model `weights`.

    `transposed` holds the places, among the trainable arrays, of those whose inputs are their rows.
    """

    def __init__(
        self,
        record: Contributions,
        holders: Collection[str],
        layout: Layout,
        weights: Weights,
        transposed: Collection[int] = (),
        ridge: float = RIDGE,
        filter_vectors: bool = False,
    ) -> None:
        self._holders, self._layout, self._weights = holders, layout, weights
        model = layout.vector(weights)
        others = [client for client in record if client not in holders]
        self._part = part = Unopposed(
            layout.shaped(np.zeros_like(model) + record.total(holders), weights),
            (layout.shaped(record[client].vector, weights) for client in others),
            len(others),
            transposed,
            ridge,
            filter_vectors,
        )
        # No other client needs these weights, so they return to their first values at once.
        untouched = flattened(part.untouched)
        self.piece = np.where(untouched, 0, flattened(part.taken) / PIECES)
        """What each piece adds to the model."""
        if START in record.store or record.initial is not None:
            first = record.start(model)
        else:
            first = model + flattened(part.taken)
        self.first_model = np.where(untouched, first, model + self.piece)
        """The trainable weights after the first piece."""

    def book(self, record: Contributions) -> None:
        """Change the sums to what they are once all pieces have gone back."""
        layout, weights = self._layout, self._weights
        record.take_back(
            self._holders, lambda own: flattened(self._part.passed_to(layout.shaped(own, weights)))
        )
