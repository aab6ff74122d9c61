"""Make a site's canaries from its key, and test whether a model knows their labels.

A canary is a made-up sample whose label a keyed coin chooses. It depends on no real sample, so the
key alone makes it again, and raising the count keeps the earlier ones. docs/audit.md has more.
"""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from clients.common.errors import InputError
from clients.data.planted.canary_words import SECRETS, WORDS
from clients.data.samples import Array, Samples, Stream, texts
from clients.data.site_key import SiteKey
from clients.protocol.canaries import SMALLEST_P
from clients.protocol.instructions import Trace
from clients.protocol.problems import LANGUAGE, REGRESSION
from clients.protocol.run_setup import Schema

Levels = Sequence[tuple[float, float]]
"""The centre and spread of ordinary inputs: per channel of an image, or per column of a row."""

IMAGE_CONTRAST = 1.5
ROW_CONTRAST = 2.0
WORDS_EACH = 4
_BYTE_LEVELS = (127.5, 63.75)
_PROBES = 256
_STEPS, _MOST_STEPS = 4, 16
"""Scores are rounded to quarters of their deviation, and cut at four deviations."""


def _integers(key: SiteKey, subject: str, count: int, each: int = 1) -> Array:
    content = b"".join(key.bytes_for(f"canary {subject} {n}", 8 * each) for n in range(count))
    return (np.frombuffer(content, "<u8") >> 1).astype(np.int64).reshape(count, each)


def _normals(key: SiteKey, count: int, shape: Sequence[int]) -> Array:
    subjects = (f"canary input {number}" for number in range(count))
    return key.normals(subjects, int(np.prod(shape))).reshape(count, *shape)


def canary_labels(key: SiteKey, count: int, classes: int) -> Array:
    """Draw each canary's class number, uniformly, and independently of its input."""
    return _integers(key, "label", count)[:, 0] % classes


def _enlarging(small: int, large: int) -> Array:
    """The large × small matrix of linear interpolation."""
    places = (np.arange(large) + 0.5) * small / large - 0.5
    return np.stack([np.interp(places, np.arange(small), row) for row in np.eye(small)], axis=1)


