"""The example on Flower's older API: its model before a request, and the test of the one after."""

import json
import runpy

import numpy as np

from tests.own_apps import last_receipt
from tests.support import ROOT

EXAMPLE = ROOT / "examples/numpy_client"
APP = runpy.run_path(str(EXAMPLE / "numpy_client.py"))


def by_fedavg(sites, seed):
    weights = APP["drawn"](seed)
    for _ in range(20):
        fits = [APP["Site"](site).fit(weights, {})[0] for site in sites]
        weights = [np.mean(layers, axis=0) for layers in zip(*fits, strict=True)]
    return weights


def poisoned_digits_model():
    weights = by_fedavg([0, 1, 2], 0)
    assert APP["scores"](weights)["backdoor"] > 0.5
    return weights


def assert_backdoor_is_gone(out, model):
    assert last_receipt(out)["history"]["clients"] == ["1", "2"]
    assert json.loads((out / "certificates/request-1.json").read_bytes())["outcome"] == "retrained"
    new, never = APP["scores"](list(np.load(model).values())), APP["scores"](by_fedavg([1, 2], 1))
    assert new["backdoor"] <= never["backdoor"] + 1 / 500  # That is one image.
    assert new["accuracy"] >= never["accuracy"] - 0.02
