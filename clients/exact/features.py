"""Turn a site's samples into features, a fixed number of samples at a time."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from clients.common.errors import InputError, quoted
from clients.data.samples import TEXT, Array, Samples, Stream
from clients.data.site import Site
from clients.exact.cache import VectorCache
from clients.protocol.exact import (
    RANDOM_FOR_COLUMNS,
    RANDOM_FOR_VECTORS,
    ExactOrder,
    FeatureSpace,
)
from clients.protocol.random_features import column_features, used_inputs, vector_features
from clients.protocol.run_setup import Setup
from clients.protocol.schema import Kind

if TYPE_CHECKING:
    from clients.exact.backbones import Backbone

CHUNK = 512


def in_chunks(samples: Samples) -> Iterator[Samples]:
    """Yield the samples in pieces, so that memory does not grow with their number."""
    return (samples[low : low + CHUNK] for low in range(0, len(samples), CHUNK))


def content_digests(samples: Samples) -> Iterator[bytes]:
    """Yield a digest of each sample's input, long enough to be a key for it."""
    for place in range(len(samples)):
        values = samples.one(place)
        content = f"{values.dtype} {values.shape}".encode() + values.tobytes()
        yield hashlib.blake2b(content, digest_size=16).digest()


def from_0_to_1(values: Array) -> Array:
    """Bring bytes to the range from 0 to 1. Other numbers are taken as they are."""
    return values.astype(np.float32) / 255 if values.dtype == np.uint8 else values


def _values(samples: Samples) -> Array:
    if isinstance(samples.source, Stream):  # One by one, a random transform draws the same.
        return np.stack([samples.one(place) for place in range(len(samples))])
    return samples.inputs()


def _categories(kinds: Sequence[Kind], width: int) -> Array:
    return np.array([kind == "category" for kind in kinds] or [False] * width)


class SiteFeatures:
    """Computes the features of one site's samples, and caches what a pretrained model gives."""

    def __init__(self, site: Site, setup: Setup, order: ExactOrder, cache: Path) -> None:
        self._backbone: Backbone | None = None
        self._cache: VectorCache | None = None
        shape, is_text = site.train.shape, site.train.is_text
        facts: dict[str, Any] = {"shape": site.train.source.shape[1:]}
        if order.model != "auto" or is_text:
            from clients.exact.backbones import load_backbone  # Late, since it imports torch.

            if not is_text and len(shape) != 3:
                raise InputError(
                    f"the model {quoted(order.model)} is for texts or pictures. Set "
                    "data.text-column, or set model=auto for a table's columns."
                )
            self._backbone = load_backbone(order.model, is_text, setup.finetune, setup.device)
            (trial,) = self._backbone.vectors(["a" if is_text else np.zeros((8, 8, 3), np.float32)])
            facts = {"shape": trial.shape, "backbone": self._backbone.facts}
            self._cache = VectorCache(cache, self._backbone.digest)
        elif len(shape) == 1:
            facts = {"columns": site.columns or tuple(map(str, range(shape[0])))}
        usual = RANDOM_FOR_COLUMNS if "columns" in facts else RANDOM_FOR_VECTORS
        random = usual if order.features is None else order.features
        self.space = FeatureSpace(random=random, seed=setup.seed, **facts)

    def inputs(self, samples: Samples, kinds: Sequence[Kind]) -> Array:
        """List the inputs that these samples can set."""
        if not self.space.columns:
            return np.arange(prod(self.space.shape))
        categories, used = _categories(kinds, len(self.space.columns)), np.zeros(0, np.int64)
        for chunk in in_chunks(samples):
            used = np.union1d(used, used_inputs(_values(chunk), categories))
        return used

    def _vectors(self, samples: Samples, places: Sequence[int]) -> list[Array]:
        assert self._backbone is not None
        if samples.is_text:
            return self._backbone.vectors([item[TEXT] for item in samples.inputs()[places]])
        return self._backbone.vectors([from_0_to_1(samples.one(place)) for place in places])

    def of(
        self, samples: Samples, kinds: Sequence[Kind], inputs: Array, arrays: Mapping[str, Array]
    ) -> Array:
        """Compute the samples' features, with the random ones that `arrays` describe."""
        if self.space.columns:
            categories = _categories(kinds, len(self.space.columns))
            return column_features(_values(samples), categories, inputs, arrays)
        if self._cache is None:
            return vector_features(_values(samples).reshape(len(samples), -1), arrays)
        vectors = self._cache.vectors(
            list(content_digests(samples)), partial(self._vectors, samples)
        )
        return vector_features(np.stack(vectors), arrays)

    def forget_all_but(self, *kept: Samples) -> None:
        """Take every other sample out of the cache."""
        if self._cache is not None:
            self._cache.keep_only(digest for part in kept for digest in content_digests(part))

    def close(self) -> None:
        """Close the cache."""
        if self._cache is not None:
            self._cache.close()
