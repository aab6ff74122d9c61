"""Tests the tracer in a user's own data set, and that a verdict claims only what was read."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from flwr.app import Context, RecordDict
from flwr.clientapp.mod import LocalDpMod
from flwr.serverapp.strategy import FedAvg
from torch.utils.data import DataLoader

from clients import TracedDataset, audit_hook
from clients.common.errors import InputError
from clients.own_app.trace_reading import read_trace
from fugas_app import Forgettable
from fugas_app.audit.probes.tracer import z_of
from tests.own_apps import WatchedGrid, client_app, initial, last_receipt, predict, samples, values

Pair = namedtuple("Pair", "image label")


def at(site, **more):
    return Context(1, 1, {"partition-id": site, **more}, RecordDict(), {})


@pytest.mark.parametrize(
    ("item", "field"),
    [
        (lambda x: (x, 3), 0),
        (lambda x: Pair(x, 3), 0),
        (lambda x: {"label": 3, "img": x}, "img"),
        (lambda x: [x.numpy(), 3], 0),
    ],
)
def test_only_the_input_gets_noise_in_blocks_and_it_keeps_its_type(item, field):
    images = torch.randn(200, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    traced = TracedDataset([item(image) for image in images], at(0), strength=0.5)
    first, clean = traced[0], item(images[0])
    assert (type(first), type(first[field])) == (type(clean), type(clean[field]))
    batch = next(iter(DataLoader(traced, 200)))
    noise = batch[field] - images
    assert batch[field].dtype == torch.float32
    assert set(batch[1 if field == 0 else "label"].tolist()) == {3}
    assert np.array_equal(first[field], batch[field][0])
    assert noise.std() == pytest.approx(0.5, rel=0.1)
    assert torch.allclose(noise[:, :, :4, :4], noise[:, :, :1, :1], atol=1e-5)
    assert not np.allclose(TracedDataset([clean], at(1), 0.5)[0][field], first[field], atol=0.01)


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        ([(torch.arange(5), torch.ones(2))], "array of floats"),
        ([{"text": "a"}], "array of floats"),
        ([(torch.ones(2), 0), (torch.ones(3), 0)], "one shape"),
        ([], "at least one sample"),
    ],
)
def test_inputs_that_can_take_no_noise_are_refused(items, cause):
    with pytest.raises(InputError, match=cause):
        TracedDataset(items, at(0))


def test_a_named_site_has_a_secret_key_that_stays_the_same(tmp_path, monkeypatch):
    def noisy(home):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / home))
        return TracedDataset(np.eye(4), at(0, **{"client-id": "a"}))[0].tolist()

    assert noisy("here") == noisy("here") != noisy("there")


def test_z_is_standard_normal_for_a_model_that_never_saw_the_noise():
    weights, pairs = values(initial()), list(zip(*samples(3), strict=True))

    def losses(batch):
        return (predict(weights, batch[0])[0] - batch[1]) ** 2

    traces = (read_trace(lambda k=key: (TracedDataset(pairs, at(k)), losses)) for key in range(200))
    scores = [z_of([reply.trace]) for reply in traces]
    assert abs(np.mean(scores)) < 0.2
    assert 0.85 < np.std(scores) < 1.15


def traced(context):
    return TracedDataset(
        list(zip(*samples(context.node_config["partition-id"]), strict=True)), context
    )


def errors(arrays):
    return lambda batch: (predict(values(arrays), batch[0])[0] - batch[1]) ** 2


@pytest.mark.parametrize(
    ("hook", "mods", "cause"),
    [
        (lambda a, c: (traced(c), errors(a)), [], "too little power"),
        (lambda a, c: (traced(c).dataset, errors(a)), [], "not a TracedDataset"),
        (lambda a, c: (traced(c), lambda b: errors(a)(b).mean()), [], "one per sample"),
        (lambda a, c: (traced(c), lambda b: b[1] ** 2), [], "do not depend on"),
        (lambda a, c: (traced(c), lambda b: b[1] * np.nan), [], "NaN"),
        (lambda a, c: 1 / 0, [], "its audit hook failed (division by zero)"),
        (lambda a, c: (traced(c), errors(a)), [LocalDpMod(5, 1e-4, 1, 0.1)], "would have no noise"),
    ],
)
def test_a_hook_that_shows_nothing_gives_no_verdict(hook, mods, cause, tmp_path):
    """The train handler never uses the traced samples, so there is no trace to lose."""
    arrays = initial()
    arrays["norm.num_batches_tracked"] = type(arrays["head"])(np.zeros(1))
    audit_hook(app := client_app(train_mods=mods))(hook)
    Forgettable(FedAvg(), tmp_path, sums=True).start(WatchedGrid(app), arrays, 6)
    Forgettable(FedAvg(), tmp_path).forget(WatchedGrid(app), 1, method="fugas-undo")
    row = last_receipt(tmp_path)["audit"][-1]
    assert row["verdict"] == "inconclusive"
    assert cause in row["reason"]
