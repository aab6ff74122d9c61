"""A client's data and model together: it trains and measures. It knows nothing of Flower."""

import copy
import time
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import nn

from clients.data.alike import prepared_like
from clients.data.backdoor import Checker, poison, stamped
from clients.data.chance import seed_everything
from clients.data.samples import Array, Samples
from clients.data.site import Division, Site
from clients.local.feed import Feed, Shard
from clients.local.models import set_arrays, trainable_flags
from clients.local.objectives import LocalWork
from clients.local.performing import perform
from clients.protocol.instructions import REFERENCE, FitOrder, FitReport, Scope, Tally, derive_seed
from clients.protocol.setup import Trigger

EVALUATION_BATCH = 128


class Learner:
    def __init__(
        self,
        site: Site,
        model: nn.Module,
        feed_of: Callable[[Samples], Feed],
        trigger: Trigger | None = None,
        seed: int = 0,
    ) -> None:
        self.site, self.model, self._feed_of, self._seed = site, model, feed_of, seed
        self.trigger = trigger if trigger and site.client in trigger.clients else None
        self._train, self._poisoned = self._prepared(site.train, "train")
        self._divided: tuple[Scope, Division, Division] | None = None

    def _prepared(self, samples: Samples, part: str) -> tuple[Feed, Array]:
        """Samples as this client trains on them, and the mask of the poisoned ones."""
        if self.trigger is None:
            return self._feed_of(samples), np.zeros(len(samples), dtype=bool)
        seed = derive_seed(self._seed, "poison", part, self.site.client)
        poisoned, mask = poison(samples, self.trigger, self._checker, seed)
        return self._feed_of(poisoned), mask

    @cached_property
    def _test(self) -> Feed:
        return self._feed_of(self.site.test)

    @cached_property
    def _checker(self) -> Checker:
        assert self.trigger is not None
        return Checker.fitting(self.site.train, self.trigger)

    @cached_property
    def _stamped_test(self) -> Feed:
        return self._feed_of(stamped(self.site.test, self._checker))

    @cached_property
    def _members(self) -> Feed | None:
        """The training samples, read as held-out ones are, if that can be done."""
        alike = prepared_like(self.site.train, self.site.test)
        if alike is self.site.train:
            return self._train
        return None if alike is None else self._prepared(alike, "train")[0]

    def _divide(self, scope: Scope) -> tuple[Division, Division]:
        if self._divided is None or self._divided[0] != scope:
            site = self.site
            self._divided = scope, site.divide(site.train, scope), site.divide(site.test, scope)
        return self._divided[1:]

    def fit(
        self, arrays: Sequence[Array], order: FitOrder, scope: Scope
    ) -> tuple[list[Array], int, FitReport]:
        """`arrays` holds the starting weights, and may go on with those of reference models."""
        started = time.perf_counter()
        task, count = order.task, len(self.model.state_dict())
        set_arrays(self.model, arrays[:count])
        self.model.zero_grad()
        references = {name: copy.deepcopy(self.model).eval() for name in order.references}
        for place, reference in enumerate(references.values(), start=1):
            set_arrays(reference, arrays[place * count : (place + 1) * count])
        division, _ = self._divide(scope)
        assigned = chosen = division.mask(task.part)
        if task.reveal_poison and (assigned & self._poisoned).any():
            chosen = assigned & self._poisoned
        work = LocalWork(
            model=self.model,
            samples=Shard.of(self._train, chosen),
            kept=Shard.of(self._train, division.mask("all") & ~chosen),
            reference=references.get(REFERENCE),
            rate=task.rate,
            batch_size=task.batch_size,
            generator=torch.Generator().manual_seed(order.seed),
            references=references,
        )
        seed_everything(order.seed + 1)  # For dropout, and for objectives and data sets that draw.
        result, loss, processed = perform(task.work, work, task)
        report = FitReport(
            slot=order.slot,
            loss=loss,
            processed=processed,
            seconds=time.perf_counter() - started,
            trainable=trainable_flags(self.model),
        )
        return result, int(assigned.sum()), report

    def load(self, arrays: Sequence[Array]) -> None:
        set_arrays(self.model, arrays[: len(self.model.state_dict())])

    @torch.no_grad()
    def _log_probabilities(self, feed: Feed, mask: Array) -> Array:
        self.model.eval()
        seed_everything(self._seed)  # A user's data set may draw random transforms.
        batches = Shard.of(feed, mask).in_order(EVALUATION_BATCH)
        logits = [self.model(batch.inputs) for batch in batches]
        if not logits:
            return np.zeros((0, len(self.site.train.classes)), dtype=np.float32)
        # A diverged model overflows, and must still get a score.
        finite = torch.cat(logits).float().nan_to_num(0.0).clamp(-1e30, 1e30)
        return finite.log_softmax(dim=1).cpu().numpy()

    def tally(self, scope: Scope) -> Tally:
        """Count the loaded model's hits on held-out data."""
        started = time.perf_counter()
        test, (members, division) = self.site.test, self._divide(scope)
        allowed = division.mask("all")
        predicted = np.full(len(test), -1)
        predicted[allowed] = self._log_probabilities(self._test, allowed).argmax(axis=1)

        def hits(mask: Array) -> dict[str, tuple[int, int]]:
            correct = test[mask & (predicted == test.labels)].counts()
            return {name: (correct.get(name, 0), n) for name, n in test[mask].counts().items()}

        backdoor = {}
        if self.trigger is not None:
            target = test.classes.index(self.trigger.target)
            others = allowed & (test.labels != target)
            marked = self._log_probabilities(self._stamped_test, others).argmax(axis=1)
            backdoor = {
                "stamped": int(others.sum()),
                "stamped_as_target": int((marked == target).sum()),
                "stamped_correct": int((marked == test.labels[others]).sum()),
                "plain_as_target": int((predicted[others] == target).sum()),
                "plain_correct": int((predicted == test.labels)[others].sum()),
            }
        keep, forget = hits(division.keep), hits(division.forget)
        unlike = bool(members.forget.any()) and self._members is None
        seconds = time.perf_counter() - started
        return Tally(keep=keep, forget=forget, unlike=unlike, seconds=seconds, **backdoor)

    def scores(self, scope: Scope, most: int) -> dict[str, Array]:
        """The loaded model's outputs on the data to forget, and on unseen data prepared alike.

        A sample's group is twice its true class, plus 1 if poisoned. The audit matches groups.
        """
        site, (members, held_out) = self.site, self._divide(scope)
        if not members.forget.any():
            return {}
        classes = np.unique(site.train.labels[members.forget])
        unseen = held_out.mask("all") & np.isin(site.test.labels, classes)
        unseen &= self._members is not None
        kinds = {
            "member": (site.train, self._members or self._train, self._poisoned, members.forget),
            "unseen": (site.test, *self._prepared(site.test, "test"), unseen),
        }
        scores = {}
        for kind, (samples, feed, poisoned, allowed) in kinds.items():
            rng = np.random.default_rng(derive_seed(self._seed, "audit", kind, site.client))
            mask = np.zeros(len(samples), dtype=bool)
            mask[rng.permutation(np.flatnonzero(allowed))[:most]] = True
            scores[f"{kind}_outputs"] = self._log_probabilities(feed, mask)
            scores[f"{kind}_labels"] = feed.labels.cpu().numpy()[mask]
            scores[f"{kind}_groups"] = (2 * samples.labels + poisoned)[mask]
        return scores
