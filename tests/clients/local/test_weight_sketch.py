"""Tests that the sketch of frozen weights overlooks rounding, and nothing else."""

import numpy as np
import pytest

from clients.local.state_dict import sketch_of, sketches_agree

RNG = np.random.default_rng(0)
WEIGHTS = {
    "embedding": RNG.normal(size=(3000, 384)).astype(np.float32),
    "bias": 1e-3 * RNG.normal(size=3).astype(np.float32),
    "zeros": np.zeros(5, np.float32),
    "mask": np.array([0, -np.inf], np.float32),
} | {f"layer {n}": RNG.normal(size=(8, 8)).astype(np.float32) for n in range(300)}
SKETCH = sketch_of(WEIGHTS.items())


def test_rounding_every_value_otherwise_and_another_order_do_not_matter():
    rounded = {name: a * np.float32(1 + 2**-22) for name, a in reversed(WEIGHTS.items())}
    assert not np.array_equal(rounded["embedding"], WEIGHTS["embedding"])
    assert sketches_agree(sketch_of(rounded.items()), SKETCH)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("embedding", lambda a: a.astype(np.float16).astype(np.float32)),
        ("embedding", lambda a: np.vstack([a[:-2], a[-1], a[-2]])),
        ("bias", lambda a: 1.001 * a),
        ("bias", lambda a: -a),
        ("zeros", lambda a: a + 1e-6),
        ("layer 7", lambda a: a.T),
    ],
)
def test_a_small_real_change_to_one_tensor_shows(name, change):
    changed = WEIGHTS | {name: change(WEIGHTS[name])}
    assert not sketches_agree(sketch_of(changed.items()), SKETCH)
