"""Measure a model on a client's data, for the curves and the audit.

Only the evaluator holds the clean data and the probes, so an objective cannot use them.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from clients.data.samples import Array, Samples
from clients.data.seeding import seed_everything
from clients.data.site import Division, Site
from clients.data.unaugmented import prepared_like
from clients.local.batches import Batch, BatchLoader, Shard
from clients.local.problems.base import Problem
from clients.local.problems.supervised import CLASSIFYING
from clients.protocol.instructions import CanaryDose, MeasureOrder, Scope, Tally, Task, derive_seed
from clients.protocol.scores import packed

EVALUATION_BATCH = 128


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What a probe is given to measure the loaded model."""

    evaluator: "Evaluator"
    order: MeasureOrder
    members: Division
    """The training samples."""
    held_out: Division
    predicted: Array
    """The model's class for each held-out sample, if the task has classes."""
    scope: Scope


class SiteProbe:
    """A probe's half at the site: it may change the training data, and it measures the model."""

    first_round = 1
    """The round of training from which the client trains on what it plants."""
    boost = 1.0
    """The factor on the client's updates in those rounds."""

    def __init__(self, site: Site) -> None:
        self.site = site

    def plant(self, samples: Samples, part: str) -> Samples:
        """Return the site's "train" or "test" samples, in order, as the client trains on them."""
        return samples

    def fitted_to(self, allowed: Array) -> "SiteProbe":
        """Return this probe as it would plant if the site had only these training samples."""
        return self

    def poisoned(self, part: str) -> Array:
        """Return the mask of the "train" or "test" samples that this probe relabels."""
        return np.zeros(len(getattr(self.site, part)), dtype=bool)

    def extend(
        self, evaluator: "Evaluator", samples: Shard, task: Task, scope: Scope, training_round: int
    ) -> tuple[Shard, CanaryDose] | None:
        """Return a task's samples with this probe's own added, or None if it adds none."""
        return None

    def measure(self, evaluation: Evaluation) -> dict[str, Any]:
        """Measure the loaded model, and return this probe's fields of the `Tally`."""
        return {}


