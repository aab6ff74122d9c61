"""Read and set what a user's strategy carries from round to round, such as server momentum.

Flower gives a strategy no state dict. So its state is taken to be the attributes that change while
it trains. Those of a strategy that it wraps are named by their path, as in "strategy.m_t".
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from logging import Logger
from pathlib import PurePath
from typing import Any

from flwr.serverapp.strategy import FedAvgM, QFedAvg, Strategy
from flwr.serverapp.strategy.fedopt import FedOpt

from fugas_app.forgettable.arrays import SummedArrays
from fugas_app.forgettable.packing import SCALARS, checksum
from strategies.core.attribution import AdaptiveGain

_MINIMUMS = ("min_available_nodes", "min_train_nodes", "min_evaluate_nodes")
_GATHERED = ("current_arrays", "momentum_vector", "m_t", "v_t")


def nested(strategy: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the strategy and all that it wraps, each with the prefix of its attributes' names."""
    yield prefix, strategy
    for name, value in vars(strategy).items():
        if isinstance(value, Strategy) and prefix.count(".") < 5:
            yield from nested(value, f"{prefix}{name}.")


def attributes(strategy: Strategy) -> dict[str, Any]:
    """All attributes that could be state, by their path."""
    return {
        prefix + name: value
        for prefix, part in nested(strategy)
        for name, value in vars(part).items()
        if not (callable(value) or isinstance(value, Strategy | PurePath | Logger))
    }


def unstorable(strategy: Strategy) -> list[str]:
    """The paths of the attributes that no checkpoint can hold, such as a torch optimizer."""
    modules = [
        prefix + name
        for prefix, part in nested(strategy)
        for name, value in vars(part).items()
        if callable(value) and hasattr(value, "state_dict")
    ]
    return [*modules, *(n for n, value in attributes(strategy).items() if checksum(value) is None)]


def set_attributes(
    strategy: Strategy, values: Mapping[str, Any], cleared: Collection[str] = ()
) -> None:
    """Delete the `cleared` attributes, and then set these values."""
    parts = dict(nested(strategy))
    for path in (*cleared, *values):
        name = path.rpartition(".")[2]
        if (part := parts.get(path.removesuffix(name))) is not None:
            vars(part).pop(name, None)
            vars(part).update({name: values[path]} if path in values else {})


def unused_state(strategy: Strategy) -> dict[str, None]:
    """The state of Flower's own strategies as it is before they have ever trained."""
    return {
        prefix + name: None
        for prefix, part in nested(strategy)
        for name in _GATHERED
        if isinstance(part, FedAvgM | FedOpt | QFedAvg) and name in vars(part)
    }


class Changes:
    """Tells which entries of a mapping differ from what they were when this was made."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._first = {name: checksum(value) for name, value in values.items()}

    def of(self, values: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The changed entries that can be stored, and the names of all entries that cannot."""
        sums = {name: checksum(value) for name, value in values.items()}
        changed = {n: values[n] for n, now in sums.items() if now and now != self._first.get(n)}
        return changed, [name for name, now in sums.items() if now is None]

    def could_store(self, name: str) -> bool:
        """Whether the entry was absent at first, or of a kind that can be stored."""
        return self._first.get(name, True) is not None


def only_scalars(values: Mapping[str, Any]) -> dict[str, Any]:
    """Keep entries such as a decayed rate, and drop any that could hold the sites' updates."""
    return {name: value for name, value in values.items() if isinstance(value, SCALARS)}


def adaptive_gain(strategy: Strategy, summed: SummedArrays) -> AdaptiveGain | None:
    """The gain by which FedAdam, FedYogi or FedAdagrad scaled its last step, if it is one."""
    for _, part in nested(strategy):
        if isinstance(part, FedOpt) and part.v_t and not summed.mismatch(part.v_t):
            return AdaptiveGain(1 / (summed.vector(part.v_t) ** 0.5 + part.tau), part.beta_1)
    return None


def setting_of(strategy: Strategy, name: str, default: Any) -> Any:
    """Read one of FedAvg's arguments from the strategy, or from one that it wraps."""
    return next((vars(part)[name] for _, part in nested(strategy) if name in vars(part)), default)


@contextmanager
def changed_for_now(strategy: Strategy, values: Mapping[str, Any]) -> Iterator[None]:
    """Give some attributes other values within a `with` block."""
    before = {name: value for name, value in attributes(strategy).items() if name in values}
    set_attributes(strategy, values)
    try:
        yield
    finally:
        set_attributes(strategy, before)


def lowered_minimums(strategy: Strategy, left: int, staying: int) -> dict[str, int]:
    """FedAvg's least numbers of nodes, less the sites that are away. It would wait for ever."""
    return {
        path: max(value - left, staying)
        for path, value in attributes(strategy).items()
        if left and path.rpartition(".")[2] in _MINIMUMS and value > staying
    }
