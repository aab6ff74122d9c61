"""One Flower strategy per unlearning method. The names in ``__all__`` are the public interface."""

# ruff: noqa: F401 (the imports for type checkers are exported by `__getattr__`)
from importlib import import_module
from typing import TYPE_CHECKING, Any

import clients

if not hasattr(clients, "_IS_FUGAS"):
    raise ImportError(f'{clients.__file__} hides the package "clients" of FUGAS. Rename it.')

METHODS = {
    "retrain": "strategies.retrain:Retrain",
    "fast-retrain": "strategies.fast_retrain:FastRetrain",
    "continue": "strategies.core.fedavg:Continue",
    "fugas": "strategies.fugas:Fugas",
    "fugas-undo": "strategies.fugas_undo:FugasUndo",
    "fugas-paper": "strategies.fugas:FugasPaper",
    "fedosd": "strategies.fedosd:FedOsd",
    "federaser": "strategies.federaser:FedEraser",
    "pgd": "strategies.pgd:Pgd",
    "fedbu": "strategies.fedbu:FedBu",
    "gdfa": "strategies.gdfa:Gdfa",
    "ascent": "strategies.ascent:Ascent",
    "flip": "strategies.flip:Flip",
    "puf": "strategies.puf:Puf",
    "not": "strategies.negation:Not",
    "fedquit": "strategies.fedquit:FedQuit",
    "graddiff": "strategies.graddiff:GradDiff",
    "npo": "strategies.npo:Npo",
    "simnpo": "strategies.simnpo:SimNpo",
}
"""Every built-in method. Its line here is all the registration that it needs."""

RETRAIN = "retrain"
"""The method that the audit compares with."""
RETRAININGS = (RETRAIN, "fast-retrain")
"""The methods whose model never saw the data, so that they remove it for certain."""
EXACT = "exact"
"""The value of `train.mode`, the method and the verdict of a head that is solved from sums."""
CERTAIN_METHODS = (*RETRAININGS, EXACT)
DEFAULT_METHOD = "fast-retrain"
UNDO = "fugas-undo"
FUGAS_PAPER = "fugas-paper"
CONTINUE = "continue"
"""The control, which only trains on."""
DEFAULT_COMPARISON = (RETRAIN, CONTINUE, "fugas")

TRUSTED_METHODS = (*RETRAININGS, CONTINUE, "fugas-undo", "federaser")
"""The methods that treat a site's canaries as they treat its data. docs/audit.md shows how."""

if TYPE_CHECKING:
    from clients.protocol.instructions import Removal, Task
    from clients.protocol.recipe import Recipe
    from strategies.ascent import Ascent
    from strategies.core.base import UnlearningStrategy
    from strategies.core.errors import DivergedError, RoundError
    from strategies.core.fedavg import Continue, GuardedRecovery, Train
    from strategies.core.geometry import project_onto_cone, remove_span
    from strategies.core.options import Options
    from strategies.core.plan import Goal, Plan, Training
    from strategies.core.updates import RoundUpdates, Updates, Vector
    from strategies.fast_retrain import FastRetrain
    from strategies.fedbu import FedBu
    from strategies.federaser import FedEraser
    from strategies.fedosd import FedOsd
    from strategies.fedquit import FedQuit
    from strategies.flip import Flip
    from strategies.fugas import Fugas, FugasPaper
    from strategies.fugas_undo import FugasUndo
    from strategies.gdfa import Gdfa
    from strategies.graddiff import GradDiff
    from strategies.negation import Not
    from strategies.npo import Npo
    from strategies.pgd import Pgd
    from strategies.puf import Puf
    from strategies.retrain import Retrain
    from strategies.simnpo import SimNpo

_MACHINERY = {
    "clients.protocol.instructions": ("Removal", "Task"),
    "clients.protocol.recipe": ("Recipe",),
    "strategies.core.base": ("UnlearningStrategy",),
    "strategies.core.errors": ("DivergedError", "RoundError"),
    "strategies.core.fedavg": ("GuardedRecovery", "Train"),
    "strategies.core.geometry": ("project_onto_cone", "remove_span"),
    "strategies.core.options": ("Options",),
    "strategies.core.plan": ("Goal", "Plan", "Training"),
    "strategies.core.updates": ("RoundUpdates", "Updates", "Vector"),
}
_HOMES = {name: module for module, names in _MACHINERY.items() for name in names}
_HOMES |= {name: module for module, name in (place.split(":") for place in METHODS.values())}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    # Lazy, so that help and most refusals import neither Flower nor a solver.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
