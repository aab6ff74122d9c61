"""Find the mods that an app has put around its handlers, so that no message of ours avoids them.

Flower offers no public way to list them. This file reads the closures that `make_ffn` builds.
"""

import inspect
import traceback
from collections.abc import Sequence

from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable, Mod


def calling_app() -> ClientApp:
    """Find the app whose message is being handled. Flower does not tell a mod."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next(caller for caller in callers if isinstance(caller, ClientApp))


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


def mods_for(app: ClientApp, category: str) -> list[Mod]:
    """List every mod that a message to `train` or to `evaluate` passes."""
    return [*app._mods, *handler_mods(app, category)]


def has_secure_aggregation(mods: Sequence[Mod]) -> bool:
    """Tell whether one of the mods is Flower's SecAgg or SecAgg+."""
    return any(getattr(mod, "__name__", "") in ("secagg_mod", "secaggplus_mod") for mod in mods)


def has_local_dp(mods: Sequence[Mod]) -> bool:
    """Tell whether one of the mods is either of Flower's two classes named LocalDpMod."""
    return any(kind.__name__ == "LocalDpMod" for mod in mods for kind in type(mod).__mro__)
