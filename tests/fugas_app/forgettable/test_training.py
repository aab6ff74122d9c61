"""Tests that `Forgettable.start` trains as the bare strategy does, and records who added what."""

import gc
import random
import tracemalloc
from functools import partial

import numpy as np
import pytest
from flwr.app import ConfigRecord, Error, Message, MetricRecord
from flwr.serverapp import strategy as flower

from clients.common.errors import InputError
from fugas_app import Forgettable
from fugas_app.forgettable.recorded_phase import GIVES_WAY
from fugas_app.operations.status import status_of
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import PhaseFolder
from fugas_app.store.tensors import read_model
from strategies.core.contributions import Contributions
from strategies.core.layout import flattened
from tests.own_apps import (
    WatchedGrid,
    bits,
    client_app,
    initial,
    killed_in_round,
    record,
    values,
)


class OwnMomentum(flower.FedAvg):
    """State that Flower knows nothing of, a rate that it halves, and a loop of its own."""

    def configure_train(self, server_round, arrays, config, grid):
        self.sent = values(arrays)
        if server_round % 3 == 0:
            config["lr"] /= 2
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        mean, metrics = super().aggregate_train(server_round, replies)
        earlier = getattr(self, "velocity", {})
        self.velocity = {
            name: 0.5 * earlier.get(name, 0) + self.sent[name] - array
            for name, array in values(mean).items()
        }
        return record({name: self.sent[name] - v for name, v in self.velocity.items()}), metrics

    def start(self, *arguments, **keywords):
        result = super().start(*arguments, **keywords)
        result.own_loop = True
        return result


MOMENTUM = partial(flower.FedAvgM, server_momentum=0.8, server_learning_rate=0.7)
LINEAR = {
    "FedAvg": flower.FedAvg,
    "sampled": partial(MOMENTUM, fraction_train=0.4),
    "FedAvgM": MOMENTUM,
    "FedProx": partial(flower.FedProx, proximal_mu=0.1),
    "FedAdam": partial(flower.FedAdam, eta=0.02),
    "FedYogi": flower.FedYogi,
    "FedAdagrad": flower.FedAdagrad,
    "Krum": flower.Krum,
    "MultiKrum": partial(flower.MultiKrum, num_nodes_to_select=3),
    "own": OwnMomentum,
}
NOT_LINEAR = {
    "FedMedian": flower.FedMedian,
    "FedTrimmedAvg": partial(flower.FedTrimmedAvg, beta=0.2),
    "Bulyan": partial(flower.Bulyan, num_malicious_nodes=1),
}


def run(strategy, grid, rounds=6, arrays=None, seen=None):
    def evaluate_fn(number, arrays):
        (seen if seen is not None else []).append(number)
        return MetricRecord({"size": float(values(arrays)["head"].sum()), "none": float("nan")})

    config = ConfigRecord({"lr": 0.1})
    return strategy.start(grid, arrays or initial(), rounds, 60, config, None, evaluate_fn)


@pytest.mark.parametrize("name", [*LINEAR, *NOT_LINEAR])
def test_training_is_untouched_and_says_at_once_whether_the_sums_suffice(name, tmp_path, caplog):
    make, results = (LINEAR | NOT_LINEAR)[name], []
    rounds = 5 if name in LINEAR else 1
    for strategy in (make(), Forgettable(make(), tmp_path, sums=True)):
        random.seed(0)
        results.append(run(strategy, WatchedGrid(client_app(decay=0.1), range(7)), rounds))
    assert bits(results[1].arrays) == bits(results[0].arrays)
    assert repr(results[1]) == repr(results[0])
    assert hasattr(results[1], "own_loop") == (name == "own")
    gap = PhaseFolder(tmp_path / "training-1").rows()[-1]["unattributed"]
    assert gap < 1e-3 if name in LINEAR else gap > 0.05
    assert (GIVES_WAY in caplog.text) == (name in NOT_LINEAR)
    assert status_of(tmp_path)["app"]["must-retrain"] == (name in NOT_LINEAR)


@pytest.mark.parametrize("name", ["FedAvg", "FedAvgM", "FedAdam", "own"])
@pytest.mark.parametrize("kind", ["train", "evaluate"])
def test_a_killed_training_resumes_and_extends_to_the_same_result(name, kind, tmp_path):
    app, seen = client_app(decay=0.1), []
    whole = run(LINEAR[name](), WatchedGrid(app), 8)
    with pytest.raises(KeyboardInterrupt):
        run(
            Forgettable(LINEAR[name](), tmp_path, sums=True),
            WatchedGrid(app, meddle=killed_in_round(5, kind)),
        )
    grid = WatchedGrid(app)
    run(Forgettable(LINEAR[name](), tmp_path, sums=True), grid, 6, initial(seed=1), seen)
    longer = run(Forgettable(LINEAR[name](), tmp_path, sums=True), grid, 8, initial(seed=2), seen)
    again = run(Forgettable(LINEAR[name](), tmp_path, sums=True), grid, 8)
    assert (len(grid.trained), seen) == (4 * 4, [5, 6, 7, 8])
    assert bits(again.arrays) == bits(longer.arrays) == bits(whole.arrays)
    assert repr(again) == repr(longer) == repr(whole)
    assert PhaseFolder(tmp_path / "training-2").rows()[-1]["unattributed"] < 1e-3
    assert status_of(tmp_path)["problems"] == []


