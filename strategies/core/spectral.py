"""A server step that lengthens the directions in which a round moves little.

It is Nesterov's momentum, followed by a mild form of Muon's orthogonalisation (Jordan et al.,
2024). It reads nothing but the model, the round's mean update and the clients' mean loss.
"""

from collections.abc import MutableMapping
from dataclasses import dataclass

import numpy as np

from strategies.core.updates import Vector, Weights, inner, norm, single_threaded

GAIN = 50.0
"""γ: the factor on a layer's weakest directions. Its strongest keeps its length."""
REACH = 0.2
"""The most that a step may move a layer, as a share of the layer's own length."""
FINE_REACH = 0.05
"""The same for a model that has settled once, which longer steps would shake apart."""
RISE = 1.25
"""A loss that is this many times its running mean shows that the steps were too long."""
MOST_STRIDE = 20.0
"""The largest factor on the whole step, for clients whose rate is far too low."""
_MOST_ROWS = 1024
_VELOCITY, _STRIDE, _TRUST, _LOSS, _REACH = "velocity", "stride", "trust", "loss", "reach"


def lengthened(matrix: Vector, gain: float) -> Vector:
    """Turn each singular value s of a matrix into γs / (1 + (γ − 1) s / s₁).

    The smaller Gram matrix gives them without an SVD. Its side is kept under `_MOST_ROWS`, by
    treating a larger matrix as several.
    """
    if len(matrix) > matrix.shape[1]:
        return lengthened(matrix.T, gain).T
    if len(matrix) > _MOST_ROWS:
        return np.vstack([lengthened(half, gain) for half in np.array_split(matrix, 2)])
    if not (length := norm(matrix.reshape(-1))):
        return matrix
    unit = matrix / length  # The squares of a tiny update would underflow.
    squares, axes = np.linalg.eigh((unit @ unit.T).astype(np.float64))
    factors = gain / (1 + (gain - 1) * np.sqrt(squares.clip(min=0) / squares[-1]))
    return ((axes * factors) @ axes.T).astype(matrix.dtype) @ matrix


@dataclass(frozen=True)
class SpectralStep:
    """The rule, working on a state that its caller keeps from round to round."""

    state: MutableMapping[str, Vector]

    @property
    def trust(self) -> float:
        """From 1 for the whole rule, down to 0 for plain FedAvg."""
        return float(self.state.get(_TRUST, 1))

    def back_off(self) -> None:
        """Drop the momentum, and from now on keep closer to FedAvg."""
        self.state[_TRUST] = np.array(self.trust / 2)
        for key in (_VELOCITY, _STRIDE, _LOSS):
            self.state.pop(key, None)

    def refine(self) -> None:
        """Keep all further steps short."""
        self.state[_REACH] = np.array(FINE_REACH)

    def watch(self, loss: float) -> None:
        """Take in the clients' mean loss in a round, and back off if it has jumped."""
        mean, first = self.state.get(_LOSS, (loss, loss))
        # Once the loss is a small part of the first one, it swings by large factors without harm.
        if loss > RISE * mean + (RISE - 1) * abs(first):
            self.back_off()
        self.state[_LOSS] = np.array([(mean + loss) / 2, first])

    def _stride(self, update: Vector) -> float:
        """While each update points the way of those before it, the steps are too short."""
        velocity = self.state[_VELOCITY]
        cosine = inner(update, velocity) / (norm(update) * norm(velocity) or 1)
        grown = self.state.get(_STRIDE, 1) * np.exp(0.7 * (cosine - 0.2))
        self.state[_STRIDE] = np.array(np.clip(grown, 1, MOST_STRIDE))
        return float(self.state[_STRIDE])

    def step(self, layers: Weights, update: Vector, momentum: float, rate: float) -> Vector:
        """Return the g of θ ← θ − g, from the trainable `layers` and their flat mean `update`."""
        if _VELOCITY not in self.state:
            self.state[_VELOCITY] = np.zeros_like(update)
        stride = self._stride(update)
        self.state[_VELOCITY] = velocity = momentum * self.state.pop(_VELOCITY)
        velocity += update
        step = momentum * velocity
        step += update
        step *= stride
        reach = float(self.state.get(_REACH, REACH))
        ends = np.cumsum([layer.size for layer in layers])[:-1]
        parts = zip(layers, np.split(update, ends), np.split(step, ends), strict=True)
        with single_threaded():
            for layer, plain, own in parts:
                if layer.ndim > 1 and layer.size:
                    own[:] = lengthened(own.reshape(len(layer), -1), GAIN).reshape(-1)
                    # A layer that starts at zero, as LoRA's second factor does, must get going.
                    most = max(reach * norm(layer.reshape(-1)), norm(plain) / (1 - momentum))
                    own *= min(1, most / (norm(own) or 1))
                own[:] = rate * (plain + self.trust * (own - plain))
        return step
