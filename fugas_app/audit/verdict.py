"""The rule that turns probes into a verdict. docs/audit.md states it in words."""

import math
from dataclasses import dataclass

from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.probes import checks, doubts
from fugas_app.audit.probes.base import MOST_LEFT
from fugas_app.audit.probes.tracer import CLEAR
from fugas_app.store.manifest_entries import BACKDOOR_REMOVED, CLASS_REMOVED, DAMAGED

FAR = 1 / 3
"""A probe has fallen far when under this share of the original's excess is left."""
HARMLESS_LOSS = 0.01
"""A loss near 0 can double and do no harm, so a rise of this much is always allowed."""
_OF_ANSWERS = {"asr": BACKDOOR_REMOVED, "f_acc": CLASS_REMOVED}
"""Checks that a model passes by holding back some answers, and the most that each can show."""
_ALONG_WITH_ANSWERS = (*_OF_ANSWERS, "trigger_accuracy", "js")


@dataclass(frozen=True)
class Verdict:
    """The audit's judgement of a model: a word such as `forgotten`, and one sentence of reason."""

    word: str
    reason: str
    rests_on: str | None = None
    """The key of the check that vouched; or for `damaged`, "accuracy" or "loss"."""

    def row(self) -> dict[str, str | None]:
        """Give its cells in a row of a receipt's audit."""
        return {"verdict": self.word, "reason": self.reason, "rests_on": self.rests_on}


def _said(word: str, clause: str, rests_on: str | None = None) -> Verdict:
    return Verdict(word, f"{clause[0].upper()}{clause[1:]}.", rests_on)


def damage(
    model: Evidence, baselines: Baselines, most_drop: float, most_rise: float
) -> Verdict | None:
    """Return the verdict `damaged` if the model serves the retained clients too much worse."""
    # Poison can hold the original below Retrain, and that is not damage done by unlearning.
    models = list(filter(None, (baselines.original, baselines.retrain)))
    usual = min((e.accuracy.value for e in models if e.accuracy.value is not None), default=0)
    accuracy = model.accuracy.value
    if accuracy is not None and accuracy < usual - most_drop:
        return _said(
            DAMAGED, f"accuracy is {accuracy:.2f} where {usual:.2f} is expected", "accuracy"
        )
    usual = max((loss for e in models if (loss := model.loss_of(e)) is not None), default=math.inf)
    # A loss of the user's own can be negative.
    if model.loss is not None and model.loss > usual + most_rise * abs(usual) + HARMLESS_LOSS:
        rise = f"the loss on held-out data is {model.loss:.3g} where {usual:.3g} is expected"
        return _said(DAMAGED, rise, "loss")
    return None


def judge(
    model: Evidence,
    baselines: Baselines,
    most_drop: float,
    relapsed: Evidence | None = None,
    most_rise: float = math.inf,
) -> Verdict:
    """Decide whether a model still shows the data to forget.

    It counts as damaged if accuracy falls by over `most_drop`, or the loss rises by over the share
    `most_rise`. `relapsed` is the same model after a few more rounds of ordinary training.
    """
    if damaged := damage(model, baselines, most_drop, most_rise):
        return damaged

    found, doubted = checks(model, baselines), doubts(model, baselines)
    if not found:
        few = "there are too few samples to test, of the data to forget or of held-out data like it"
        return _said("inconclusive", doubted[0] if doubted else few)
    before = {check.key: check for check in checks(baselines.original, baselines)}
    seeing = [check for check in found if check.key in before and before[check.key].excess > 1]
    if seeing and seeing[0].excess > 1:
        left = {check.key: check.excess / before[check.key].excess for check in seeing}
        stuck = [check for check in seeing if left[check.key] > 1 - FAR and check.alarmed]
        if left[seeing[0].key] < FAR and stuck:
            return _said(
                "masked", f"{seeing[0].name} fell to {seeing[0].value:.2f}, but {stuck[0]}"
            )
        return _said("not-forgotten", str(seeing[0]))

    alarms = [check for check in found if check.alarmed and (seeing or check.two_sided)]
    if alarms:
        lead = f"{seeing[0].name} fell to {seeing[0].value:.2f}, but " if seeing else ""
        return _said("masked", f"{lead if alarms[0] not in seeing[:1] else ''}{alarms[0]}")
    if relapsed:
        for check in checks(relapsed, baselines):
            if check.relapses and check.alarmed and any(check.key == seen.key for seen in seeing):
                return _said("masked", f"after a few rounds of ordinary training, {check}")

    if doubted:
        return _said("inconclusive", doubted[0])
    other = "Retrain" if baselines.retrain else "one that never saw the data"
    clear = [check for check in seeing if before[check.key].excess > check.clearly]
    if not clear:
        return _said(
            "inconclusive", f"no probe can clearly tell even the original model from {other}"
        )
    bounds = {check: check.bound(before[check.key], baselines.looks) for check in clear}
    vouching = [
        check for check, bound in bounds.items() if bound is not None and bound <= MOST_LEFT
    ]
    if not vouching:
        return _said("inconclusive", f"{clear[0]}, which leaves room for much of the data's effect")
    shown = [word for key, word in _OF_ANSWERS.items() if key in (check.key for check in seeing)]
    on_data = [check for check in vouching if not shown or check.key not in _ALONG_WITH_ANSWERS]
    if not on_data:
        clause = f"{vouching[0]}, but no probe could show that the data itself is gone"
        return _said(shown[0], clause, vouching[0].key)
    clause = f"{on_data[0]}, and no probe tells this model from {other}"
    return _said("forgotten", clause, on_data[0].key)


def planted_trace(model: Evidence, baselines: Baselines) -> Verdict | None:
    """Return `not-forgotten` if a trace that was planted in the data is clearly in the model.

    No other check is sure enough to overrule a retraining's history.
    """
    before = {check.key: check for check in checks(baselines.original, baselines)}
    for check in checks(model, baselines):
        is_keyed = check.key.startswith(("tracer", "canaries")) and check.value > CLEAR
        # A trigger can call up its label by chance, but not half as often as a learnt one.
        learnt = before["asr"].excess / 2 if "asr" in before else math.inf
        if is_keyed or (check.key == "asr" and check.excess > learnt > check.clearly):
            clause = f"{check}, so the data must have got back into the training"
            return _said("not-forgotten", clause, check.key)
    return None