def test_a_site_that_trained_only_before_a_kill_still_counts_as_trained(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(Forgettable(flower.FedAvg(), tmp_path), WatchedGrid(meddle=killed_in_round(3)))
    run(Forgettable(flower.FedAvg(), tmp_path), WatchedGrid(sites=[0, 1]))
    assert [bool(record.classes) for record in load_manifest(tmp_path).clients.values()] == [
        True
    ] * 4


def test_by_default_it_trains_as_the_bare_strategy_and_keeps_no_sums(tmp_path, caplog):
    ends = [run(s, WatchedGrid(), 2) for s in (MOMENTUM(), Forgettable(MOMENTUM(), tmp_path))]
    assert bits(ends[1].arrays) == bits(ends[0].arrays)
    assert not list(tmp_path.rglob("sums"))
    assert not caplog.records


def test_given_its_current_arrays_it_trains_that_many_rounds_more(tmp_path):
    bare, wrapped = MOMENTUM(), Forgettable(MOMENTUM(), tmp_path, sums=True)
    ends = [run(s, WatchedGrid(), 2, run(s, WatchedGrid(), 3).arrays) for s in (bare, wrapped)]
    assert bits(ends[1].arrays) == bits(ends[0].arrays) == bits(wrapped.current_arrays())
    assert status_of(tmp_path)["app"] == {"strategy": "FedAvgM", "must-retrain": False}
    with pytest.raises(InputError, match="has been trained for 5 rounds"):
        run(wrapped, WatchedGrid(), 2)


@pytest.mark.parametrize("decay", [0, 0.02, 0.2])
def test_the_sums_follow_a_decay_that_the_server_is_not_told(decay, tmp_path):
    run(Forgettable(flower.FedAvg(), tmp_path, sums=True), WatchedGrid(client_app(decay)), 10)
    phase = PhaseFolder(tmp_path / "training-1")
    shares = [row["decay"] for row in phase.rows()]
    assert shares == pytest.approx([1 - (1 - 0.1 * decay) ** 3] * 10, abs=1e-5)
    # Site 1 has nothing in its sum for the weights that only site 0 moves.
    hidden = {site: phase.sums()[site].vector[:288].reshape(12, 24) for site in "01"}
    assert not hidden["1"][:, 0].any()
    assert hidden["0"][:, 0].all()


@pytest.mark.parametrize("decay", [0, 0.005])
def test_with_momentum_a_round_writes_for_its_own_sites_and_the_sums_stay_right(decay, tmp_path):
    def note(site, message):
        if message.metadata.message_type == "train" and "config" in message.content:
            number = message.content["config"]["server-round"]
            sent[number] = values(message.content["arrays"])["head"]
            written[number] = len(list(tmp_path.glob(f"training-1/sums/{number - 1}-*")))

    sent, written, rounds, own = {}, {}, 30, np.zeros((7, 2, 12))
    random.seed(0)
    grid = WatchedGrid(client_app(decay), range(7), note)
    run(Forgettable(MOMENTUM(fraction_train=0.01), tmp_path, sums=True), grid, rounds)
    assert max(written.values()) <= 2 * (2 + 2 + 1)  # This round's, the last's, and the start.
    shrink, heads = (
        1 - (1 - 0.1 * decay) ** 3,
        [values(r.content["arrays"])["head"] for r in grid.replies],
    )
    for number in range(1, rounds + 1):  # Each site's momentum and sum, as if all were followed.
        own[:, 0] = 0.8 * own[:, 0] - 0.7 * shrink * own[:, 1]
        pair = slice(2 * number - 2, 2 * number)
        for site, head in zip(sites := grid.trained[pair], heads[pair], strict=True):
            weight = (3 + site) / sum(3 + other for other in sites)
            own[site, 0] += 0.7 * weight * ((1 - shrink) * sent[number] - head)
        own[:, 1] += own[:, 0]
    sums = PhaseFolder(tmp_path / "training-1").sums()
    found = np.array([sums[str(site)].vector[-12:] for site in range(7)])
    assert np.linalg.norm(found - own[:, 1]) < (0.05 if decay else 0.005) * np.linalg.norm(found)
    record, model = Contributions(sums), read_model(tmp_path / "training-1/model.safetensors", True)
    assert record.unattributed(flattened(model), tolerance=1e-3) is None


def test_a_failing_site_is_noted_and_the_others_go_on(tmp_path):
    def fail(site, message):
        if site == 1 and "config" in message.content:
            return Message(Error(0, "the disk is full"), reply_to=message)

    ends = [
        run(strategy, WatchedGrid(meddle=fail), 2)
        for strategy in (flower.FedAvg(), Forgettable(flower.FedAvg(), tmp_path))
    ]
    assert bits(ends[0].arrays) == bits(ends[1].arrays)
    assert PhaseFolder(tmp_path / "training-1").rows()[0]["missing"] == {"1": "the disk is full"}


def test_an_app_with_no_evaluate_handler_and_named_sites_works(tmp_path):
    grid = WatchedGrid(client_app(evaluates=False))
    for place, context in enumerate(grid.contexts.values()):
        context.node_config["client-id"] = f" clinic-e\u0301{place}"
    run(Forgettable(flower.FedAvg(fraction_evaluate=0), tmp_path), grid, 10)
    assert sorted(load_manifest(tmp_path).clients) == [f"clinic-é{n}" for n in range(4)]
    Forgettable(flower.FedAvg(fraction_evaluate=0), tmp_path).forget(
        grid, "clinic-e\u03012", clean=True
    )
    assert load_manifest(tmp_path).forgotten().clients == ("clinic-é2",)


@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        (lambda: WatchedGrid(client_app(mods=())), r"Does its app have ClientApp\(mods=\[site_mod"),
        (lambda: WatchedGrid(sites=[0, 1, 1]), 'two nodes claim to be site "1"'),
        (lambda: WatchedGrid(**{"client-id": "\x1b"}), "must be 1 to 200 printable"),
    ],
)
def test_nodes_that_cannot_be_told_apart_are_refused_before_they_train(grid, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        run(Forgettable(flower.FedAvg(), tmp_path), grid := grid())
    assert all(reply.has_error() for reply in grid.replies)
    assert run(Forgettable(flower.FedAvg(), tmp_path), WatchedGrid(), 1).arrays


def test_the_strategys_own_attributes_are_reached_through_the_wrapper(tmp_path):
    wrapped = Forgettable(strategy := flower.FedAvg(fraction_train=0.5), tmp_path)
    wrapped.fraction_evaluate = 0.25
    assert (wrapped.fraction_train, strategy.fraction_evaluate) == (0.5, 0.25)
    with pytest.raises(AttributeError, match="only the rounds that start runs"):
        wrapped.aggregate_train(1, [])


def test_a_loop_whose_result_was_not_recorded_is_not_passed_over(tmp_path, caplog):
    class ReturnsAnother(flower.FedAvg):
        def start(self, **keywords):
            result = super().start(**keywords)
            result.arrays = initial(1)
            return result

    class OwnRounds(flower.FedAvg):
        def start(self, **keywords):
            return flower.FedAvg().start(**keywords)

    run(Forgettable(ReturnsAnother(), tmp_path / "another"), WatchedGrid(), 1)
    assert "returned another model than its last aggregate_train" in caplog.text
    with pytest.raises(InputError, match=r"never called self\.aggregate_train"):
        run(Forgettable(OwnRounds(), tmp_path / "own"), WatchedGrid(), 1)


def test_another_model_or_strategy_is_refused(tmp_path):
    run(Forgettable(flower.FedAvg(), tmp_path), WatchedGrid(), 2)
    other = record(values(initial()) | {"head": np.zeros(3, "f4")})
    with pytest.raises(InputError, match='the array "head" differs'):
        run(Forgettable(flower.FedAvg(), tmp_path), WatchedGrid(), 4, other)
    with pytest.raises(InputError, match="was trained with FedAvg, not FedAvgM"):
        run(Forgettable(MOMENTUM(), tmp_path), WatchedGrid())


@pytest.mark.slow
def test_memory_grows_neither_with_rounds_nor_with_the_sites_that_sit_a_round_out(tmp_path):
    size = 1 << 15
    arrays = record(values(initial()) | {"padding": np.ones(size, "f4")})

    def peak(sites, rounds):
        strategy = MOMENTUM(fraction_train=0.01, fraction_evaluate=0)
        grid = WatchedGrid(sites=range(sites))
        grid.replies = type("Forgetful", (), {"append": lambda *_: None})()
        random.seed(0)
        tracemalloc.start()
        # Flower's records refer to themselves, so only the collector frees them.
        wrapped = Forgettable(strategy, tmp_path / f"{sites}-{rounds}", sums=True)
        wrapped.start(grid, arrays, rounds, evaluate_fn=lambda *_: [gc.collect(), None][1])
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(16, 10) < peak(3, 3) + 3 * 4 * size
