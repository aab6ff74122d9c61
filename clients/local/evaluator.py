"""Measure a model on a client's data, for the curves and the audit.

It holds the clean data and the probes. An objective is given neither.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from clients.data.samples import Array, Samples
from clients.data.seeding import seed_everything
from clients.data.site import Division, Site
from clients.data.unaugmented import prepared_like
from clients.local.batches import BatchLoader, Shard
from clients.protocol.instructions import MeasureOrder, Scope, Tally, derive_seed

EVALUATION_BATCH = 128


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What a probe is given to measure the loaded model."""

    evaluator: "Evaluator"
    order: MeasureOrder
    members: Division
    held_out: Division
    predicted: Array
    """The model's class for each held-out sample."""


class SiteProbe:
    first_round = 1
    """The round of training from which the client trains on what it plants."""
    boost = 1.0
    """The factor on the client's updates in those rounds."""

    def __init__(self, site: Site) -> None:
        self.site = site

    def plant(self, samples: Samples, part: str) -> Samples:
        """The site's "train" or "test" samples, in order, as the client would train on them."""
        return samples

    def poisoned(self, part: str) -> Array:
        """The mask of the samples that it relabels."""
        return np.zeros(len(getattr(self.site, part)), dtype=bool)

    def measure(self, evaluation: Evaluation) -> dict[str, Any]:
        """Its fields of the `Tally`."""
        return {}


class Evaluator:
    def __init__(
        self,
        site: Site,
        model: nn.Module,
        feed_of: Callable[[Samples], BatchLoader],
        probes: Sequence[SiteProbe],
        seed: int,
    ) -> None:
        self.site, self.model, self.feed_of = site, model, feed_of
        self._probes, self._seed = probes, seed
        self._early: dict[tuple[SiteProbe, ...], BatchLoader] = {}
        self._divided: tuple[Scope, Division, Division] | None = None

    def divide(self, scope: Scope) -> tuple[Division, Division]:
        """The training samples, and the held-out ones."""
        if self._divided is None or self._divided[0] != scope:
            site = self.site
            self._divided = scope, site.divide(site.train, scope), site.divide(site.test, scope)
        return self._divided[1:]

    def _planted(self, samples: Samples, part: str) -> Samples:
        for probe in self._probes:
            samples = probe.plant(samples, part)
        return samples

    def first_inputs(self, count: int = 2, planted: bool = False) -> Any:
        """A small batch to try a model on."""
        feed = self.train if planted else self.feed_of(self.site.train[:count])
        return feed.batch(torch.arange(count, device=feed.device) % len(self.site.train)).inputs

    def bytes_on_gpu(self) -> int:
        held = [*vars(self).values(), *self._early.values()]
        return sum(value.bytes_on_gpu for value in held if isinstance(value, BatchLoader))

    def poisoned(self, part: str) -> Array:
        return np.any([p.poisoned(part) for p in (SiteProbe(self.site), *self._probes)], axis=0)

    @cached_property
    def train(self) -> BatchLoader:
        """What the client trains on."""
        return self.feed_of(self._planted(self.site.train, "train"))

    def in_round(self, number: int) -> tuple[BatchLoader, float]:
        """What the client trains on in a round of the training, and the factor on its update."""
        begun = tuple(probe for probe in self._probes if probe.first_round <= number)
        boost = math.prod(probe.boost for probe in begun)
        if len(begun) == len(self._probes):
            return self.train, boost
        if begun not in self._early:
            samples = self.site.train
            for probe in begun:
                samples = probe.plant(samples, "train")
            self._early[begun] = self.feed_of(samples)
        return self._early[begun], boost

    @cached_property
    def test(self) -> BatchLoader:
        return self.feed_of(self.site.test)

    @cached_property
    def alike(self) -> Samples | None:
        """The training samples, read as held-out ones are, if that can be done."""
        return prepared_like(self.site.train, self.site.test)

    @cached_property
    def as_trained(self) -> BatchLoader:
        """`train`, without the data set's own augmentation."""
        if self.alike is None or self.alike is self.site.train:
            return self.train
        return self.feed_of(self._planted(self.alike, "train"))

    @torch.no_grad()
    def outputs(self, feed: BatchLoader, mask: Array) -> Array:
        """Log-probabilities."""
        self.model.eval()
        seed_everything(self._seed)  # A user's data set may draw random transforms.
        batches = Shard.of(feed, mask).in_order(EVALUATION_BATCH)
        logits = [self.model(batch.inputs) for batch in batches]
        if not logits:
            return np.zeros((0, len(self.site.train.classes)), dtype=np.float32)
        # A diverged model overflows, and must still get a score.
        finite = torch.cat(logits).float().nan_to_num(0.0).clamp(-1e30, 1e30)
        return finite.log_softmax(dim=1).cpu().numpy()

    def tally(self, scope: Scope, order: MeasureOrder) -> Tally:
        """Count the loaded model's hits on held-out data, and let each probe measure."""
        started = time.perf_counter()
        test, (members, held_out) = self.site.test, self.divide(scope)
        allowed = held_out.mask("all")
        predicted = np.full(len(test), -1)
        predicted[allowed] = self.outputs(self.test, allowed).argmax(axis=1)

        def hits(mask: Array) -> dict[str, tuple[int, int]]:
            correct = test[mask & (predicted == test.labels)].counts()
            return {name: (correct.get(name, 0), n) for name, n in test[mask].counts().items()}

        found: dict[str, Any] = {"keep": hits(held_out.keep), "forget": hits(held_out.forget)}
        for probe in self._probes:
            found |= probe.measure(Evaluation(self, order, members, held_out, predicted))
        unlike = bool(members.forget.any()) and self.alike is None
        return Tally(**found, unlike=unlike, seconds=time.perf_counter() - started)

    def scores(self, scope: Scope, most: int) -> dict[str, Array]:
        """The loaded model's outputs on the data to forget, and on unseen data prepared alike.

        A sample's group is twice its true class, plus 1 if poisoned. The audit matches groups.
        """
        site, (members, held_out) = self.site, self.divide(scope)
        if not members.forget.any():
            return {}
        classes = np.unique(site.train.labels[members.forget])
        unseen = held_out.mask("all") & np.isin(site.test.labels, classes)
        unseen &= self.alike is not None
        kinds = {
            "member": ("train", self.as_trained, members.forget),
            "unseen": ("test", self.feed_of(self._planted(site.test, "test")), unseen),
        }
        scores = {}
        for kind, (part, feed, allowed) in kinds.items():
            rng = np.random.default_rng(derive_seed(self._seed, "audit", kind, site.client))
            mask = np.zeros(len(allowed), dtype=bool)
            mask[rng.permutation(np.flatnonzero(allowed))[:most]] = True
            scores[f"{kind}_outputs"] = self.outputs(feed, mask)
            scores[f"{kind}_labels"] = feed.labels.cpu().numpy()[mask]
            scores[f"{kind}_groups"] = (2 * getattr(site, part).labels + self.poisoned(part))[mask]
        return scores
