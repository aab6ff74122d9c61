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


def _unwrapped(handler: ClientAppCallable) -> tuple[list[Mod], ClientAppCallable]:
    """The mods that a message passes, the outermost first, and the function that it reaches."""
    mods = []
    while inspect.isfunction(handler):
        enclosed = inspect.getclosurevars(handler).nonlocals
        if not {"_mod", "_ffn"} <= enclosed.keys():
            break
        mods.append(enclosed["_mod"])
        handler = enclosed["_ffn"]
    return mods, handler


def bare_training(app: ClientApp) -> ClientAppCallable:
    """The function that trains, without its mods. Its reply must never leave the site."""
    return _unwrapped(app._call or app._registered_funcs["train.default"])[1]


def handler_mods(app: ClientApp, category: str) -> list[Mod]:
    """List the mods of the app's own `train` or `evaluate` handlers, but not the app-wide ones."""
    found: list[Mod] = []
    for name, handler in app._registered_funcs.items():
        if name.startswith(f"{category}."):
            found += [mod for mod in _unwrapped(handler)[0][len(app._mods) :] if mod not in found]
    return found


def mods_for(app: ClientApp, category: str) -> list[Mod]:
    """List every mod that a message to `train` or to `evaluate` passes."""
    return [*app._mods, *handler_mods(app, category)]


def has_local_dp(mods: Sequence[Mod]) -> bool:
    """Tell whether one of the mods is either of Flower's two classes named LocalDpMod."""
    return any(kind.__name__ == "LocalDpMod" for mod in mods for kind in type(mod).__mro__)
