"""FUGAS: Federated Unlearning with Gradient Shielding."""

from clients.protocol.instructions import Task
from strategies.core.base import UnlearningStrategy
from strategies.core.geometry import project_onto_cone, remove_span, with_norm_of
from strategies.core.options import FugasOptions, FugasPaperOptions
from strategies.core.updates import RoundUpdates, Vector, Weights


class Fugas(UnlearningStrategy):
    """Forget with a bounded loss, by the nearest step that opposes no retained client."""

    options_type = FugasOptions
    options: FugasOptions
    guarded_recovery = True

    def forget_task(self) -> Task:
        loss = self.options.model_dump(include={"tau", "output", "positive"})
        loss["negative"] = "label" if self.options.reference == "label" else "model"
        return self.task("forget", "negative-preference", options=loss, rate=self.options.rate)

    def reference(self) -> Weights | None:
        return None if self.options.reference == "round" else self.original

    def step(self, updates: RoundUpdates) -> Vector:
        forget, retained = updates.forgetting.mean(), updates.retained
        if self.options.projection == "orthogonal":
            forget = with_norm_of(forget, remove_span(forget, retained))
        floor = self.options.floor * retained.shares
        if self.options.projection != "cone":
            return retained.combine(floor, plus=forget)
        step, updates.notes["binding"] = project_onto_cone(forget, retained, plus=floor)
        return step


class FugasPaper(Fugas):
    """FUGAS to the letter of its paper: logits, a moving reference, and no retain floor."""

    options_type = FugasPaperOptions
