"""The Flower app and the `fugas` command. Only the names in ``__all__`` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fugas_app.offline import shield_ray
from fugas_app.systems import unsupported_system

if TYPE_CHECKING:
    from fugas_app.api import compare, forget, train, tune
    from fugas_app.forgettable.wrapper import Forgettable

__all__ = ["Forgettable", "__version__", "compare", "forget", "shield_ray", "train", "tune"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Lazy, so that the command starts quickly, and a client loads nothing of the server's.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if problem := unsupported_system():
        from clients.common.errors import InputError

        raise InputError(problem)
    module = "forgettable.wrapper" if name == "Forgettable" else "api"
    return getattr(import_module(f"fugas_app.{module}"), name)
