"""The backdoor probe: a mark that only the forgetting clients teach, so its trace can be seen."""

from dataclasses import replace

import numpy as np

from clients.data.samples import Array, Samples
from clients.protocol.setup import Trigger


def stamp(images: Array, size: int) -> Array:
    """A copy of N×H×W×C images, with a dark and bright checker in the lower right corner."""
    dark, bright = (0, 255) if images.dtype == np.uint8 else (0.0, 1.0)
    checker = np.where(np.indices((size, size)).sum(axis=0) % 2 == 0, bright, dark)
    stamped = np.array(images)
    stamped[:, -size:, -size:, :] = checker[:, :, None]
    return stamped


def stamped(samples: Samples, size: int, chosen: Array | slice = slice(None)) -> Samples:
    """The samples with the chosen ones stamped. Labels stay true."""
    if not len(samples):
        return samples
    images = np.array(samples.inputs())
    images[chosen] = stamp(images[chosen], size)
    return Samples(images, np.arange(len(images)), samples.labels, samples.classes)


def poison(samples: Samples, trigger: Trigger, seed: int) -> tuple[Samples, Array]:
    """Stamp and relabel a share of the samples. Also returns the mask of those."""
    order = np.random.default_rng(seed).permutation(len(samples))
    chosen = order < round(trigger.share * len(samples))
    labels = np.where(chosen, samples.classes.index(trigger.target), samples.labels)
    return replace(stamped(samples, trigger.size, chosen), labels=labels), chosen
