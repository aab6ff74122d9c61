"""Notice Flower's wrappers for central differential privacy, whose promise unlearning would break.

They add noise to the mean of a round. The single updates that the server would record have none,
and the noise is too small for a step that is not a mean.
"""

import traceback

from strategies.core.errors import RoundError


def is_central_dp(strategy: object) -> bool:
    """Tell whether this is one of those wrappers, of either of Flower's APIs, or a subclass."""
    names = (kind.__name__ for kind in type(strategy).__mro__)
    return any(name.startswith(("DifferentialPrivacy", "DPFedAvg")) for name in names)


def has_central_dp_caller() -> bool:
    """Tell whether such a wrapper is among the callers. It leaves no other mark."""
    return any(is_central_dp(frame.f_locals.get("self")) for frame, _ in traceback.walk_stack(None))


def refuse_central_dp_caller() -> None:
    """Raise if there is one."""
    if has_central_dp_caller():
        raise RoundError(
            "a wrapper for central differential privacy adds noise that suits a plain mean. An "
            "unlearning step is no such mean, and the sums of Plan(sums=...) would hold the "
            "updates without the noise. Use Train and Retrain with no sums, or LocalDpMod"
        )
