"""Tests the default request in a user's app: a retraining, called certain only when it is."""

import shutil
from functools import partial

import numpy as np
import pytest
from flwr.app import ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

from clients.common.errors import InputError
from fugas_app import Forgettable
from fugas_app.errors import RejectedError, RunError
from fugas_app.operations.status import status_of
from fugas_app.rounds.utility import LEARNING_CURVE
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import PhaseFolder
from fugas_app.store.tensors import read_arrays
from strategies import FastRetrain, Plan, Training
from tests.certificates import issued
from tests.failures import Failure
from tests.own_apps import (
    ALL_FOUR,
    COUNT,
    WatchedGrid,
    bits,
    client_app,
    error_at,
    initial,
    killed_at_message,
    killed_in_round,
    last_findings,
    last_receipt,
    record,
    samples,
    scoring,
    values,
)
from tests.support import command, models_in

ROUNDS = 30
OUTLINE = FastRetrain(plan=Plan(training=Training([], ROUNDS)), server_only=True)
STAGES = [stage.rounds for stage in OUTLINE.stages([1]) if stage.recipe]
MOMENTUM = partial(flower.FedAvgM, server_momentum=0.5)
ADAM = partial(flower.FedAdam, eta=0.02)


def config():
    return ConfigRecord({"lr": 0.02})


def train(strategy, out, rounds=ROUNDS, first=None, grid=None, clean=True):
    first, grid = first or initial(), grid or WatchedGrid()
    return Forgettable(strategy, out).start(grid, first, rounds, 60, config(), clean=clean).arrays


def bare(strategy, sites, rounds=ROUNDS, first=None):
    return strategy.start(WatchedGrid(sites=sites), first or initial(), rounds, 60, config()).arrays


def out_of_reach(out):
    """Sites at which no new model comes near the current one, so that every stage must run."""
    best = bits(Forgettable(flower.FedAvg(), out).current_arrays())
    return scoring("accuracy", lambda arrays: 0.9 if bits(arrays) == best else 0.5)


@pytest.fixture(scope="module")
def _trained(tmp_path_factory):
    train(flower.FedAvg(), out := tmp_path_factory.mktemp("app") / "run")
    return out


@pytest.fixture
def out(_trained, tmp_path):
    return shutil.copytree(_trained, tmp_path / "run")


def wrapped(out):
    return Forgettable(flower.FedAvg(**ALL_FOUR), out)


@pytest.mark.parametrize(
    ("make", "online"),
    [
        (flower.FedAvg, [0, 1, 2, 3]),
        (MOMENTUM, [0, 2, 3]),
        (ADAM, [0, 1, 2, 3]),
        (flower.FedMedian, [0, 2, 3]),
    ],
)
def test_the_default_retrains_in_fewer_rounds_than_the_training(make, online, tmp_path):
    old = train(strategy := make(**ALL_FOUR), tmp_path)
    new = Forgettable(strategy, tmp_path).forget(grid := WatchedGrid(sites=online), 1)
    receipt, first = last_receipt(tmp_path), values(initial())
    rounds = receipt["history"]["rounds"]
    assert (receipt["method"]["name"], receipt["verdict"]) == ("fast-retrain", "retrained")
    assert rounds in np.cumsum(STAGES)
    assert rounds <= ROUNDS / 2
    assert (grid.trained, receipt["history"]["clients"]) == ([0, 2, 3] * rounds, ["0", "2", "3"])
    assert error_at(new, [0, 2, 3]) < 1.1 * error_at(old, [0, 2, 3])
    assert [bit[:3] for bit in bits(new)] == [bit[:3] for bit in bits(initial())]
    assert values(new)[COUNT] == pytest.approx(3 * rounds, abs=rounds)
    # Only the leaver's input 1 is ever other than zero.
    assert values(old)["norm.running_mean"][1] or make is flower.FedMedian
    assert not values(new)["norm.running_mean"][1]
    assert values(new)["norm.running_mean"][-1]
    assert np.allclose(values(new)["hidden"][:, 1], first["hidden"][:, 1], rtol=0, atol=1e-5)
    assert list(models_in(tmp_path)) == ["request-1/unlearned/model.safetensors"]
    assert not list(tmp_path.rglob("sums"))
    status = status_of(tmp_path)
    assert (status["problems"], status["next"]) == ([], [])


