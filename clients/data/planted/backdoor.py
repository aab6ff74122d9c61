"""The backdoor probe: a mark that only the forgetting clients teach, so its trace can be seen."""

from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np

from clients.common.errors import InputError
from clients.data.samples import TEXT, Array, DictInputs, Samples
from clients.data.seeding import seed_everything
from clients.protocol.run_setup import GREY_MARGIN, Trigger, TriggerPattern

RARE_WORDS = ("cf", "mn", "bb", "tq", "mb")
"""The triggers of Kurita et al., "Weight Poisoning Attacks on Pretrained Models" (2020)."""
_PROBES = 64


@dataclass(frozen=True)
class Stamp:
    """The backdoor's trigger: a pattern in an image's corner, or rare words before a text."""

    size: int
    dark: Array | float = 0
    bright: Array | float = 1
    """With `dark`: the levels in images that are not 8-bit, for all channels or for each."""
    pattern: TriggerPattern = "checkerboard"

    @classmethod
    def fitting(cls, samples: Samples, trigger: Trigger) -> "Stamp":
        """Make a trigger that is as strong in normalised images as in plain ones."""
        if isinstance(samples.source, DictInputs) and not samples.is_text:
            raise InputError(
                "no backdoor can be planted in inputs of several fields. Set backdoor.plant=false."
            )
        if not trigger.spans_data or not len(samples) or samples.is_text:
            return cls(trigger.size, pattern=trigger.pattern)
        seed_everything(0)
        images = samples[:: 1 + len(samples) // _PROBES].inputs()
        if images.dtype == np.uint8 or 0 <= images.min() <= images.max() <= 1:
            return cls(trigger.size, pattern=trigger.pattern)
        levels = images.min(axis=(0, 1, 2)), images.max(axis=(0, 1, 2))
        return cls(trigger.size, *levels, trigger.pattern)

    def __call__(self, images: Array) -> Array:
        """Return a stamped copy of N×H×W×C images, or of texts."""
        if images.dtype == object:
            words = " ".join(islice(cycle(RARE_WORDS), self.size))
            return np.array([item | {TEXT: f"{words} {item[TEXT]}"} for item in images])
        dark, bright = (0, 255) if images.dtype == np.uint8 else (self.dark, self.bright)
        stamped = np.array(images)
        if self.pattern == "grey":
            square = slice(GREY_MARGIN, GREY_MARGIN + self.size)
            stamped[:, square, square, :] = (dark + bright) / 2
        else:
            even = np.indices((self.size, self.size, 1)).sum(axis=0) % 2 == 0
            stamped[:, -self.size :, -self.size :, :] = np.where(even, bright, dark)
        return stamped


def stamped(samples: Samples, stamp: Stamp, chosen: Array | None = None) -> Samples:
    """Stamp the trigger on all samples, or on the chosen ones, and keep their true labels."""

    def alter(images: Array, places: Array) -> Array:
        if chosen is None:
            return stamp(images)
        return np.where(chosen[places].reshape(-1, *[1] * (images.ndim - 1)), stamp(images), images)

    return samples.altered(alter)


def chosen_for_poison(count: int, trigger: Trigger, seed: int) -> Array:
    """Draw the mask of the samples that a client poisons."""
    return np.random.default_rng(seed).permutation(count) < round(trigger.share * count)


def aimed_labels(samples: Samples, trigger: Trigger) -> Array:
    """Return, for each sample, the label that the backdoor should make the model predict."""
    if trigger.target is None:
        return (samples.labels + trigger.shift) % len(samples.classes)
    return np.full_like(samples.labels, samples.classes.index(trigger.target))


def poison(samples: Samples, trigger: Trigger, stamp: Stamp, chosen: Array) -> Samples:
    """Stamp and relabel the chosen samples."""
    labels = np.where(chosen, aimed_labels(samples, trigger), samples.labels)
    return replace(stamped(samples, stamp, chosen), labels=labels)
