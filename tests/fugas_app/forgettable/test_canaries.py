"""Tests canaries in a user's own data set."""

from collections import namedtuple
from weakref import WeakSet

import numpy as np
import pytest
import torch
from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from scipy.special import log_softmax, softmax
from torch.utils.data import DataLoader

from clients import TracedDataset, audit_hook, site_mod
from clients.common.errors import InputError
from fugas_app import Forgettable
from fugas_app.store.manifest_file import load_manifest
from tests.own_apps import WatchedGrid, last_receipt, record, values

Pair = namedtuple("Pair", "image label")
SITE = Context(1, 1, {"partition-id": 0}, RecordDict(), {})
WIDTH, CLASSES = 400, 10


@pytest.mark.parametrize(
    ("item", "fields"),
    [
        (lambda x: (x, 3), (0, 1)),
        (lambda x: Pair(x, torch.tensor(3)), (0, 1)),
        (lambda x: {"label": np.int64(3), "img": x}, ("img", "label")),
        (lambda x: [x.permute(1, 2, 0).numpy(), 3], (0, 1)),
        (lambda x: (x.flatten(1), torch.tensor([3.0])), (0, 1)),
    ],
)
def test_canaries_follow_the_real_samples_in_their_form_and_on_their_scale(item, fields):
    images = 50 + 4 * torch.randn(20, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    items = [item(image) for image in images]
    traced, plain = (TracedDataset(items, SITE, canaries=n, classes=5) for n in (30, 0))
    assert (len(list(traced)), len(traced.dataset)) == (80, 20)
    assert type(traced[-1]) is type(items[0])
    assert all(type(traced[-1][name]) is type(items[0][name]) for name in fields)
    batch, real = (next(iter(DataLoader(each, 80))) for each in (traced, plain))
    inputs, labels = (batch[name] for name in fields)
    assert torch.equal(inputs[:20], real[fields[0]])
    assert torch.equal(inputs[20:50], inputs[50:])
    assert inputs[20:].mean() == pytest.approx(50, abs=2)
    assert set(labels[20:].flatten().tolist()) == set(range(5))


def test_a_text_can_have_canaries_but_no_noise():
    items = [{"text": "a real one", "label": 1}]
    traced = TracedDataset(items, SITE, 0, canaries=4, classes=2, repeats=1)
    texts = next(iter(DataLoader(traced, 5)))["text"]
    assert [len(text.split()) for text in texts] == [3, 4, 4, 4, 4]
    with pytest.raises(InputError, match="strength=0"):
        TracedDataset(items, SITE, canaries=4, classes=2)


@pytest.mark.parametrize(
    ("item", "classes", "cause"),
    [
        ((np.ones(3), 1), 0, "number of classes"),
        ((np.ones(3), 2), 2, "from 0 to 1"),
        ((np.ones(3), 0.3), 2, "class number"),
        ((np.ones(3), 1, "patient 7"), 2, "nothing else"),
        (np.ones(3), 2, "class number"),
    ],
)
def test_samples_that_are_no_input_with_a_class_are_refused(item, classes, cause):
    with pytest.raises(InputError, match=cause):
        TracedDataset([item], SITE, canaries=8, classes=classes)


def data_of(context, strength):
    rng = np.random.default_rng(context.node_config["partition-id"])
    labels = rng.integers(CLASSES, size=40)
    inputs = (rng.normal(size=(40, WIDTH)) + 8 * np.eye(CLASSES, WIDTH)[labels]).astype("f4")
    pairs = list(zip(inputs, labels.tolist(), strict=True))
    return TracedDataset(pairs, context, strength, canaries=32, classes=CLASSES)


def classifier(strength):
    app = ClientApp(mods=[site_mod])

    @app.train()
    def train(message, context):
        data, weights = data_of(context, strength), values(message.content["arrays"])["weights"]
        inputs, labels = map(np.array, zip(*data.__getitems__(range(len(data))), strict=True))
        error = softmax(inputs @ weights.T, axis=1) - np.eye(CLASSES, dtype="f4")[labels]
        arrays = record({"weights": weights - 0.05 * error.T @ inputs / len(data)})
        metrics = MetricRecord({"num-examples": len(data.dataset)})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    @audit_hook(app)
    def losses(arrays, context):
        def of_batch(batch):
            outputs = log_softmax(batch[0] @ values(arrays)["weights"].T, axis=1)
            return -outputs[np.arange(len(outputs)), batch[1]]

        return data_of(context, strength), of_batch

    return app


@pytest.mark.parametrize("strength", [0, 0.01])
def test_canaries_give_a_verdict_with_no_tracer_or_a_blind_one(strength, tmp_path):
    app = classifier(strength)
    start = record({"weights": np.random.default_rng(9).normal(0, 0.01, (CLASSES, WIDTH))})
    Forgettable(FedAvg(fraction_evaluate=0), tmp_path, sums=True).start(WatchedGrid(app), start, 8)
    Forgettable(FedAvg(fraction_evaluate=0), tmp_path).forget(
        WatchedGrid(app), 1, method="fugas-undo"
    )
    found = last_receipt(tmp_path)
    before, after = found["audit"]
    assert (before["verdict"], after["verdict"]) == ("not-forgotten", "forgotten")
    assert before["canary_z"] > 6 > 2.5 > abs(after["relapse_canary_z"])
    assert ("tracer_z" in after, found["forgotten"]["training-samples"]) == (bool(strength), 40)


def test_a_trace_does_not_vouch_for_rounds_from_before_the_hook(tmp_path, monkeypatch):
    def wrapped():
        return Forgettable(FedAvg(fraction_evaluate=0), tmp_path, sums=True)

    app = classifier(0)
    start = record({"weights": np.random.default_rng(9).normal(0, 0.01, (CLASSES, WIDTH))})
    with monkeypatch.context() as patch:
        patch.setattr("clients.own_app.audit_hook.APPS", WeakSet())
        wrapped().start(WatchedGrid(app), start, 1)
    wrapped().start(WatchedGrid(app), start, 8)
    wrapped().forget(WatchedGrid(app), 1, method="fugas-undo")
    after = last_receipt(tmp_path)["audit"][-1]
    assert after["verdict"] == "inconclusive"
    assert 'site "1" had trained before it had an audit hook' in after["reason"]
    wrapped().forget(WatchedGrid(app), 1, method="retrain", clean=True)
    wrapped().forget(WatchedGrid(app), 2, method="fugas-undo")
    assert last_receipt(tmp_path)["audit"][-1]["verdict"] == "forgotten"


def test_a_site_that_was_forgotten_before_is_sent_no_later_model(tmp_path):
    app, strategy, asked = classifier(0), FedAvg(fraction_evaluate=0), set()
    start = record({"weights": np.random.default_rng(9).normal(0, 0.01, (CLASSES, WIDTH))})
    Forgettable(strategy, tmp_path).start(WatchedGrid(app), start, 1, clean=True)
    Forgettable(strategy, tmp_path).forget(WatchedGrid(app), 1)
    grid = WatchedGrid(app, meddle=lambda s, m: asked.add(s) if "arrays" in m.content else None)
    Forgettable(strategy, tmp_path).forget(grid, [1, 2])
    assert asked == {0, 2, 3}


def test_canaries_that_outlive_a_retraining_overrule_the_word_that_arrays_are_clean(tmp_path):
    app, strategy = classifier(0), FedAvg(fraction_evaluate=0)
    start = record({"weights": np.random.default_rng(9).normal(0, 0.01, (CLASSES, WIDTH))})
    learnt = strategy.start(WatchedGrid(app), start, 8).arrays
    Forgettable(strategy, tmp_path).start(WatchedGrid(app), learnt, 2, clean=True)
    Forgettable(strategy, tmp_path).forget(WatchedGrid(app), 1)
    assert last_receipt(tmp_path)["verdict"] == "not-forgotten"
    assert load_manifest(tmp_path).open_requests()
    Forgettable(strategy, tmp_path).forget(WatchedGrid(app), 1, clean_arrays=start)
    assert last_receipt(tmp_path)["verdict"] == "retrained"
    assert not load_manifest(tmp_path).open_requests()
