"""What a site computes for an exact head: its sums, and a head's hits on its held-out data."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.linalg.blas import dsyrk
from threadpoolctl import threadpool_limits

from clients.common.errors import InputError, natural_order
from clients.data.samples import Array, Samples
from clients.exact.features import SiteFeatures, content_digests, in_chunks
from clients.exact.retained import Retained
from clients.protocol.exact import MOST_FEATURES, Sums, SumsFacts
from clients.protocol.instructions import Tally
from clients.protocol.problems import SQUARED_ERROR
from clients.protocol.random_features import probabilities, random_arrays, scores


def _in_fixed_order(samples: Samples) -> Samples:
    """Sort by content. Rounding depends on the order of a sum, and a file's order must not."""
    digests = np.fromiter(content_digests(samples), "S16", len(samples))
    ranks = np.argsort(np.argsort(np.array(samples.classes)))
    ties = ranks[samples.labels] if samples.targets is None else samples.targets
    return samples[np.lexsort((ties, digests))]


def site_sums(retained: Retained, features: SiteFeatures) -> Sums:
    """Add up the features of the retained training samples, and their products."""
    features.forget_all_but(retained.train, retained.test)
    train = _in_fixed_order(retained.train)
    inputs = features.inputs(train, retained.kinds)
    if (width := len(inputs) + features.space.random) > MOST_FEATURES:
        raise InputError(
            f"its samples give {width:,} features, and the limit is {MOST_FEATURES:,}. Lower "
            "exact.features, ignore some columns, or use a pretrained model for pictures."
        )
    counts = dict(sorted(train.counts().items(), key=lambda item: natural_order(item[0])))
    train = train.with_classes(list(counts))
    arrays = random_arrays(features.space)
    gram, by_class = np.zeros((width, width), order="F"), np.zeros((len(counts), width))
    by_target = None if train.targets is None else np.zeros(width + 2)
    with threadpool_limits(1):  # The number of threads changes the rounding.
        for chunk in in_chunks(train):
            rows = features.of(chunk, retained.kinds, inputs, arrays)
            if not np.isfinite(rows).all():
                raise InputError("some of its samples' features are NaN or infinite.")
            if width:
                gram = dsyrk(1, rows.T, beta=1, c=gram, overwrite_c=True)
            for label in np.unique(chunk.labels):
                by_class[label] += rows[chunk.labels == label].sum(axis=0)
            if by_target is not None:
                targets = np.asarray(chunk.targets, np.float64)
                by_target += np.r_[targets @ rows, targets.sum(), targets @ targets]
    facts = SumsFacts(
        space=features.space,
        inputs=tuple(inputs.tolist()),
        kinds=retained.kinds if features.space.columns else (),
        counts=counts,
        classes_read=tuple(sorted({*counts, *retained.test.counts()})),
        doubt=retained.doubt,
        has_targets=by_target is not None,
    )
    return Sums(facts, gram.T[np.tri(width, dtype=bool)], by_class, by_target)


def _squared_error(retained: Retained, features: SiteFeatures, head: Mapping[str, Array]) -> Tally:
    total, count = 0.0, len(retained.test)
    for chunk in in_chunks(retained.test):
        rows = features.of(chunk, retained.test_kinds, head.get("inputs", np.zeros(0)), head)
        total += float(np.square(scores(rows, head)[:, 0] - chunk.targets).sum())
    return Tally(means={SQUARED_ERROR: (total / count, count)} if count else {})


def held_out_tally(
    retained: Retained, features: SiteFeatures, head: Mapping[str, Array], classes: Sequence[str]
) -> Tally:
    """Count a head's hits on the retained held-out samples by class, or measure its error."""
    test = retained.test
    if test.targets is not None:
        return _squared_error(retained, features, head)
    numbers = np.array([test.classes.index(c) if c in test.classes else -1 for c in classes])
    correct = np.zeros(len(test.classes), np.int64)
    for chunk in in_chunks(test):
        rows = features.of(chunk, retained.test_kinds, head.get("inputs", numbers[:0]), head)
        hits = numbers[probabilities(rows, head).argmax(axis=1)] == chunk.labels
        correct += np.bincount(chunk.labels[hits], minlength=len(correct))
    totals = test.counts().items()
    return Tally(keep={name: (int(correct[test.classes.index(name)]), n) for name, n in totals})