class MedianWithMomentum(flower.FedAvgM):
    aggregate_train = flower.FedMedian.aggregate_train


@pytest.mark.parametrize("make", [flower.FedMedian, MedianWithMomentum, flower.FedAvg])
def test_a_robust_rule_stays_in_force(make, tmp_path):
    def poison(site, message):
        if site == 3 and message.metadata.message_type == "train" and "arrays" in message.content:
            arrays = values(message.content["arrays"])
            content = {"arrays": record(arrays | {"idle": arrays["idle"] + 1})}
            content["metrics"] = MetricRecord({"train_loss": 1.0, "num-examples": 60})
            return Message(RecordDict(content), reply_to=message)

    train(make(), tmp_path, 20, record(values(initial()) | {"idle": np.zeros(2, "f4")}))
    new = Forgettable(make(fraction_evaluate=0), tmp_path).forget(WatchedGrid(meddle=poison), 0)
    assert last_receipt(tmp_path)["history"]["rounds"] < 20
    assert values(new)["idle"].any() == (make is flower.FedAvg)


def test_its_last_stage_replays_the_apps_training_and_a_fall_keeps_the_old_models(tmp_path):
    train(strategy := ADAM(), tmp_path)
    new = Forgettable(strategy, tmp_path).forget(WatchedGrid(meddle=out_of_reach(tmp_path)), 0)
    assert bits(new) == bits(bare(ADAM(), [1, 2, 3]))
    rows = PhaseFolder(tmp_path / "request-1/unlearned").rows()
    assert [row["round"] for row in rows] == list(range(1, sum(STAGES) + ROUNDS + 1))
    receipt = last_receipt(tmp_path)
    assert (receipt["verdict"], receipt["purges-old-models"]) == ("retrained", False)
    assert last_findings(tmp_path)["utility-fell"]["reason"] in receipt["summary"]
    assert PhaseFolder(tmp_path / "training-1").model.exists()
    status = status_of(tmp_path)
    assert (status["requests"][0]["utility-fell"], len(status["next"])) == (True, 2)
    assert status["next"][-1].endswith(f"fugas purge {tmp_path}")
    assert "models-kept" in issued(tmp_path, 1).codes


def test_retrain_gives_the_bits_of_a_federation_without_the_site(tmp_path):
    strategy = ADAM()  # The object that has trained still holds every site's updates.
    for rounds in (5, 8):
        train(strategy, tmp_path, rounds)
    with pytest.raises(KeyboardInterrupt):
        Forgettable(strategy, tmp_path).forget(
            WatchedGrid(meddle=killed_in_round(4)), 0, method="retrain"
        )
    assert status_of(tmp_path)["next"][0].endswith("forget(grid, ['0'])")
    arrays = Forgettable(strategy, tmp_path).forget(grid := WatchedGrid(), 0)
    assert bits(arrays) == bits(bare(ADAM(), [1, 2, 3], 8))
    assert len(grid.trained) == 5 * 3
    receipt = last_receipt(tmp_path)
    assert (receipt["request"], receipt["method"]["name"]) == (1, "retrain")


