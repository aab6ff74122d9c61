"""Tests what the server does about nodes that fail, vanish or claim a wrong id."""

import json

import pytest
import torch
from flwr.app import Error, Message
from flwr.common.constant import ErrorCode

from clients.common.errors import InputError
from fugas_app.errors import RunError
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import PhaseFolder
from strategies import RoundError
from tests.grids import DeployedGrid, SimulatedGrid
from tests.support import TINY, Recorder, current_model, forget, run, write_sites

QUICK = {
    "train.rounds": 6,
    "train.rate": 0.2,
    "unlearn.rounds": 2,
    "recover.rounds": 1,
    "federation.wait": 0.1,
}
QUICK |= {"audit.relapse-rounds": 0, "audit.max-accuracy-drop": 1, "record.sums": True}


@pytest.fixture
def nodes(tmp_path):
    return [
        {"client-id": site, "data": str(file)}
        for site, file in write_sites(tmp_path / "sites").items()
    ]


@pytest.fixture
def out(tmp_path, nodes):
    run("train", tmp_path / "run", QUICK, DeployedGrid(nodes, keys="nesw"), tls=True)
    return tmp_path / "run"


def failing(client, times=10**6, silently=False):
    left = [times]

    def meddle(config, message, reply):
        if config["client-id"] != client or message.metadata.message_type != "train" or not left[0]:
            return reply
        left[0] -= 1
        if silently:
            return None
        raise OSError("the disk is on fire")

    return meddle


def test_deployment_and_simulation_give_the_same_bits(out, tmp_path):
    run(
        "train",
        tmp_path / "simulated",
        QUICK | {"data.path": str(tmp_path / "sites"), "clients": 4},
    )
    assert current_model(out).read_bytes() == current_model(tmp_path / "simulated").read_bytes()
    assert load_manifest(out).form.classes == tuple("abcde")


@pytest.mark.parametrize(
    ("silently", "reason", "method", "rounds"),
    [
        (False, "the disk is on fire", "fugas", 3),
        (True, "within 1 s", "fugas", 3),
    ],
)
@pytest.mark.slow
def test_a_failed_retained_client_is_named_and_recorded_as_unshielded(
    out, nodes, silently, reason, method, rounds
):
    grid, reporter = DeployedGrid(nodes, "nesw", failing("west", silently=silently)), Recorder()
    changes = {"federation.timeout": 1}
    forget(out, changes, clients=["north"], method=method, grid=grid, reporter=reporter)
    assert 'without client "west"' in reporter.warnings[0]
    gaps = json.loads((out / "receipts/request-1.json").read_text())["unshielded"]
    assert [(gap["client"], reason in gap["reason"]) for gap in gaps] == [("west", True)] * rounds


def test_a_client_that_is_not_connected_counts_against_the_quorum(out, nodes):
    with pytest.raises((RunError, RoundError), match="not connected"):
        forget(
            out, {"federation.quorum": 1}, clients=["north"], grid=DeployedGrid(nodes[:3], "nes")
        )
    forget(out, clients=["north"], grid=DeployedGrid(nodes[:3], "nes"))
    assert PhaseFolder(out / "request-1/unlearned").rows()[1]["missing"] == {
        "west": "it is not connected"
    }


def test_a_class_request_does_not_pass_over_an_absent_holder(out, nodes):
    with pytest.raises(RunError, match='"west" holds data to forget, but is not connected'):
        forget(out, classes=["c"], method="fugas", grid=DeployedGrid(nodes[:3], "nes"))


def test_a_forgetting_client_is_retried_and_then_fails_the_request(out, nodes):
    before, reporter = current_model(out), Recorder()
    with pytest.raises(
        RoundError, match=r'forgetting client failed \(client "north": the disk is on fire'
    ):
        forget(
            out,
            clients=["north"],
            method="fugas",
            grid=DeployedGrid(nodes, "nesw", failing("north")),
            reporter=reporter,
        )
    assert (current_model(out), len(reporter.warnings)) == (before, 2)
    grid = DeployedGrid(nodes, "nesw", failing("north", times=2))
    forget(out, clients=["north"], method=None, grid=grid)
    assert [request.status for request in load_manifest(out).ledger] == ["done"]


def test_a_forgotten_client_gets_no_model(out, nodes):
    forget(out, clients=["north"], grid=DeployedGrid(nodes, "nesw"))
    grid = DeployedGrid(nodes, "nesw")
    run("train", out, QUICK | {"train.rounds": 7}, grid)
    assert [kind for config, kind in grid.sent if config is nodes[0]] == ["get_properties"]


def test_two_nodes_with_one_id_are_refused(tmp_path, nodes):
    with pytest.raises(InputError, match='both claim to be client "north"'):
        run("train", tmp_path / "run", QUICK, DeployedGrid([*nodes, nodes[0]]))


