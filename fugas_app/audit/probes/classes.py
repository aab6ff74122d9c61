"""Does the model still know classes that only the data to forget taught?"""

from collections.abc import Iterator

from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.measures import Share
from fugas_app.audit.probes.base import Check, Figures, Probe, Rank, share_check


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
