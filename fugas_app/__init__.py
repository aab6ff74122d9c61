"""The Flower app and the `fugas` command. Only the names in ``__all__`` are public."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fugas_app.offline import shield_ray
from fugas_app.systems import unsupported_system

if TYPE_CHECKING:
    from fugas_app.api import compare, forget, train, tune
    from fugas_app.forgettable.wrapper import Forgettable

__all__ = ["Forgettable", "__version__", "compare", "forget", "shield_ray", "train", "tune"]
__version__ = "0.1.0"


def hidden_package() -> str | None:
    """Say which file of the user's is imported in place of one of our packages, if any is."""
    for package, landmark in (("clients", "own_app/site_mod.py"), ("strategies", "core/base.py")):
        spec = find_spec(package)
        if spec and spec.origin and not (Path(spec.origin).parent / landmark).exists():
            return f'{spec.origin} hides the package "{package}" of FUGAS. Rename it'
    return None


def __getattr__(name: str) -> Any:
    # Lazy, so that the command starts quickly, and a client loads nothing of the server's.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if problem := hidden_package():
        raise ImportError(f"{problem}.")
    if problem := unsupported_system():
        from clients.common.errors import InputError

        raise InputError(problem)
    module = "forgettable.wrapper" if name == "Forgettable" else "api"
    return getattr(import_module(f"fugas_app.{module}"), name)
