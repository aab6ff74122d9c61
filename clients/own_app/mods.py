"""Find the mods that an app has put around its handlers, so that no message of ours avoids them.

Flower offers no public way to list them. This file reads the closures that `make_ffn` builds.
"""

import inspect
from collections.abc import Sequence

from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod
from flwr.clientapp.typing import ClientAppCallable, Mod

SECURE_AGGREGATION = (
    "the app uses secure aggregation, which hides each site's update from the server. Unlearning "
    "needs those single updates, so no update was sent"
)


def mods_around(handler: ClientAppCallable) -> list[Mod]:
    """List the mods that a message passes on its way to the handler, the outermost first."""
    mods = []
    while inspect.isfunction(handler):
        enclosed = inspect.getclosurevars(handler).nonlocals
        if not {"_mod", "_ffn"} <= enclosed.keys():
            break
        mods.append(enclosed["_mod"])
        handler = enclosed["_ffn"]
    return mods


def handler_mods(app: ClientApp, category: str) -> list[Mod]:
    """List the mods of the app's own `train` or `evaluate` handlers, but not the app-wide ones."""
    found: list[Mod] = []
    for name, handler in app._registered_funcs.items():
        if name.startswith(f"{category}."):
            found += [mod for mod in mods_around(handler)[len(app._mods) :] if mod not in found]
    return found


def training_mods(app: ClientApp) -> list[Mod]:
    """List every mod that a message to train passes."""
    return [*app._mods, *handler_mods(app, "train")]


def has_secure_aggregation(mods: Sequence[Mod]) -> bool:
    """Tell whether one of the mods is Flower's SecAgg or SecAgg+."""
    return any(getattr(mod, "__name__", "") in ("secagg_mod", "secaggplus_mod") for mod in mods)


def has_local_dp(mods: Sequence[Mod]) -> bool:
    """Tell whether one of the mods is Flower's local differential privacy."""
    return any(isinstance(mod, LocalDpMod) for mod in mods)
