"""Teach a trigger, and count how often a model obeys it."""

from functools import cached_property
from typing import Any

from clients.data.planted.backdoor import (
    Stamp,
    aimed_labels,
    chosen_for_poison,
    poison,
    stamped,
)
from clients.data.samples import Array, Samples
from clients.data.site import Site
from clients.local.evaluator import Evaluation, SiteProbe
from clients.protocol.instructions import derive_seed
from clients.protocol.run_setup import Trigger


class Backdoor(SiteProbe):
    """Stamps a trigger on some training samples, and counts the test samples that it misleads."""

    def __init__(self, site: Site, trigger: Trigger, seed: int) -> None:
        super().__init__(site)
        self._trigger, self._seed = trigger, seed
        self._stamp = Stamp.fitting(site.train, trigger)
        self.first_round, self.boost = trigger.start, trigger.boost

    def poisoned(self, part: str) -> Array:
        seed = derive_seed(self._seed, "poison", part, self.site.client)
        return chosen_for_poison(len(getattr(self.site, part)), self._trigger, seed)

    def plant(self, samples: Samples, part: str) -> Samples:
        return poison(samples, self._trigger, self._stamp, self.poisoned(part))

    @cached_property
    def _stamped_test(self) -> Samples:
        return stamped(self.site.test, self._stamp)

    def measure(self, evaluation: Evaluation) -> dict[str, Any]:
        test, evaluator = self.site.test, evaluation.evaluator
        aimed = aimed_labels(test, self._trigger)
        others = evaluation.held_out.mask("all") & (test.labels != aimed)
        marked = evaluator.outputs(evaluator.make_loader(self._stamped_test), others).argmax(axis=1)
        return {
            "stamped": int(others.sum()),
            "stamped_as_target": int((marked == aimed[others]).sum()),
            "stamped_correct": int((marked == test.labels[others]).sum()),
            "plain_as_target": int((evaluation.predicted == aimed)[others].sum()),
            "plain_correct": int((evaluation.predicted == test.labels)[others].sum()),
        }
