"""One Flower strategy per unlearning method. The names in ``__all__`` are the public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from clients.protocol.instructions import Removal, Task
    from strategies.ascent import Ascent
    from strategies.core.base import UnlearningStrategy
    from strategies.core.errors import DivergedError, RoundError
    from strategies.core.fedavg import Continue, Retrain, Train
    from strategies.core.geometry import project_onto_cone, remove_span
    from strategies.core.options import Options
    from strategies.core.plan import Plan, Training
    from strategies.core.recovery import GuardedRecovery
    from strategies.core.updates import RoundUpdates, Updates, Vector
    from strategies.fedbu import FedBu
    from strategies.federaser import FedEraser
    from strategies.fedosd import FedOsd
    from strategies.flip import Flip
    from strategies.fugas import Fugas, FugasPaper
    from strategies.fugas_auto import FugasAuto
    from strategies.gdfa import Gdfa
    from strategies.pgd import Pgd

_MODULES = {
    "clients.protocol.instructions": ("Removal", "Task"),
    "strategies.ascent": ("Ascent",),
    "strategies.core.base": ("UnlearningStrategy",),
    "strategies.core.errors": ("DivergedError", "RoundError"),
    "strategies.core.fedavg": ("Continue", "Retrain", "Train"),
    "strategies.fedbu": ("FedBu",),
    "strategies.federaser": ("FedEraser",),
    "strategies.fedosd": ("FedOsd",),
    "strategies.flip": ("Flip",),
    "strategies.fugas": ("Fugas", "FugasPaper"),
    "strategies.fugas_auto": ("FugasAuto",),
    "strategies.gdfa": ("Gdfa",),
    "strategies.core.geometry": ("project_onto_cone", "remove_span"),
    "strategies.core.options": ("Options",),
    "strategies.pgd": ("Pgd",),
    "strategies.core.plan": ("Plan", "Training"),
    "strategies.core.recovery": ("GuardedRecovery",),
    "strategies.core.updates": ("RoundUpdates", "Updates", "Vector"),
}

__all__ = [
    "Ascent", "Continue", "DivergedError", "FedBu", "FedEraser", "FedOsd", "Flip", "Fugas",
    "FugasAuto", "FugasPaper", "Gdfa", "GuardedRecovery", "Options", "Pgd", "Plan", "Removal",
    "Retrain", "RoundError", "RoundUpdates", "Task", "Train", "Training", "UnlearningStrategy",
    "Updates", "Vector", "project_onto_cone", "remove_span",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    # Lazy, so that checking settings imports neither Flower nor a solver.
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