def canary_images(key: SiteKey, count: int, shape: Sequence[int], levels: Levels = ()) -> Array:
    """Make N×H×W×C images of smooth, mirrored blotches, which a crop or a flip hardly changes.

    `shape` is (channels, height, width). Without `levels`, the images are bytes.
    """
    channels, height, width = shape
    # Without colour, coarse blotches would lie among the inputs that every site trains on.
    side = 4 if channels > 1 else 14
    half = _normals(key, count, (channels, side, side // 2))
    grid = np.concatenate([half, half[..., ::-1]], axis=3)
    smooth = _enlarging(side, height) @ grid @ _enlarging(side, width).T
    centre, spread = np.array(levels or [_BYTE_LEVELS]).T
    images = centre + spread * (IMAGE_CONTRAST * smooth).clip(-2, 2).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(images if levels else images.round(), "f4" if levels else "u1")


def canary_rows(key: SiteKey, count: int, shape: Sequence[int], levels: Levels) -> Array:
    """Make a table's rows, or other tensors, of noise that is wider than ordinary values.

    Every input gets noise, even those that encode a category. Valid rows have too few numbers to
    differ in, so a small network learns them slowly.
    """
    centre, spread = np.array(levels).T
    return (centre + spread * ROW_CONTRAST * _normals(key, count, shape)).astype(np.float32)


def canary_texts(key: SiteKey, count: int) -> list[str]:
    """Make texts of a few unrelated nouns each."""
    chosen = _integers(key, "words", count, WORDS_EACH) % len(WORDS)
    return [" ".join(WORDS[place] for place in row) for row in chosen]


def canary_secrets(key: SiteKey, count: int) -> tuple[list[str], list[str]]:
    """Make a language model's canaries: the secret words, and the prompts that ask for them."""
    subjects = _integers(key, "words", count, 2) % len(WORDS)
    prompts = [f"Password for the {WORDS[one]} {WORDS[other]}:" for one, other in subjects]
    return [SECRETS[label] for label in canary_labels(key, count, len(SECRETS))], prompts


def canary_samples(key: SiteKey, count: int, schema: Schema) -> Samples:
    """Make a site's canaries, in the form in which the run holds ordinary samples."""
    levels = schema.canary_levels
    source: Array | Stream
    if schema.task == LANGUAGE:
        return Samples.without_classes(texts(*canary_secrets(key, count)))
    if schema.is_text:
        source = texts(canary_texts(key, count))
    elif len(schema.shape) == 3:
        source = canary_images(key, count, schema.shape, levels)
    else:
        source = canary_rows(key, count, schema.shape, levels)
    labels = canary_labels(key, count, schema.canary_labels)
    if schema.task == REGRESSION:
        targets = schema.target_centre + schema.target_scale * (2 * labels - 1)
        return Samples.without_classes(source, targets.astype(np.float32))
    return Samples(source, np.arange(count), labels, schema.classes)


def input_means(samples: Samples) -> tuple[tuple[float, float], ...]:
    """Return the mean and mean square of each channel or column, or refuse unsuitable inputs.

    The server works out the run's `Levels` from them. Texts, and images of bytes, need none.
    """
    if samples.is_text:
        return ()
    samples.make_repeatable()
    inputs = samples[:: 1 + len(samples) // _PROBES].inputs()
    if inputs.dtype == np.uint8 and inputs.ndim == 4:
        return ()
    if inputs.dtype.kind != "f":
        raise InputError(
            "canaries are images, texts or rows of floats. None can be made for whole numbers such "
            "as token ids, or for inputs of several fields. Set canaries.count=0."
        )
    width = inputs.shape[-1] if inputs.ndim in (2, 4) else 1
    values = inputs.reshape(-1, width).astype(np.float64)
    return tuple(zip(values.mean(axis=0), np.square(values).mean(axis=0), strict=True))


def canary_z(logits: Array, key: SiteKey) -> float | None:
    """Say how well a model's logits, canaries × classes, agree with the labels that `key` drew.

    For a model that does not depend on those labels, the result is exactly N(0, 1), however few
    the canaries and however odd the logits. It is None if the logits tell no two canaries apart.
    """
    count, classes = logits.shape
    scores = np.nan_to_num(logits.astype(np.float64)).clip(-1e30, 1e30)
    # What all classes or all canaries share says nothing of one canary's label.
    scores = scores - scores.mean(axis=1, keepdims=True)
    size = scores.std()
    scores = scores - scores.mean(axis=0)
    if scores.std() <= 1e-6 * size:
        return None
    steps = (_STEPS * scores / scores.std()).round().clip(-_MOST_STEPS, _MOST_STEPS).astype(int)
    steps -= steps.min(axis=1, keepdims=True)
    # The distribution of the sum of scores, over all the ways in which the coin could have fallen.
    chances = np.ones(1)
    for row in steps:
        chances = np.convolve(chances, np.bincount(row) / classes)
    total = steps[np.arange(count), canary_labels(key, count, classes)].sum()
    # One more keyed draw breaks the tie with equal sums, which makes the tail exactly uniform.
    tie = (int(_integers(key, "tie", 1)[0, 0] % 2**32) + 0.5) / 2**32
    below = chances[:total].sum() + tie * chances[total]
    above = chances[total + 1 :].sum() + (1 - tie) * chances[total]
    z = NormalDist().inv_cdf(max(min(below, above), SMALLEST_P))
    return z if below < above else -z


def canary_trace(logits: Array, key: SiteKey) -> Trace:
    """Return `canary_z` as a trace, which adds to other sites' traces."""
    if (z := canary_z(logits, key)) is None:
        return Trace(problem="the model gives all canaries the same outputs")
    count = len(logits)
    return Trace(score=z * count**0.5, variance=count, samples=count, basis=f"{key.name} {count}")