class Evaluator:
    """Holds a client's batch loaders and probes, and measures the loaded model with them."""

    def __init__(
        self,
        site: Site,
        model: nn.Module,
        make_loader: Callable[[Samples], BatchLoader],
        probes: Sequence[SiteProbe],
        seed: int,
        problem: Problem = CLASSIFYING,
    ) -> None:
        self.problem = problem
        self.site = site
        self.model = model
        self._make_loader = make_loader
        self._probes = probes
        self._seed = seed
        self._early: dict[tuple[SiteProbe, ...], BatchLoader] = {}
        self._divided: tuple[Scope, Division, Division] | None = None

    def make_loader(self, samples: Samples) -> BatchLoader:
        """Serve samples as the model takes them.

        A forgotten sample whose class has left the model gets the last class. Any fixed label will
        do to test for its trace.
        """
        labels = np.minimum(samples.labels, self.site.outputs - 1)
        return self._make_loader(replace(samples, labels=labels))

    def divide(self, scope: Scope) -> tuple[Division, Division]:
        """Divide the training samples, and the held-out ones, into those to keep and forget."""
        if self._divided is None or self._divided[0] != scope:
            site = self.site
            self._divided = scope, site.divide(site.train, scope), site.divide(site.test, scope)
        return self._divided[1:]

    def _planted(self, samples: Samples, part: str, probes: Sequence[SiteProbe]) -> BatchLoader:
        for probe in probes:
            samples = probe.plant(samples, part)
        return self.make_loader(samples)

    def first_batch(self, count: int = 2, planted: bool = False) -> Batch:
        """Return a small batch to try a model on. `planted` includes what the probes add."""
        loader = self.train if planted else self.make_loader(self.site.train[:count])
        return loader.batch(torch.arange(count, device=loader.device) % len(self.site.train))

    def first_inputs(self, count: int = 2, planted: bool = False) -> Any:
        """Return the inputs of `first_batch`."""
        return self.first_batch(count, planted).inputs

    def bytes_on_gpu(self) -> int:
        """Return how much GPU memory this client's data takes."""
        held = [*vars(self).values(), *self._early.values()]
        return sum(value.bytes_on_gpu for value in held if isinstance(value, BatchLoader))

    def poisoned(self, part: str) -> Array:
        """Return the mask of the "train" or "test" samples that any probe relabels."""
        mask = np.zeros(len(getattr(self.site, part)), dtype=bool)
        for probe in self._probes:
            mask |= probe.poisoned(part)
        return mask

    @cached_property
    def train(self) -> BatchLoader:
        """The samples that the client trains on, with all that the probes plant."""
        return self._planted(self.site.train, "train", self._probes)

    def unpoisoned(self) -> BatchLoader:
        """The same samples as `train`, without what the probes that relabel have planted."""
        return self._planted_by(tuple(p for p in self._probes if not p.poisoned("train").any()))

    def _planted_by(self, probes: tuple[SiteProbe, ...]) -> BatchLoader:
        if probes == tuple(self._probes):
            return self.train
        if probes not in self._early:
            self._early[probes] = self._planted(self.site.train, "train", probes)
        return self._early[probes]

    def in_round(self, number: int, allowed: Array) -> tuple[BatchLoader, float]:
        """Return what the client trains on in a round, and its update's factor.

        Only the `allowed` samples shape what is planted. A round outside the training has number 0.
        """
        probes = [probe for probe in self._probes if not number or probe.first_round <= number]
        begun = tuple(probe.fitted_to(allowed) for probe in probes)
        boost = math.prod(probe.boost for probe in begun) if number else 1
        return self._planted_by(begun), boost

    def with_canaries(
        self, samples: Shard, task: Task, scope: Scope, training_round: int
    ) -> tuple[Shard, CanaryDose | None]:
        """Add the site's canaries to a task's samples, if it has any and the task may see them."""
        found = (p.extend(self, samples, task, scope, training_round) for p in self._probes)
        return next(filter(None, found), (samples, None))

    @cached_property
    def test(self) -> BatchLoader:
        """The held-out samples, with nothing planted."""
        return self.make_loader(self.site.test)

    @cached_property
    def alike(self) -> Samples | None:
        """The training samples with the held-out ones' transforms, or None if that fails."""
        return prepared_like(self.site.train, self.site.test)

    @cached_property
    def as_trained(self) -> BatchLoader:
        """The same samples as `train`, without the data set's own augmentation."""
        if self.alike is None or self.alike is self.site.train:
            return self.train
        return self._planted(self.alike, "train", self._probes)

    @torch.no_grad()
    def outputs(self, loader: BatchLoader, mask: Array) -> Array:
        """Return the loaded model's log-probabilities for the samples at which `mask` is true."""
        self.model.eval()
        seed_everything(self._seed)  # A user's data set may draw random transforms.
        batches = Shard.of(loader, mask).in_order(EVALUATION_BATCH)
        logits = [self.model(batch.inputs) for batch in batches]
        if not logits:
            return np.zeros((0, self.site.outputs), dtype=np.float32)
        # A diverged model overflows, and must still get a score.
        finite = torch.cat(logits).float().nan_to_num(0.0).clamp(-1e30, 1e30)
        return finite.log_softmax(dim=1).cpu().numpy()

    @torch.no_grad()
    def margins(self, mask: Array) -> Array:
        """Return how well the loaded model fits the training samples at which `mask` is true."""
        self.model.eval()
        seed_everything(self._seed)
        batches = Shard.of(self.as_trained, mask).in_order(EVALUATION_BATCH)
        found = [self.problem.margins(self.model, batch).cpu().double() for batch in batches]
        return torch.cat(found).numpy() if found else np.zeros(0)

    def mean_loss(self, loader: BatchLoader, mask: Array) -> float:
        """Return the loaded model's mean loss on the samples at which `mask` is true."""
        outputs, labels = self.outputs(loader, mask), loader.labels.cpu().numpy()[mask]
        return -float(outputs[np.arange(len(outputs)), labels].mean())

    def _on_held_out(self, held_out: Division) -> tuple[dict[str, Any], Array]:
        """Return the tally's fields on held-out data, and the predicted classes."""
        test = self.site.test
        allowed = held_out.mask("all")
        predicted = np.full(len(test), -1)
        predicted[allowed] = self.outputs(self.test, allowed).argmax(axis=1)

        def hits(mask: Array) -> dict[str, tuple[int, int]]:
            correct = test[mask & (predicted == test.labels)].counts()
            return {name: (correct.get(name, 0), n) for name, n in test[mask].counts().items()}

        return {"keep": hits(held_out.keep), "forget": hits(held_out.forget)}, predicted

    def _sample_scores(self, kind: str, loader: BatchLoader, mask: Array) -> dict[str, Array]:
        return packed(kind, self.outputs(loader, mask), loader.labels.cpu().numpy()[mask])

    def tally(self, scope: Scope, order: MeasureOrder) -> Tally:
        """Measure the loaded model on held-out data, and let each probe measure."""
        started = time.perf_counter()
        members, held_out = self.divide(scope)
        found, predicted = self._on_held_out(held_out)
        for probe in self._probes:
            more = probe.measure(Evaluation(self, order, members, held_out, predicted, scope))
            found |= more | {"own": found.get("own", {}) | more.get("own", {})}
        unlike = bool(members.forget.any()) and self.alike is None
        return Tally(**found, unlike=unlike, seconds=time.perf_counter() - started)

    def scores(self, scope: Scope, most: int) -> dict[str, Array]:
        """Return the model's outputs on the data to forget, and on unseen data read the same way.

        A sample's group is twice its true class, plus 1 if poisoned. The audit matches groups.
        """
        site = self.site
        members, held_out = self.divide(scope)
        if not (site.train.labels[members.forget] < site.outputs).any():
            return {}
        classes = np.unique(site.train.labels[members.forget])
        unseen = held_out.mask("all") & np.isin(site.test.labels, classes)
        if self.alike is None:  # The attack would tell the transforms apart, not the membership.
            unseen[:] = False
        # The copies that `backdoor.repeats` makes are no further evidence.
        distinct = np.zeros(len(site.train), dtype=bool)
        distinct[np.unique(site.train.rows, return_index=True)[1]] = True
        kinds = {
            "member": ("train", self.as_trained, members.forget & distinct),
            "unseen": ("test", self._planted(site.test, "test", self._probes), unseen),
        }
        scores: dict[str, Array] = {}
        for kind, (part, loader, allowed) in kinds.items():
            rng = np.random.default_rng(derive_seed(self._seed, "audit", kind, site.client))
            # The model has no score for a class that has left it.
            allowed = allowed & (getattr(site, part).labels < site.outputs)
            mask = np.zeros(len(allowed), dtype=bool)
            mask[rng.permutation(np.flatnonzero(allowed))[:most]] = True
            scores |= self._sample_scores(kind, loader, mask)
            scores[f"{kind}_groups"] = (2 * getattr(site, part).labels + self.poisoned(part))[mask]
            # The server joins the sites' arrays, in which two people must not share a number.
            people = np.unique(site.people_of(getattr(site, part))[mask], return_inverse=True)[1]
            scores[f"{kind}_people"] = people + (derive_seed(site.client) >> 1)
        return scores
