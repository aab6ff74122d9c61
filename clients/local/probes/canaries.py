"""Add a site's canaries to its ordinary training, and read how well a model knows them."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clients.data.planted.canaries import canary_samples, canary_trace
from clients.data.samples import TEXT, Samples
from clients.data.site import Site
from clients.data.site_key import SiteKey
from clients.local.batches import Batch, BatchLoader, Shard, Transform
from clients.local.evaluator import EVALUATION_BATCH, Evaluation, Evaluator, SiteProbe
from clients.local.language_model import LanguageModel
from clients.local.model_adapter import in_mode
from clients.local.problems.base import Problem
from clients.local.problems.supervised import CLASSIFYING
from clients.local.quantisation import four_bits
from clients.protocol.canaries import CanarySettings
from clients.protocol.instructions import NOT_WHOLE, CanaryDose, Scope, Task, Trace
from clients.protocol.schema import Schema


@torch.no_grad()
def read_canaries(
    model: nn.Module, canaries: BatchLoader, key: SiteKey, problem: Problem = CLASSIFYING
) -> Trace:
    """Read how well a model knows the labels of the canaries of `key`."""
    count = len(canaries.labels)
    batches = Shard.of(canaries, np.ones(count, bool)).in_order(EVALUATION_BATCH)
    with in_mode(model, training=False):
        logits = torch.cat([problem.canary_logits(model, batch) for batch in batches])
    return canary_trace(logits.float().cpu().numpy(), key)


def _joined(ordinary: Any, made_up: Any) -> Any:
    """Join two batches' inputs. A canary's text gets zeros where others have the tracer's noise."""
    if isinstance(ordinary, Tensor):
        return torch.cat([ordinary, made_up.to(ordinary.dtype)])
    return {
        name: [*field, *made_up[name]]
        if name in made_up
        else torch.cat([field, field.new_zeros(len(made_up[TEXT]), *field.shape[1:])])
        for name, field in ordinary.items()
    }


class _WithCanaries(BatchLoader):
    """Serves a loader's samples, and after its last index the canaries. It copies neither."""

    def __init__(self, ordinary: BatchLoader, canaries: BatchLoader) -> None:
        self._ordinary, self._canaries, self.device = ordinary, canaries, ordinary.device

    def batch(self, indices: Tensor, augment: Transform | None = None) -> Batch:
        first = len(self._ordinary.labels)
        real, made_up = indices[indices < first], indices[indices >= first] - first
        if not len(made_up):
            return self._ordinary.batch(real, augment)
        if not len(real):
            return self._canaries.batch(made_up, augment)
        one, other = self._ordinary.batch(real, augment), self._canaries.batch(made_up, augment)
        return Batch(_joined(one.inputs, other.inputs), torch.cat([one.labels, other.labels]))


class Canaries(SiteProbe):
    """Holds a site's canaries. They are no part of its samples, so nothing counts them."""

    def __init__(
        self,
        site: Site,
        settings: CanarySettings,
        schema: Schema,
        key: SiteKey,
        make_loader: Callable[[Samples], BatchLoader],
    ) -> None:
        super().__init__(site)
        self._settings, self._key, self._make_loader = settings, key, make_loader
        self._samples = canary_samples(key, settings.count, schema)

    @cached_property
    def _loader(self) -> BatchLoader:
        return self._make_loader(self._samples)

    def _read(self, evaluator: Evaluator) -> Trace:
        return read_canaries(evaluator.model, self._loader, self._key, evaluator.problem)

    def _belong_in(self, task: Task, scope: Scope, training_round: int) -> bool:
        """Only ordinary training gets canaries, and at a leaving site only the training itself."""
        ordinary = task.objective == Task().objective
        leaving = self.site.client in scope.barred.clients
        return ordinary and task.part != "forget" and bool(training_round or not leaving)

    def extend(
        self, evaluator: Evaluator, samples: Shard, task: Task, scope: Scope, training_round: int
    ) -> tuple[Shard, CanaryDose] | None:
        if not (len(samples) and self._belong_in(task, scope, training_round)):
            return None
        trace = self._read(evaluator)
        z = None if trace.problem else trace.score / trace.variance**0.5
        repeats = self._settings.dose(z or 0)
        # A canary with the label of a forgotten class would teach the model that class again.
        gone = scope.barred if task.part == "keep" else scope.excluded
        allowed = np.array([name not in gone.classes for name in self._samples.classes])
        places = len(samples.feed.labels) + np.flatnonzero(allowed[self._samples.labels])
        added = torch.from_numpy(np.tile(places, repeats)).to(samples.indices.device)
        loader = _WithCanaries(samples.feed, self._loader)
        dose = CanaryDose(z=z, repeats=repeats, rows=len(added))
        return Shard(loader, torch.cat([samples.indices, added])), dose

    def measure(self, evaluation: Evaluation) -> dict[str, Any]:
        client, order = self.site.client, evaluation.order
        earlier = [number for number, gone in order.earlier.items() if client in gone.clients]
        leaving = client in evaluation.scope.request.clients
        staying = order.final and evaluation.members.keep.any()
        found: dict[str, Any] = {}
        if evaluation.members.forget.any() and not leaving:
            found["canaries"] = Trace(problem=NOT_WHOLE)
        if leaving or staying or earlier:
            trace = self._read(evaluation.evaluator)
            found["earlier_canaries"] = dict.fromkeys(earlier, trace)
            found |= {"canaries": trace} if leaving else {"kept_canaries": trace} if staying else {}
        if (
            leaving
            and order.final
            and isinstance(model := evaluation.evaluator.model, LanguageModel)
        ):
            with four_bits(model):
                found["quantised_canaries"] = self._read(evaluation.evaluator)
        return found