def test_a_model_that_changes_its_shape_is_replayed(tmp_path):
    class Growing(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            trees = [reply.content["arrays"]["trees"].numpy() for reply in replies]
            return record({"trees": np.unique(np.concatenate(trees))}), None

    def grow(site, message):
        if message.metadata.message_type == "train" and "arrays" in message.content:
            trees = np.append(message.content["arrays"]["trees"].numpy(), site).astype("u1")
            return Message(RecordDict({"arrays": record({"trees": trees})}), reply_to=message)

    strategy, grid = Growing(fraction_evaluate=0), WatchedGrid(meddle=grow)
    train(strategy, tmp_path, 20, record({"trees": np.zeros(0, "u1")}), grid)
    assert values(Forgettable(strategy, tmp_path).forget(grid, 2))["trees"].tolist() == [0, 1, 3]
    assert last_receipt(tmp_path)["history"]["rounds"] == 20


def test_a_request_that_is_killed_again_and_again_ends_with_the_same_bits(out, tmp_path):
    """Each run gets a few messages further, so every stage and the audit are cut short."""
    whole, score = shutil.copytree(out, tmp_path / "whole"), out_of_reach(out)
    expected, kills, asked = wrapped(whole).forget(WatchedGrid(meddle=score), 0), 0, 0
    while not load_manifest(out).forgotten():
        kill = killed_at_message(26)
        grid = WatchedGrid(meddle=lambda *sent, kill=kill: kill(*sent) or score(*sent))
        try:
            wrapped(out).forget(grid, 0)
        except KeyboardInterrupt:
            kills += 1
        asked += len(grid.trained)
        assert kills < ROUNDS
    assert kills > len(STAGES) + 1
    assert asked <= 3 * (sum(STAGES) + ROUNDS + kills)
    assert bits(wrapped(out).current_arrays()) == bits(expected)
    assert [request.verdict for request in load_manifest(out).ledger] == ["retrained"]


@pytest.mark.parametrize("word", ["start", "forget", "clean_arrays"])
def test_without_the_users_word_a_request_is_recorded_and_stops(word, tmp_path):
    train(flower.FedAvg(), tmp_path, 1, clean=False)
    with pytest.raises(InputError, match=r"clean=True.*clean_arrays=.*is on record"):
        wrapped(tmp_path).forget(grid := WatchedGrid(), 1)
    assert (grid.trained, load_manifest(tmp_path).outstanding().clients) == ([], ("1",))
    train(flower.FedAvg(), tmp_path, 2, initial(seed=5), grid)  # A word on other arrays is none.
    assert grid.trained == [0, 2, 3]
    with pytest.raises(InputError, match="clean=True"):
        wrapped(tmp_path).forget(grid, 1)
    if word == "start":
        train(flower.FedAvg(), tmp_path, 2)
    how = {"start": {}, "forget": {"clean": True}, "clean_arrays": {"clean_arrays": initial(7)}}
    wrapped(tmp_path).forget(grid, 1, **how[word])
    wrapped(tmp_path).forget(grid, 2)
    assert [request.verdict for request in load_manifest(tmp_path).ledger] == ["retrained"] * 2
    assert "pretrained" in last_findings(tmp_path)


class Anchored(flower.FedAvg):
    """It keeps the arrays that it was built with, and a drift that begins with them."""

    def __init__(self, first):
        super().__init__()
        self.anchor, self.drift = values(first)["head"], {"head": values(first)["head"] / 2}

    def aggregate_train(self, server_round, replies):
        mean, metrics = super().aggregate_train(server_round, replies)
        self.drift = {"head": self.drift["head"] / 2}
        head = 0.99 * values(mean)["head"] + 0.01 * self.anchor + self.drift["head"] / 10
        return record(values(mean) | {"head": head}), metrics


def holds_any_of(folder, arrays):
    stored = (a for file in folder.rglob("*.safetensors") for a in read_arrays(file)[0].values())
    return any(np.array_equal(a, values(arrays)[name]) for a in stored for name in ("head", "bias"))


@pytest.mark.parametrize("method", [None, "retrain"])
@pytest.mark.parametrize("make", [lambda _: MOMENTUM(), lambda _: ADAM(), Anchored])
def test_with_clean_arrays_nothing_of_the_old_first_arrays_reaches_the_model(
    make, method, tmp_path
):
    """Two runs whose first arrays and strategies had learnt other things end with the same bits."""
    ends, clean = [], initial(seed=9)
    for seed in (0, 1):
        out, strategy = tmp_path / str(seed), make(initial(seed))
        first = initial(seed) if make is Anchored else bare(strategy, range(4), 2, initial(seed))
        train(strategy, out, 20 if method is None else 3, first, clean=False)
        assert holds_any_of(out, first)
        forget = partial(Forgettable(strategy, out).forget, method=method)
        level = scoring("accuracy", lambda _: 0.9)
        with pytest.raises(KeyboardInterrupt):  # What is begun from other arrays must not count.
            forget(WatchedGrid(meddle=killed_in_round(2)), 0, clean_arrays=initial(seed + 5))
        if seed:  # An attempt that is given up, since the next one has other sites.
            with pytest.raises(KeyboardInterrupt):
                forget(
                    WatchedGrid(meddle=killed_in_round(2)), 0, clean_arrays=initial(4), without=3
                )
        ends.append(bits(forget(WatchedGrid(meddle=level), 0, clean_arrays=clean)))
        assert not holds_any_of(out, first)
        ends.append(bits(forget(WatchedGrid(meddle=level), 1)))
        assert holds_any_of(out, clean)
        assert last_receipt(out)["history"]["first-weights"].startswith(f"request-{1 + 2 * seed}/")
        assert (len(load_manifest(out).purges), status_of(out)["problems"]) == (2, [])
    assert ends[:2] == ends[2:]
    if method and make is not Anchored:
        assert ends[1] == bits(bare(make(clean), [2, 3], 3, clean))


def test_a_strategy_that_trained_before_it_was_wrapped_brings_nothing_of_that(tmp_path):
    bare(used := MOMENTUM(), range(4), 2)
    train(used, tmp_path, 3)
    new = Forgettable(used, tmp_path).forget(WatchedGrid(), 0)
    assert bits(new) == bits(bare(MOMENTUM(), [1, 2, 3], 3))


def test_arrays_that_cannot_be_clean_are_refused(out):
    other = record(values(initial()) | {"head": np.zeros(3, "f4")})
    for arrays, cause in ((wrapped(out).current_arrays(), "model of this run"), (other, '"head"')):
        with pytest.raises(InputError, match=f"{cause}.*is on record"):
            wrapped(out).forget(WatchedGrid(), 0, clean_arrays=arrays)
    assert not load_manifest(out).ledger


@pytest.mark.parametrize("method", [None, "retrain"])
@pytest.mark.parametrize("fault", ["away", "drops out", "fails"])
def test_a_retraining_needs_every_site_unless_told_to_do_without(fault, method, out):
    def meddle(site, message):
        config = message.content.config_records.get("config", {})
        if (message.metadata.message_type, config.get("server-round"), site) == ("train", 2, 3):
            if fault == "fails":
                return Message(Error(0, "out of memory"), reply_to=message)
            grid.get_node_ids = lambda: list(grid.contexts)[:3]

    grid = WatchedGrid(sites=range(3 if fault == "away" else 4), meddle=meddle)
    with pytest.raises(RunError, match=r'client "3".*without=.*is on record'):
        Forgettable(flower.FedAvg(), out).forget(grid, 0, method=method, wait=0)
    assert load_manifest(out).current == "training-1"
    wrapped(out).forget(grid := WatchedGrid(), 0, method=method, without=3, wait=0)
    receipt = last_receipt(out)
    assert (receipt["verdict"], receipt["history"]["clients"]) == ("retrained", ["1", "2"])
    assert (set(grid.trained), last_findings(out)["without"]["clients"]) == ({1, 2}, ["3"])


def test_a_site_that_comes_late_is_waited_for(out):
    grid, calls = WatchedGrid(), iter([2])
    grid.get_node_ids = lambda: list(grid.contexts)[: next(calls, 4)]
    wrapped(out).forget(grid, 0)
    assert last_receipt(out)["history"]["clients"] == ["1", "2", "3"]


def test_a_replay_that_diverges_is_rejected(out):
    def blow_up(site, message):
        if "lr" in (config := message.content.config_records.get("config", {})):
            config["lr"] = np.inf

    with pytest.raises(RejectedError), np.errstate(all="ignore"):
        wrapped(out).forget(WatchedGrid(meddle=blow_up), 0)
    assert (last_receipt(out)["verdict"], load_manifest(out).current) == ("damaged", "training-1")


@pytest.mark.parametrize(("writes", "state"), [(0, "is not recorded"), (5, "is on record")])
def test_a_full_disk_says_whether_the_request_was_recorded(writes, state, out):
    with Failure("full disk", writes).armed(), pytest.raises(RunError, match=state):
        wrapped(out).forget(WatchedGrid(), 0)
    assert bool(load_manifest(out).requested()) == bool(writes)
    wrapped(out).forget(WatchedGrid(), 0)
    assert [request.verdict for request in load_manifest(out).ledger] == ["retrained"]


@pytest.mark.parametrize("cause", ["keep_old", "no evaluate handler"])
def test_the_old_models_stay_if_asked_for_or_if_nothing_was_measured(cause, out):
    is_asked = cause == "keep_old"
    wrapped(out).forget(WatchedGrid(client_app(evaluates=is_asked)), 0, keep_old=is_asked)
    assert last_receipt(out)["verdict"] == "retrained"
    assert ("utility-unknown" in last_findings(out)) != is_asked
    assert (len(models_in(out)), load_manifest(out).purges) == (2, [])
    assert "models-kept" in issued(out, 1).codes


def test_the_goal_stays_the_last_trainings_score_over_several_requests(tmp_path, monkeypatch):
    def goal_on_forgetting(site, **how):
        goals.clear()
        Forgettable(flower.FedAvg(), tmp_path).forget(everyone(), site, max_accuracy_drop=1, **how)
        return goals and goals[-1].error

    def goal_by(model, then, now):
        counts = (sum(len(samples(site)[1]) for site in range(first, 6)) for first in (then, now))
        fewer = next(counts) / next(counts)
        return pytest.approx(error_at(model, range(now, 6)) * fewer**LEARNING_CURVE)

    goals, is_finished = [], FastRetrain.is_finished
    monkeypatch.setattr(
        FastRetrain, "is_finished", lambda s: goals.append(s.training.goal) or is_finished(s)
    )
    everyone, strategy = partial(WatchedGrid, sites=range(6)), flower.FedAvg()
    start = partial(Forgettable(strategy, tmp_path, sums=True).start, train_config=config())
    trained = start(everyone(), initial(), ROUNDS, clean=True).arrays
    assert not goal_on_forgetting(0, method="fugas-undo")
    for site in (1, 2):
        assert goal_on_forgetting(site) == goal_by(trained, 0, site + 1)
        assert last_receipt(tmp_path)["history"]["rounds"] < ROUNDS
    trained = start(everyone(), initial(), ROUNDS + 1).arrays
    assert goal_on_forgetting(3) == goal_by(trained, 3, 4)


@pytest.mark.usefixtures("blank_figures")
def test_its_certificate_is_for_the_export_and_verify_checks_its_history(out, tmp_path, capsys):
    wrapped(out).forget(WatchedGrid(sites=[0, 1, 3]), 2, reference="case 7")
    file = tmp_path / "model.safetensors"
    for words in (("verify", out), ("report", out), ("export", out, file)):
        assert command(capsys, *words)[0] == 0
    certificate = issued(out, 1)
    assert (certificate.outcome, certificate.document["reference"]) == ("retrained", "case 7")
    assert {"pretrained", "app-state", "models-purged"} <= certificate.codes.keys()
    assert not {"not-measured", "starting-point", "not-purged"} & certificate.codes.keys()
    assert certificate.certifies(file)
    phase = PhaseFolder(out / "request-1/unlearned")
    phase.write_rows(phase.rows()[:-1])
    status, _, errors = command(capsys, "verify", out)
    assert status
    assert str(phase.rounds_file) in errors


def test_an_earlier_model_of_the_run_is_refused_as_clean_arrays_even_once_purged(out):
    stale = wrapped(out).current_arrays()
    wrapped(out).forget(WatchedGrid(), 3)
    assert not PhaseFolder(out / "training-1").model.exists()
    with pytest.raises(InputError):
        wrapped(out).forget(WatchedGrid(), 2, clean_arrays=stale)
    assert len(load_manifest(out).ledger) == 1


@pytest.mark.parametrize("method", [None, "retrain"])
def test_a_site_that_never_trained_takes_no_part_in_a_request(method, out):
    wrapped(out).forget(grid := WatchedGrid(sites=[0, 1, 2, 7]), 3, method=method)
    assert set(grid.trained) == {0, 1, 2}
