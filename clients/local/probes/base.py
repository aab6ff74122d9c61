"""The interface of a probe at a site."""

from typing import TYPE_CHECKING, Any

import numpy as np

from clients.data.samples import Array, Samples
from clients.data.site import Site

if TYPE_CHECKING:
    from clients.local.examiner import Examination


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

    def measure(self, exam: "Examination") -> dict[str, Any]:
        """Its fields of the `Tally`."""
        return {}
