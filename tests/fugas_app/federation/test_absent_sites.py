"""A retraining needs every retained site, from its first round to its last score."""

import pytest

from fugas_app.errors import RunError
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import PhaseFolder
from tests.grids import DeployedGrid
from tests.sites import LEAN
from tests.support import Recorder, command, findings, forget, receipt, run, write_sites

NEEDED = 'needs every retained client.*"west".*--without'


@pytest.fixture
def nodes(tmp_path):
    files = write_sites(tmp_path / "sites")
    return [{"client-id": site, "data": str(file)} for site, file in files.items()]


@pytest.fixture
def out(tmp_path, nodes):
    run("train", tmp_path / "run", LEAN | {"train.rounds": 3}, DeployedGrid(nodes))
    return tmp_path / "run"


def request(out, grid, changes=None, method=None, **how):
    forget(out, changes, clients=["north"], method=method, grid=grid, **how)
    return receipt(out, len(load_manifest(out).ledger))


def clients_by_round(out):
    return [row["clients"] for row in PhaseFolder(out / load_manifest(out).current).rows()]


def assert_still_open(out):
    manifest = load_manifest(out)
    assert (manifest.current, manifest.outstanding().clients) == ("training-1", ("north",))


@pytest.mark.usefixtures("blank_figures")
def test_a_site_that_is_absent_at_the_start_fails_the_command_unless_it_is_named(
    tmp_path, nodes, capsys
):
    values = LEAN | {"data.path": str(tmp_path / "sites"), "clients": 4}
    run("train", out := tmp_path / "run", values)
    (tmp_path / "sites/west.csv").unlink()
    words = ("forget", out, "--client", "north", "--in-process")
    assert command(capsys, *words, "--without", "wets")[0] == 2
    status, _, errors = command(capsys, *words)
    assert (status, '"west"' in errors) == (1, True)
    assert_still_open(out)
    assert command(capsys, *words, "--without", "west")[0] == 0
    assert findings(out, 1)["without"]["clients"] == ["west"]
    done = receipt(out, 1)
    assert (done["verdict"], done["history"]["clients"]) == ("retrained", ["east", "south"])


@pytest.mark.parametrize("last_heard", ["unlearn 1/", "unlearn 3/"], ids=["rounds", "scores"])
def test_a_site_that_goes_in_the_middle_fails_it_and_it_resumes(out, nodes, last_heard):
    grid = DeployedGrid(nodes)
    west = list(grid.configs)[-1]
    outage = Recorder(lambda text: last_heard in text and grid.configs.pop(west))
    with pytest.raises(RunError, match=NEEDED):
        request(out, grid, method="retrain", reporter=outage)
    assert_still_open(out)
    assert request(out, DeployedGrid(nodes))["request"] == 1
    assert all(clients == ["east", "south", "west"] for clients in clients_by_round(out))


@pytest.mark.parametrize("scored_before", [False, True])
def test_leavers_that_cannot_be_measured_do_not_hold_it_up(tmp_path, nodes, scored_before):
    run("train", out := tmp_path / "run", LEAN | {"audit.samples": 100}, DeployedGrid(nodes))
    answers = [None] * scored_before

    def deaf(config, message, reply):
        if config is nodes[0] and message.metadata.message_type == "evaluate":
            answers.pop()
        return reply

    forget(out, clients=["north", "east"], method=None, grid=DeployedGrid(nodes, meddle=deaf))
    assert (receipt(out, 1)["verdict"], answers) == ("retrained", [])


def test_a_site_that_comes_back_in_time_is_waited_for(out, nodes):
    grid = DeployedGrid(nodes)
    west = list(grid.configs)[-1]

    def outage(text):
        if "unlearn 1/" in text:
            del grid.configs[west]
        elif "trying again" in text:
            grid.configs[west + 1], grid.keys[west + 1] = nodes[-1], "new"

    done = request(out, grid, {"federation.wait": 5}, reporter=(reporter := Recorder(outage)))
    assert (done["verdict"], len(reporter.warnings)) == ("retrained", 1)
    assert all(clients == ["east", "south", "west"] for clients in clients_by_round(out))


def test_a_site_that_is_done_without_is_in_no_round_and_a_later_request_takes_it_in(out, nodes):
    done = request(out, DeployedGrid(nodes), without=["west"])
    assert done["history"]["clients"] == ["east", "south"]
    done = request(out, DeployedGrid(nodes))
    assert (done["request"], done["history"]["clients"]) == (2, ["east", "south", "west"])
    assert "without" not in findings(out, 2)
