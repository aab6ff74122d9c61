"""What runs beside the data. The names in ``__all__`` are the public interface."""

# ruff: noqa: F401 (the imports for type checkers are exported by `__getattr__`)
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from clients.client import UnlearningClient
    from clients.data.tables.inference import prepare_rows
    from clients.exact.inference import predict_exact
    from clients.local.models import build_model, build_regressor
    from clients.local.objectives import Batch, Objective
    from clients.local.problems import Problem
    from clients.own_app.audit_hook import audit_hook
    from clients.own_app.site_mod import site_mod
    from clients.own_app.traced_dataset import TracedDataset

_IS_FUGAS = True
"""Users often have a module of this name too. `strategies` checks which one it got."""
_MODULES = {
    "Batch": "local.objectives",
    "Objective": "local.objectives",
    "Problem": "local.problems",
    "TracedDataset": "own_app.traced_dataset",
    "UnlearningClient": "client",
    "audit_hook": "own_app.audit_hook",
    "build_model": "local.models",
    "build_regressor": "local.models",
    "predict_exact": "exact.inference",
    "prepare_rows": "data.tables.inference",
    "site_mod": "own_app.site_mod",
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    # Lazy, so that reading settings or answering a handshake does not import torch.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"clients.{_MODULES[name]}"), name)
