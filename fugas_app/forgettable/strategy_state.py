"""Read and set what a user's strategy carries from round to round, such as server momentum.

Flower gives a strategy no state dict. So its state is taken to be the attributes that change while
it trains. Those of a strategy that it wraps are named by their path, as in "strategy.m_t".
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from logging import Logger
from pathlib import PurePath
from typing import Any

import numpy as np
from flwr.common import ndarrays_to_parameters
from flwr.server import strategy as older
from flwr.serverapp.strategy import FedAvgM, FedXgbBagging, QFedAvg, Strategy
from flwr.serverapp.strategy.fedopt import FedOpt

from fugas_app.forgettable.arrays import Arrays, SummedArrays
from fugas_app.forgettable.packing import SCALARS, checksum
from strategies.core.attribution import AdaptiveGain
from strategies.core.central_dp import is_central_dp
from strategies.core.updates import Vector

_MINIMUMS = (
    *("min_available_nodes", "min_train_nodes", "min_evaluate_nodes", "num_sampled_clients"),
    *("min_available_clients", "min_fit_clients", "min_evaluate_clients"),
)
_GATHERED = ("current_arrays", "current_bst", "momentum_vector", "m_t", "v_t")
_STRATEGIES = (Strategy, older.Strategy)


def nested(strategy: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the strategy and all that it wraps, each with the prefix of its attributes' names."""
    yield prefix, strategy
    for name, value in vars(strategy).items():
        if isinstance(value, _STRATEGIES) and prefix.count(".") < 5:
            yield from nested(value, f"{prefix}{name}.")


def central_dp(strategy: Strategy) -> dict[str, Any]:
    """Flower's wrappers for central differential privacy in a strategy, by their prefix."""
    return {prefix: part for prefix, part in nested(strategy) if is_central_dp(part)}


def _every_attribute(strategy: Strategy) -> dict[str, Any]:
    return {at + name: v for at, part in nested(strategy) for name, v in vars(part).items()}


def attributes(strategy: Strategy) -> dict[str, Any]:
    """All attributes that could be state, by their path. A privacy budget stays spent."""
    return {
        path: value
        for path, value in _every_attribute(strategy).items()
        if not (callable(value) or isinstance(value, (*_STRATEGIES, PurePath, Logger)))
        if path.rpartition(".")[2] != "accountant"
    }


def storable(strategy: Strategy) -> dict[str, Any]:
    """The attributes that a checkpoint can hold."""
    return {n: value for n, value in attributes(strategy).items() if checksum(value) is not None}


def unstorable(strategy: Strategy) -> dict[str, Any]:
    """The attributes that no checkpoint can hold, such as a torch optimizer."""
    found = _every_attribute(strategy).items()
    modules = {n: v for n, v in found if callable(v) and hasattr(v, "state_dict")}
    return modules | {n: v for n, v in attributes(strategy).items() if checksum(v) is None}


def tensors_in(value: Any, depth: int = 5) -> Iterator[Vector]:
    """Yield the arrays and tensors that can be found in an object of any kind."""
    if isinstance(value, np.ndarray):
        yield value
    elif hasattr(type(value), "detach") and hasattr(value, "float"):
        yield value.detach().cpu().float().numpy()
    elif depth:
        if callable(value) and hasattr(value, "state_dict"):
            value = value.state_dict()
        if not isinstance(value, Mapping | list | tuple):
            value = getattr(value, "__dict__", ())
        for item in list(value.values() if isinstance(value, Mapping) else value):
            yield from tensors_in(item, depth - 1)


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


def unused_state(strategy: Strategy, model: Arrays) -> dict[str, Any]:
    """The state of Flower's own strategies, as if they were about to begin from this model.

    Those of the older API step from their own copy of the model, whichever they are given.
    """
    state: dict[str, Any] = {}
    for prefix, part in nested(strategy):
        values: dict[str, Any] = {}
        if isinstance(part, FedAvgM | FedOpt | QFedAvg | FedXgbBagging | older.FedOpt):
            values = {name: None for name in _GATHERED if name in vars(part)}
        if isinstance(part, older.FedOpt):
            values["current_weights"] = [np.array(array) for array in model.values()]
        if isinstance(part, older.FedAvgM):
            values["initial_parameters"] = ndarrays_to_parameters(list(model.values()))
            values["momentum_vector"] = [np.zeros_like(array) for array in model.values()]
        state |= {prefix + name: value for name, value in values.items()}
    return state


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


def lowered_minimums(strategy: Strategy, left: float, staying: int) -> dict[str, int]:
    """FedAvg's least numbers of nodes, less the sites that are away. It would wait for ever."""
    return {
        path: int(max(value - left, staying))
        for path, value in attributes(strategy).items()
        if left and path.rpartition(".")[2] in _MINIMUMS and value > staying
    }


def noise_for(strategy: Strategy, sites: int, shrunk_by: float) -> dict[str, float]:
    """Settings of central DP that hide a site as well as before, in a mean of these `sites`.

    Flower divides its noise by a fixed number of sites. With `shrunk_by` times fewer samples in
    the mean, each site has that much more weight in it.
    """
    values = {}
    for prefix, part in central_dp(strategy).items():
        if "num_sampled_clients" not in vars(part):  # It only has such a name.
            continue
        count = values[f"{prefix}num_sampled_clients"] = min(part.num_sampled_clients, sites)
        more = max(1, shrunk_by * count / part.num_sampled_clients)
        values[f"{prefix}noise_multiplier"] = more * part.noise_multiplier
    return values
