"""The rule that turns probes into a verdict. docs/audit.md states it in words."""

from dataclasses import dataclass

from fugas_app.audit.evidence import Evidence
from fugas_app.audit.probes import Yardstick, probes

CLEARLY = 2
"""A probe vouches for forgetting only if it puts the original this many tolerances off target."""
FAR = 1 / 3
"""A probe has fallen far when under this share of the original's excess is left."""


@dataclass(frozen=True)
class Verdict:
    word: str
    reason: str


def _said(word: str, clause: str) -> Verdict:
    return Verdict(word, f"{clause[0].upper()}{clause[1:]}.")


def judge(
    model: Evidence, yardstick: Yardstick, most_drop: float, relapsed: Evidence | None = None
) -> Verdict:
    # Poison can hold the original below Retrain, and that is not damage done by unlearning.
    models = filter(None, (yardstick.original, yardstick.retrain))
    usual = min((e.accuracy.value for e in models if e.accuracy.value is not None), default=0)
    accuracy = model.accuracy.value
    if accuracy is not None and accuracy < usual - most_drop:
        return _said("damaged", f"accuracy is {accuracy:.2f} where {usual:.2f} is expected")

    found = list(probes(model, yardstick))
    if not found:
        return _said("inconclusive", "there are too few samples of the data to forget to test")
    before = {probe.key: probe.excess for probe in probes(yardstick.original, yardstick)}
    seeing = [probe for probe in found if before.get(probe.key, 0) > 1]
    if seeing and seeing[0].excess > 1:
        left = {probe.key: probe.excess / before[probe.key] for probe in seeing}
        stuck = [probe for probe in seeing if left[probe.key] > 1 - FAR and probe.alarmed]
        if left[seeing[0].key] < FAR and stuck:
            return _said(
                "masked", f"{seeing[0].name} fell to {seeing[0].value:.2f}, but {stuck[0]}"
            )
        return _said("not-forgotten", str(seeing[0]))

    alarms = [probe for probe in found if probe.alarmed and (seeing or probe.two_sided)]
    if alarms:
        lead = f"{seeing[0].name} fell to {seeing[0].value:.2f}, but " if seeing else ""
        return _said("masked", f"{lead if alarms[0] not in seeing[:1] else ''}{alarms[0]}")
    for probe in probes(relapsed, yardstick) if relapsed else ():
        if probe.key in ("asr", "mia") and before.get(probe.key, 0) > 1 and probe.excess > 1:
            return _said("masked", f"after a few rounds of ordinary training, {probe}")

    other = "Retrain" if yardstick.retrain else "one that never saw the data"
    vouching = [probe for probe in seeing if before[probe.key] > CLEARLY]
    if not vouching:
        return _said(
            "inconclusive", f"no probe can clearly tell even the original model from {other}"
        )
    return _said("forgotten", f"{vouching[0]}, and no probe tells this model from {other}")
