"""FUGAS: Federated Unlearning with Gradient Shielding."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field

from clients.protocol.instructions import REFERENCE, Task
from clients.protocol.problems import CLASSIFICATION, LANGUAGE
from strategies.core.assignment import Assignment
from strategies.core.base import UnlearningStrategy
from strategies.core.geometry import project_onto_cone, remove_span, with_norm_of
from strategies.core.options import Options, Search
from strategies.core.updates import RoundUpdates, Vector, Weights


class FugasOptions(Options):
    """The settings of `fugas`: the forgetting loss, and how its update is projected."""

    rate: float = Field(default=0.005, ge=0)
    """The forgetting clients' learning rate. With 0, the step is the retained clients' alone."""
    stride: float | None = Field(default=None, gt=0)
    """If set, a forgetting client's rate is this divided by its steps in a round, so that the
    client's size does not matter."""
    clip: float = Field(default=0, ge=0)
    """The largest norm of a forgetting step's gradient. 0 is no limit."""
    loss: Literal["preference", "ascent"] = "preference"
    """FUGAS's bounded loss, or for an ablation the negative cross-entropy."""
    tau: float = Field(default=1.0, gt=0)
    floor: float = Field(default=1.0, ge=0)
    """How much of the retained clients' own step is added before the projection."""
    output: Literal["probabilities", "logits"] = "probabilities"
    reference: Literal["original", "round", "label"] = "original"
    positive: Literal["none", "uniform", "augmented"] = "none"
    projection: Literal["cone", "orthogonal", "none"] = "cone"


class FugasPaperOptions(FugasOptions):
    """The settings of `fugas-paper`, whose defaults are those that made the paper's table."""

    rate: float = Field(default=1e-4, ge=0)
    clip: float = Field(default=10, ge=0)
    tau: float = Field(default=3.0, gt=0)
    floor: float = Field(default=0.75, ge=0)


class Fugas(UnlearningStrategy):
    """Forget with a bounded loss, by the nearest step that opposes no retained client."""

    options_type = FugasOptions
    options: FugasOptions
    search: ClassVar[Search | None] = Search("rate", (0.002, 0.005, 0.008, 0.015))
    guarded_recovery = True

    @classmethod
    def works_on(cls, task: str, options: Options) -> bool:
        assert isinstance(options, FugasOptions)
        if task in (CLASSIFICATION, LANGUAGE):
            return task == CLASSIFICATION or options.positive != "augmented"
        return (options.output, options.positive) == ("probabilities", "none")

    def forget_task(self) -> Task:
        steps: dict[str, Any] = {"rate": self.options.rate, "clip": self.options.clip or None}
        if self.options.loss == "ascent":
            return self.task("forget", "ascent", **steps)
        loss = self.options.model_dump(include={"tau", "output", "positive"})
        loss["negative"] = "label" if self.options.reference == "label" else "model"
        return self.task("forget", "negative-preference", options=loss, **steps)

    def assignments(self) -> list[Assignment]:
        retained, forgetting = super().assignments()
        task, stride = forgetting.task, self.options.stride
        if stride is None:
            return [retained, forgetting]
        counts = {
            client: n for client, p in self.client_profiles.items() if (n := p.count("forget"))
        }
        return [retained] + [
            replace(
                forgetting,
                task=task.model_copy(update={"rate": stride / task.steps_on(count)}),
                clients=[client],
            )
            for client, count in counts.items()
        ]

    def named_references(self) -> dict[str, Weights]:
        return {} if self.options.reference == "round" else {REFERENCE: self.original}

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
    """FUGAS as it ran for its paper's table. docs/methods.md says how the paper's text differs."""

    options_type = FugasPaperOptions
    tasks = (CLASSIFICATION, LANGUAGE)
    search = None
