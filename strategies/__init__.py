"""One Flower strategy per unlearning method. The names in ``__all__`` are the public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from clients.instructions import Removal, Task
    from strategies.ascent import Ascent
    from strategies.base import UnlearningStrategy
    from strategies.errors import DivergedError, RoundError
    from strategies.fedavg import Continue, Retrain, Train
    from strategies.fedbu import FedBu
    from strategies.federaser import FedEraser
    from strategies.fedosd import FedOsd
    from strategies.flip import Flip
    from strategies.fugas import Fugas, FugasPaper
    from strategies.fugas_auto import FugasAuto
    from strategies.gdfa import Gdfa
    from strategies.geometry import project_onto_cone, remove_span
    from strategies.options import Options
    from strategies.pgd import Pgd
    from strategies.plan import Plan, Training
    from strategies.recovery import GuardedRecovery
    from strategies.updates import RoundUpdates, Updates, Vector

_MODULES = {
    "clients.instructions": ("Removal", "Task"),
    "strategies.ascent": ("Ascent",),
    "strategies.base": ("UnlearningStrategy",),
    "strategies.errors": ("DivergedError", "RoundError"),
    "strategies.fedavg": ("Continue", "Retrain", "Train"),
    "strategies.fedbu": ("FedBu",),
    "strategies.federaser": ("FedEraser",),
    "strategies.fedosd": ("FedOsd",),
    "strategies.flip": ("Flip",),
    "strategies.fugas": ("Fugas", "FugasPaper"),
    "strategies.fugas_auto": ("FugasAuto",),
    "strategies.gdfa": ("Gdfa",),
    "strategies.geometry": ("project_onto_cone", "remove_span"),
    "strategies.options": ("Options",),
    "strategies.pgd": ("Pgd",),
    "strategies.plan": ("Plan", "Training"),
    "strategies.recovery": ("GuardedRecovery",),
    "strategies.updates": ("RoundUpdates", "Updates", "Vector"),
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
