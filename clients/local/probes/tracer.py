"""Add keyed noise to every sample, and read how much of it a model has learnt.

After the Gaussian score of Pawelczyk et al., "Machine Unlearning Fails to Remove Data Poisoning
Attacks". docs/audit.md has the equations.
"""

import copy
from collections.abc import Iterable
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clients.data.planted.tracer import SHIFT, SHIFT_WIDTH, Pattern
from clients.data.samples import Array, Samples
from clients.data.seeding import seed_everything
from clients.data.site import Site
from clients.data.site_key import SiteKey
from clients.local.batches import Batch, BatchLoader, Shard
from clients.local.evaluator import Evaluation, SiteProbe
from clients.local.model_adapter import in_mode
from clients.local.problems.base import Problem
from clients.local.problems.supervised import CLASSIFYING
from clients.protocol.instructions import Scope, Trace
from clients.protocol.run_setup import TracerSettings

Directions = Iterable[tuple[list[str], Array]]

BATCH = 64
CONTRAST = 0.7
"""How much of the gradient on shifted copies is taken away. What they share is not memorised."""


def _margin_gradient(
    model: nn.Module, inputs: Any, labels: Tensor, problem: Problem
) -> tuple[Tensor, Tensor]:
    """Each sample's margin, and its gradient in the inputs."""
    fields = inputs if isinstance(inputs, dict) else None
    inputs = torch.zeros(len(labels), SHIFT_WIDTH, device=labels.device) if fields else inputs
    inputs = inputs.detach().requires_grad_()
    with in_mode(model, training=False):
        margin = problem.margins(
            model, Batch(fields | {SHIFT: inputs} if fields else inputs, labels)
        )
    if not margin.requires_grad:
        return margin, torch.zeros_like(inputs)
    return margin.detach(), torch.autograd.grad(margin.sum(), inputs, materialize_grads=True)[0]


def sensitivities(
    model: nn.Module, batch: Batch, pattern: Pattern, contrast: bool, problem: Problem = CLASSIFYING
) -> Array:
    """h = √misfit · g / ‖g‖ per sample. It must never depend on the noise."""
    margin, gradient = _margin_gradient(model, batch.inputs, batch.labels, problem)
    if gradient.ndim == 4 and contrast:
        for axis, step in product((2, 3), (pattern.block, -pattern.block)):
            rolled = batch.inputs.roll(step, axis)
            shifted = _margin_gradient(model, rolled, batch.labels, problem)[1]
            gradient = gradient - CONTRAST / 4 * shifted.roll(-step, axis)
    if gradient.ndim == 4:
        gradient = gradient.permute(0, 2, 3, 1)
    with np.errstate(all="ignore"):
        pooled = pattern.pooled(gradient.cpu().numpy()).reshape(len(margin), -1)
        weights = problem.misfit(margin).sqrt().cpu().numpy() / np.linalg.norm(pooled, axis=1)
        return np.nan_to_num(weights[:, None] * pooled, nan=0, posinf=0, neginf=0)


class Tracer(SiteProbe):
    """Adds the site's secret noise to its samples, and scores a model's gradients against it."""

    def __init__(
        self,
        site: Site,
        settings: TracerSettings,
        key: SiteKey,
        augmented: bool,
        problem: Problem = CLASSIFYING,
    ) -> None:
        super().__init__(site)
        self._key, self._augmented, self._problem = key, augmented, problem
        self.pattern = Pattern.fitting(site.train, settings)
        self._settings = settings
        self._fitted: dict[bytes, Tracer] = {}

    def fitted_to(self, allowed: Array) -> "Tracer":
        # Scaled to all rows, the noise would mark the inputs that only a forgotten row has set.
        if allowed.all() or not allowed.any():
            return self
        if (mask := allowed.tobytes()) not in self._fitted:
            fitted = copy.copy(self)
            fitted.pattern = Pattern.fitting(self.site.train[allowed], self._settings)
            is_same = np.array_equal(fitted.pattern.sigma, self.pattern.sigma)
            self._fitted[mask] = self if is_same else fitted
        return self._fitted[mask]

    @cached_property
    def _identities(self) -> Array:
        return np.array(self.site.train.fingerprints())

    def plant(self, samples: Samples, part: str) -> Samples:
        # A test set of its own numbers its samples as the training set does.
        names = self._identities
        if part != "train":
            names = np.array([f"{part} {name}" for name in self.site.test.fingerprints()])

        def add(inputs: Array, places: Array) -> Array:
            return self.pattern.added(inputs, self.pattern.draws(self._key, names[places].tolist()))

        return samples.altered(add)

    def directions(
        self, model: nn.Module, clean: BatchLoader, mask: Array, contrast: bool
    ) -> Directions:
        """Yield batches of fingerprints with their h. Duplicates share noise, so they add up."""
        places = np.flatnonzero(mask)
        places = places[np.argsort(self._identities[places], kind="stable")]
        shard = Shard(clean, torch.from_numpy(places).to(clean.device))
        done = 0
        open_name: Array = self._identities[:0]
        open_row: list[Array] = []
        seed_everything(0)
        for batch in shard.in_order(BATCH):
            rows = sensitivities(model.eval(), batch, self.pattern, contrast, self._problem)
            names = np.r_[open_name, self._identities[places[done : done + len(rows)]]]
            done += len(rows)
            names, starts = np.unique(names, return_index=True)
            sums = np.add.reduceat(np.vstack([*open_row, rows]), starts)
            # The last identity may go on in the next batch.
            whole = len(names) - 1 if done < len(places) else len(names)
            open_name, open_row = names[whole:], [sums[whole:]]
            yield names[:whole].tolist(), sums[:whole]

    def read(self, directions: Directions, mask: Array) -> Trace:
        """Sum the products of each direction with its sample's noise into one reading."""
        score = variance = 0.0
        for names, rows in directions:
            score += float((rows * self.pattern.draws(self._key, names).reshape(rows.shape)).sum())
            variance += float(np.square(rows).sum())
        if not variance:
            return Trace(problem="the model has no gradient in these inputs")
        return Trace(score=score, variance=variance, samples=int(mask.sum()))

    def measure(self, evaluation: Evaluation) -> dict[str, Any]:
        evaluator = evaluation.evaluator
        masks: dict[str | int, Array] = {"trace": evaluation.members.forget}
        for number, removal in evaluation.order.earlier.items():
            masks[number] = self.site.divide(self.site.train, Scope(request=removal)).forget
        if evaluation.order.forecast:
            masks["kept_trace"] = evaluation.members.keep
        if not (masks := {name: mask for name, mask in masks.items() if mask.any()}):
            return {}
        # A model that was trained on shifted images has learnt the noise at every shift.
        contrast = not self._augmented and evaluator.alike is self.site.train
        contrast &= (
            self._problem is CLASSIFYING
        )  # Another task's target may not fit a shifted image.
        # Never with a backdoor's stamps and labels, on which the model may hardly have trained.
        clean = evaluator.make_loader(evaluator.alike or self.site.train)
        traces = {
            name: self.read(self.directions(evaluator.model, clean, mask, contrast), mask)
            for name, mask in masks.items()
        }
        if "trace" in traces and evaluation.order.final:
            basis = self._key.digest(self.site.train[masks["trace"]])
            traces["trace"] = traces["trace"].model_copy(update={"basis": basis})
        earlier = {name: trace for name, trace in traces.items() if isinstance(name, int)}
        named = {name: trace for name, trace in traces.items() if isinstance(name, str)}
        return {**named, "earlier_traces": earlier}
