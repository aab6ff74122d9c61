"""Do the outputs on the data to forget stand out, from unseen data's or from Retrain's?"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from clients.common.errors import quoted_list
from clients.protocol import scores
from fugas_app.audit.attacks import FEWEST_SAMPLES, by_person, matching_weights, owners_of
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.probes.base import STANDARD_ERRORS, Check, Figures, Probe, Rank
from strategies.core.updates import Vector

_ATTACKS = {"mia": "the loss attack", "rmia": "RMIA", "classifier": "the classifier attack"}
_NAMES = _ATTACKS | {"min_k": "Min-K%"}
_SIDES = ("member", "unseen")


def _hits(model: Evidence, side: str) -> Vector:
    return scores.hits(model.scores.arrays, side)


def _mean(values: Vector, weights: Vector) -> float:
    return float(np.average(values, weights=weights))


def _sizes(model: Evidence, weights: Sequence[Vector]) -> list[Vector]:
    """On each side, the weight of each person who has any."""
    totals = map(np.bincount, owners_of(model.scores.arrays), weights)
    return [own[own > 0] for own in totals]


def _inverse_sizes(model: Evidence, weights: Sequence[Vector]) -> float:
    """1/n₁ + 1/n₂, for the effective numbers of people."""
    return float(sum(w @ w / w.sum() ** 2 for w in _sizes(model, weights)))


class Membership(Probe):
    """The probe that runs the membership attacks, and compares accuracy on seen and unseen data."""

    columns = (
        "forget_accuracy",
        *(f"{a}_{f}" for a in _ATTACKS for f in ("auc", "auc_low", "auc_high", "tpr_at_1pct")),
        *("classifier_accuracy", "classifier_precision", "relapse_mia_auc", "unseen_accuracy"),
    )

    def figures(self, model: Evidence, original: Evidence) -> Figures:
        values: Figures = {}
        if model.outputs is not None:
            values["forget_accuracy"] = float(_hits(model, "member").mean())
            if weights := self._weights(model):
                values["unseen_accuracy"] = _mean(_hits(model, "unseen"), weights[1])
        for name, attack in model.attacks.items():
            values |= attack.figures(name)
        return values

    def checks(self, model: Evidence, baselines: Baselines) -> Iterator[Check]:
        retrain = baselines.retrain
        for key, attack in model.attacks.items():
            if retrain is None or key in retrain.attacks:
                target = retrain.attacks[key].auc if retrain else 0.5
                error = math.hypot(attack.error, retrain.attacks[key].error if retrain else 0)
                # A perfect attack has an interval of no width.
                tolerance = STANDARD_ERRORS * max(error, self._least_error(model))
                name = f"the AUC of {_NAMES[key]}"
                yield Check(
                    key,
                    name,
                    Rank.MEMBERSHIP,
                    attack.auc,
                    target,
                    tolerance,
                    error,
                    two_sided=True,
                    relapses=key == "mia",
                )
        yield from self._fit(model, retrain)

    @staticmethod
    def _weights(model: Evidence) -> tuple[Vector, Vector] | None:
        if not (arrays := model.scores.arrays):
            return None
        weights = matching_weights(arrays["member_groups"], arrays["unseen_groups"])
        return weights if min(map(len, _sizes(model, weights))) >= FEWEST_SAMPLES else None

    def _least_error(self, model: Evidence) -> float:
        """The standard error of an AUC where there is no difference (Mann and Whitney)."""
        weights = self._weights(model)
        return math.sqrt(_inverse_sizes(model, weights) / 12) if weights else 0

    def _fit(self, model: Evidence, retrain: Evidence | None) -> Iterator[Check]:
        """Accuracy on the data to forget, less that on unseen data. Retrain's gap is the target,
        and is compared sample by sample, which takes out how hard each sample is."""
        if model.outputs is None or (weights := self._weights(model)) is None:
            return
        hits = [_hits(model, side) for side in _SIDES]
        usual = [_hits(retrain, s) if retrain else 0 * h for s, h in zip(_SIDES, hits, strict=True)]
        member, unseen = map(_mean, hits, weights)
        usual_member, usual_unseen = map(_mean, usual, weights)
        # Pooled over both sides, as the null has it, and with one more sample at either end.
        sides = zip(hits, usual, owners_of(model.scores.arrays), weights, strict=True)
        changes = [by_person(own - other, whose, weight) for own, other, whose, weight in sides]
        error = math.sqrt(np.concatenate([*changes, [0, 1]]).var() * _inverse_sizes(model, weights))
        yield Check(
            "fit",
            "accuracy on the data to forget",
            Rank.MEMBERSHIP,
            member,
            unseen + usual_member - usual_unseen,
            STANDARD_ERRORS * error,
            error,
            two_sided=True,
        )

    def caveats(self, baselines: Baselines) -> Iterator[str]:
        tallies = baselines.original.scores.tallies
        if unlike := [client for client, tally in tallies.items() if tally.unlike]:
            yield (
                f"The training set of client {quoted_list(unlike)} augments in a way that "
                "cannot be "
                "turned off, so no membership attack was run on it. Use data.augment, or keep the "
                "transform in an attribute that the test set has too."
            )


class OutputSimilarity(Probe):
    """The probe that checks the JS divergence between a model's outputs and Retrain's."""

    def checks(self, model: Evidence, baselines: Baselines) -> Iterator[Check]:
        retrain, outputs = baselines.retrain, model.outputs
        divergence = model.divergence(retrain)
        if (
            retrain
            and divergence is not None
            and outputs is not None
            and len(outputs) >= FEWEST_SAMPLES
        ):
            floor = retrain.divergence(baselines.second) or 0
            name = "the divergence from Retrain"
            yield Check("js", name, Rank.OUTPUT_SIMILARITY, divergence, floor, max(0.05, 2 * floor))
