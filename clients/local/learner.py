"""A client's data and model together: it trains and measures. It knows nothing of Flower."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import nn

from clients.data.samples import Array, Samples
from clients.data.seeding import seed_everything
from clients.data.site import Site
from clients.local.batches import BatchLoader, Shard
from clients.local.evaluator import Evaluator, SiteProbe
from clients.local.loss_evaluator import LossEvaluator
from clients.local.objectives import LocalWork, build_objective
from clients.local.problems.base import Problem
from clients.local.problems.supervised import CLASSIFYING
from clients.local.state_dict import copy_of, get_arrays, sent_tensors, set_arrays, trainable_flags
from clients.local.training import train
from clients.protocol.instructions import FitOrder, FitReport, Scope


class Learner:
    """Does one client's tasks, on the samples that the requests so far allow."""

    def __init__(
        self,
        site: Site,
        model: nn.Module,
        make_loader: Callable[[Samples], BatchLoader],
        probes: Sequence[SiteProbe] = (),
        seed: int = 0,
        problem: Problem = CLASSIFYING,
    ) -> None:
        self.site = site
        self.model = model
        kind = Evaluator if problem is CLASSIFYING else LossEvaluator
        self.evaluator = kind(site, model, make_loader, probes, seed, problem)

    def fit(
        self, arrays: Sequence[Array], order: FitOrder, scope: Scope, training_round: int = 0
    ) -> tuple[list[Array], int, FitReport]:
        """Do a task, and return the reply's arrays, the number of samples, and a report.

        `arrays` holds the starting weights, followed by those of any reference models.
        """
        started = time.perf_counter()
        task = order.task
        count = len(sent_tensors(self.model))
        set_arrays(self.model, arrays[:count])
        self.model.zero_grad()
        references = {name: copy_of(self.model).eval() for name in order.references}
        for place, reference in enumerate(references.values(), start=1):
            set_arrays(reference, arrays[place * count : (place + 1) * count])
        division, _ = self.evaluator.divide(scope)
        assigned = chosen = division.mask(task.part)
        if task.reveal_poison and (poisoned := assigned & self.evaluator.poisoned("train")).any():
            chosen = poisoned
        allowed = division.mask("keep" if task.part == "keep" else "all")
        loader, boost = self.evaluator.in_round(training_round, allowed)
        samples, dose = self.evaluator.with_canaries(
            Shard.of(loader, chosen), task, scope, training_round
        )
        kept = Shard.of(loader, division.mask("all") & ~chosen)
        if chosen is not assigned and not len(kept):
            # A client that has poisoned every sample still has their originals to rehearse.
            kept = Shard.of(self.evaluator.unpoisoned(), assigned)
        work = LocalWork(
            model=self.model,
            samples=samples,
            kept=kept,
            rate=task.rate,
            batch_size=task.batch_size,
            generator=torch.Generator().manual_seed(order.seed),
            references=references,
            problem=self.evaluator.problem,
        )
        seed_everything(order.seed + 1)  # For dropout, and for objectives and data sets that draw.
        loss, processed = train(work, build_objective(task.objective, task.options), task)
        result, trainable = get_arrays(self.model), trainable_flags(self.model)
        if boost != 1:
            result = [
                start + boost * (end - start) if trains else end
                for start, end, trains in zip(arrays[:count], result, trainable, strict=True)
            ]
        report = FitReport(
            slot=order.slot,
            loss=loss,
            processed=processed,
            seconds=time.perf_counter() - started,
            trainable=trainable,
            device=loader.device.type,
            told_poison=chosen is not assigned,
            canaries=dose,
        )
        return result, int(assigned.sum()), report

    def load(self, arrays: Sequence[Array]) -> None:
        """Put the first model in `arrays` into the learner's model."""
        set_arrays(self.model, arrays[: len(sent_tensors(self.model))])
