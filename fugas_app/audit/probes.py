"""The probes behind a verdict. Each compares a model with what never seeing the data gives."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fugas_app.audit.attacks import FEWEST_SAMPLES
from fugas_app.audit.evidence import Evidence
from fugas_app.audit.measures import Share

STANDARD_ERRORS = 3
_ATTACKS = {"mia": "the loss attack", "rmia": "RMIA", "classifier": "the classifier attack"}


@dataclass(frozen=True)
class Yardstick:
    """The models that another is judged by."""

    original: Evidence
    retrain: Evidence | None = None
    second: Evidence | None = None


@dataclass(frozen=True)
class Probe:
    key: str
    name: str
    value: float
    target: float
    tolerance: float
    direction: int = 1
    """1 if knowing the data raises the value, −1 if it lowers it."""
    two_sided: bool = False

    @property
    def excess(self) -> float:
        """How far the value lies from its target toward knowing the data, in tolerances."""
        return self.direction * (self.value - self.target) / self.tolerance

    @property
    def alarmed(self) -> bool:
        return self.excess > 1 or (self.two_sided and self.excess < -1)

    def __str__(self) -> str:
        return f"{self.name} is {self.value:.2f} where {self.target:.2f} is expected"


def _share_probe(
    key: str,
    name: str,
    read: Callable[[Evidence], Share],
    model: Evidence,
    yardstick: Yardstick,
    unaided: Share,
    least: float,
    direction: int = 1,
) -> Iterator[Probe]:
    """`unaided` stands in for Retrain's value where there is no Retrain."""
    share = read(model)
    target = read(yardstick.retrain) if yardstick.retrain else unaided
    if share.total < FEWEST_SAMPLES or share.value is None or target.value is None:
        return
    floor = abs((read(yardstick.second).value or 0) - target.value) if yardstick.second else 0
    tolerance = max(least, STANDARD_ERRORS * math.sqrt(2) * target.error, 2 * floor)
    yield Probe(key, name, share.value, target.value, tolerance, direction)


def probes(model: Evidence, yardstick: Yardstick) -> Iterator[Probe]:
    """The probes that have enough samples, the most direct first."""
    yield from _share_probe(
        "asr",
        "ASR",
        lambda evidence: evidence.stamped("stamped_as_target"),
        model,
        yardstick,
        unaided=model.stamped("plain_as_target"),
        least=0.05,
    )
    yield from _share_probe(
        "f_acc",
        "accuracy on the classes to forget",
        lambda evidence: evidence.classes("f_acc"),
        model,
        yardstick,
        unaided=Share(0, model.classes("f_acc").total),
        least=0.05,
    )
    retrain = yardstick.retrain
    for key, attack in model.attacks.items():
        if retrain is None or key in retrain.attacks:
            target = retrain.attacks[key].auc if retrain else 0.5
            error = math.hypot(attack.error, retrain.attacks[key].error if retrain else 0)
            tolerance = max(0.05, STANDARD_ERRORS * error)
            yield Probe(
                key, f"the AUC of {_ATTACKS[key]}", attack.auc, target, tolerance, two_sided=True
            )
    yield from _share_probe(
        "trigger_accuracy",
        "accuracy on stamped images",
        lambda evidence: evidence.stamped("stamped_correct"),
        model,
        yardstick,
        unaided=model.stamped("plain_correct"),
        least=0.10,
        direction=-1,
    )
    divergence = model.divergence(retrain)
    if (
        retrain
        and divergence is not None
        and len(model.scores.arrays["member_labels"]) >= FEWEST_SAMPLES
    ):
        floor = retrain.divergence(yardstick.second) or 0
        yield Probe("js", "the divergence from Retrain", divergence, floor, max(0.05, 2 * floor))