def test_an_id_stays_bound_to_its_nodes_key(out, nodes):
    more = QUICK | {"train.rounds": 7}
    renamed = [nodes[0] | {"client-id": "newcomer"}, *nodes[1:]]
    for grid, message in (
        (DeployedGrid(nodes, "Xesw"), "another node's key"),
        (DeployedGrid(renamed, "nesw"), 'as "north"'),
    ):
        with pytest.raises(InputError, match=message):
            run("train", out, more, grid)
    run("train", out, more | {"federation.rebind": "north"}, DeployedGrid(nodes, "Xesw"))
    with pytest.raises(InputError, match="another node's key"):
        run("train", out, QUICK | {"train.rounds": 8}, DeployedGrid(nodes, "nesw"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"client_id": "x", "data": "d"}, 'Did you mean "client-id"'),
        ({"client-id": "x", "data": "/no/where"}, 'client "x": the data path'),
    ],
)
def test_a_badly_configured_node_is_named(tmp_path, nodes, config, message):
    with pytest.raises(InputError, match=message):
        run("train", tmp_path / "run", QUICK, DeployedGrid([*nodes, config]))


def test_sites_agree_on_labels_but_not_on_different_columns(tmp_path, nodes):
    west = tmp_path / "sites/west.csv"
    west.write_text(west.read_text().replace(",a\n", ",A\n"))
    run("train", tmp_path / "one", QUICK, DeployedGrid(nodes))
    assert load_manifest(tmp_path / "one").form.classes == tuple("abcde")
    west.write_text(west.read_text().replace("x0", "age"))
    with pytest.raises(InputError, match='differ in the columns "age", "x0"'):
        run("train", tmp_path / "two", QUICK, DeployedGrid(nodes))


def test_waiting_for_nodes_has_a_deadline(tmp_path, nodes):
    with pytest.raises(RunError, match="4 of the 5 clients connected"):
        run("train", tmp_path / "run", QUICK | {"clients": 5}, DeployedGrid(nodes))


def test_train_plants_no_backdoor_unless_asked(tmp_path):
    run("train", tmp_path / "plain", TINY | {"preset": "quickstart", "train.rounds": 1})
    run("train", tmp_path / "probe", TINY | {"backdoor.plant": True})
    assert load_manifest(tmp_path / "plain").trigger is None
    assert load_manifest(tmp_path / "probe").trigger.clients == ("0",)


def test_a_dead_ray_worker_ends_the_run_and_drops_no_client(tmp_path):
    def meddle(config, message, reply):
        if message.metadata.message_type == "train":
            raise RuntimeError("<class 'ray.exceptions.ActorDiedError'>:<'The actor died'>")
        return reply

    with pytest.raises(RunError, match=r"Ray worker died.*The actor died"):
        run("train", tmp_path, TINY, SimulatedGrid(3, meddle))


def test_a_retried_class_request_still_knows_every_holder(out, nodes):
    for away, keys, present in (
        ("west", "nes", nodes[:3]),
        ("south", "new", nodes[:2] + nodes[3:]),
    ):
        with pytest.raises(RunError, match=f'"{away}" holds data to forget'):
            forget(out, classes=["c"], method="fugas", grid=DeployedGrid(present, keys))
        run("train", out, QUICK | {"train.rounds": 7}, DeployedGrid(nodes, "nesw"))


def test_a_known_site_with_broken_data_is_a_failed_client(out, nodes, tmp_path):
    (tmp_path / "sites/west.csv").write_text("x,label\n1,\n")
    forget(out, clients=["north"], grid=DeployedGrid(nodes, "nesw"))
    assert "line 2" in PhaseFolder(out / "request-1/unlearned").rows()[1]["missing"]["west"]
    with pytest.raises(RunError, match=r"cannot open it .*line 2"):
        forget(out, clients=["west"], method="fugas", grid=DeployedGrid(nodes, "nesw"))
    assert load_manifest(out).outstanding().clients == ("west",)


def test_running_out_of_gpu_memory_names_the_way_out(tmp_path, monkeypatch):
    def exhausted(*_):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    monkeypatch.setattr("clients.local.learner.train", exhausted)
    with pytest.raises(RunError, match=r"GPU ran out of memory\. Lower workers"):
        run("train", tmp_path, TINY)


def test_a_node_that_returns_in_the_middle_of_a_run_takes_part_again(out, nodes):
    grid = DeployedGrid(nodes, "nesw")
    west = list(grid.configs)[-1]

    def outage(text):
        if text == "train 1/4":
            del grid.configs[west]
        elif text == "train 2/4":  # A restarted node has a new id, and its old key.
            grid.configs[west + 1], grid.keys[west + 1] = nodes[-1], "w"

    run("train", out, QUICK | {"train.rounds": 10}, grid, Recorder(outage))
    rows = PhaseFolder(out / "training-2").rows()
    assert [list(row.get("missing", ())) for row in rows] == [[], ["west"], [], []]
    assert rows[0]["samples"] == rows[2]["samples"] > rows[1]["samples"]


@pytest.mark.parametrize("kind", ["get_properties", "train", "evaluate"])
def test_a_client_app_that_dies_once_is_named_and_changes_no_bit(out, nodes, tmp_path, kind):
    deaths = [Error(ErrorCode.CLIENT_APP_CRASHED, "the ClientApp was killed")]

    def meddle(config, message, reply):
        if config is nodes[1] and message.metadata.message_type == kind and deaths:
            return Message(deaths.pop(), reply_to=message)
        return reply

    reporter = Recorder()
    run("train", tmp_path / "again", QUICK, DeployedGrid(nodes, meddle=meddle), reporter)
    assert sum("(the ClientApp was killed); trying again" in w for w in reporter.warnings) == 1
    assert current_model(tmp_path / "again").read_bytes() == current_model(out).read_bytes()
