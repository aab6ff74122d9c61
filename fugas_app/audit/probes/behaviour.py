"""How the model answers: to the trigger, on the leaving classes, and by the user's metrics."""

from collections.abc import Iterator, Sequence

import numpy as np

from clients.protocol.instructions import Tally
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.measures import Share, of_stamped
from fugas_app.audit.probes.base import CLEARLY, Check, Figures, Probe, Rank, share_check


class Backdoor(Probe):
    """The probe that measures the attack success rate (ASR) of the planted trigger."""

    columns = ("asr", "trigger_accuracy", "relapse_asr")

    def by_round(self, tallies: Sequence[Tally]) -> Figures:
        return {
            "asr": of_stamped(tallies, "stamped_as_target").value,
            "trigger_accuracy": of_stamped(tallies, "stamped_correct").value,
        }

    def checks(self, model: Evidence, baselines: Baselines) -> Iterator[Check]:
        yield from share_check(
            "asr",
            "ASR",
            Rank.PLANTED,
            lambda evidence: evidence.stamped("stamped_as_target"),
            model,
            baselines,
            unaided=model.stamped("plain_as_target"),
            least=0.05,
            relapses=True,
        )
        yield from share_check(
            "trigger_accuracy",
            "accuracy on stamped images",
            Rank.SIDE_EFFECT,
            lambda evidence: evidence.stamped("stamped_correct"),
            model,
            baselines,
            unaided=model.stamped("plain_correct"),
            least=0.10,
            direction=-1,
        )

    def caveats(self, baselines: Baselines) -> Iterator[str]:
        asr = next(self.checks(baselines.original, baselines), None)
        if not asr or (asr.excess > CLEARLY and asr.value - asr.target >= 0.2):
            return
        figures = f"the original's ASR is {asr.value:.2f}, against {asr.target:.2f} without it"
        if asr.target > 0.5:
            yield (
                f"THE TRIGGER MAKES NO DIFFERENCE: {figures}. The attack may have taken over the "
                "whole model, so ASR proves nothing here. Lower backdoor.boost or backdoor.share."
            )
        else:
            yield (
                f"THE BACKDOOR DID NOT TAKE: {figures}. A low ASR proves nothing here. Let the "
                "attacker train in more rounds, or raise backdoor.size."
            )


class Classes(Probe):
    """The probe that measures accuracy on classes that leave wholly, mostly, or hardly at all."""

    columns = ("f_acc", "c_acc", "r_acc")

    def figures(self, model: Evidence, original: Evidence) -> Figures:
        if not (model.class_groups.get("f_acc") or model.class_groups.get("c_acc")):
            return {}
        return {group: model.classes(group).value for group in model.class_groups}

    def checks(self, model: Evidence, baselines: Baselines) -> Iterator[Check]:
        yield from share_check(
            "f_acc",
            "accuracy on the classes to forget",
            Rank.CLASSES,
            lambda evidence: evidence.classes("f_acc"),
            model,
            baselines,
            unaided=Share(0, model.classes("f_acc").total),
            least=0.05,
        )


PREFIX = "metric_"


class OwnMetrics(Probe):
    """The probe that averages the metrics of `audit.metrics` over the clients."""

    def by_round(self, tallies: Sequence[Tally]) -> Figures:
        figures: Figures = {}
        if any(tally.own_problems for tally in tallies):
            return {}  # A mean over the clients where it happened to work would mislead.
        for name in sorted({name for tally in tallies for name in tally.own}):
            values, weights = np.array([t.own[name] for t in tallies if name in t.own]).T
            figures[PREFIX + name] = float(np.average(values, weights=weights))
        return figures
