"""What runs beside the data. The names in ``__all__`` are the public interface."""

# ruff: noqa: F401 (the imports for type checkers are exported by `__getattr__`)
import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from clients.client import UnlearningClient
    from clients.data.tables.inference import prepare_rows
    from clients.exact.inference import predict_exact
    from clients.local.models import build_model, build_regressor
    from clients.local.objectives import Batch, Objective
    from clients.local.problems import Problem
    from clients.own_app.audit_hook import audit_hook
    from clients.own_app.kept_rows import kept_rows
    from clients.own_app.site_mod import site_mod
    from clients.own_app.start_site import start_site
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
    "kept_rows": "own_app.kept_rows",
    "predict_exact": "exact.inference",
    "prepare_rows": "data.tables.inference",
    "site_mod": "own_app.site_mod",
    "start_site": "own_app.start_site",
}
__all__ = sorted(_MODULES)

# A folder with no __init__.py gives way to any package of its name, wherever that is on the path.
for _folder in (Path(entry, name) for entry in sys.path for name in ("clients", "strategies")):
    if not (_folder / "__init__.py").exists() and (_file := next(_folder.glob("*.py"), None)):
        raise ImportError(
            f'the package "{_folder.name}" of FUGAS hides {_file.absolute()}. Rename that folder.'
        )


def __getattr__(name: str) -> Any:
    # Lazy, so that reading settings or answering a handshake does not import torch.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"clients.{_MODULES[name]}"), name)
