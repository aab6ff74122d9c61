"""Tests the tracer and users' own metrics through whole jobs, with sites that keep their keys."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from clients.common.errors import InputError
from clients.data.readers.public import read_public
from clients.data.site_key import SiteKey
from fugas_app.cli import check as check_command
from fugas_app.cli import export
from fugas_app.cli.check import CheckedData
from fugas_app.errors import RunError
from fugas_app.store.phase import PhaseFolder
from tests.grids import DeployedGrid
from tests.support import (
    ROOT,
    TINY,
    Recorder,
    compare,
    forget,
    forget_cached_data,
    receipt,
    run,
    snapshot,
    write_table,
)

TRACED = {"model": "mlp", "tracer.strength": 1, "tracer.block": 1, "train.rate": 0.1}
TRACED |= {"train.rounds": 6, "train.epochs": 4, "train.measure-every": 0, "federation.wait": 0.1}
TRACED |= {"unlearn.rounds": 1, "recover.rounds": 0, "audit.relapse-rounds": 1, "record.sums": True}


def nodes_in(folder):
    return [
        {"client-id": c, "data": str(folder / f"{c}.npz"), "tracer-key": str(folder / f"{c}.key")}
        for c in "abc"
    ]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced")
    for place, client in enumerate("abc"):
        share = {name: array[place::3] for name, array in read_public("digits").items()}
        np.savez(folder / f"{client}.npz", **share)
        key = SiteKey.simulated(0, client)  # A random one would raise an alarm now and then.
        (folder / f"{client}.key").write_text(key.secret.hex())
    closing = run("train", folder / "run", TRACED, DeployedGrid(nodes_in(folder)))
    export.export(folder / "run", folder / "before.safetensors")
    return folder, closing


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "copy")


def request(folder, method="fugas-undo", **what):
    return forget(folder / "run", method=method, grid=DeployedGrid(nodes_in(folder)), **what)


def check(folder, name, capsys, data="a.npz", key="a.key", **part):
    forget_cached_data()
    capsys.readouterr()
    check_command.check(
        folder / name, CheckedData(str(folder / data), folder / key, **part), None, True
    )
    return json.loads(capsys.readouterr().out)


def test_training_says_what_a_request_could_show(trained):
    assert "A sample request must cover over" in trained[1]


@pytest.mark.parametrize(
    ("what", "part"),
    [
        ({"clients": ["a"]}, {}),
        ({"lists": {"a": "list.txt"}}, {"samples": "list.txt"}),
    ],
)
@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
def test_a_request_is_decided_without_retrain_and_the_site_finds_the_receipts_z(
    folder, capsys, monkeypatch, what, part
):
    monkeypatch.chdir(folder)
    (folder / "list.txt").write_text("\n".join(["index", *map(str, range(300))]))
    part, said = {key: folder / value for key, value in part.items()}, []
    curves = {"unlearn.measure-every": 2}
    closing = request(folder, changes=curves, reporter=Recorder(said.append), report=True, **what)
    assert "The tracer sees this data" in said[0]
    assert "of the trace remains" in closing
    export.export(folder / "run", folder / "after.safetensors")
    for row, name in zip(receipt(folder / "run", 1)["audit"], ("before", "after"), strict=True):
        found = check(folder, f"{name}.safetensors", capsys, **part)
        assert found["tracer_z"] == pytest.approx(row["tracer_z"], abs=1e-6)
        assert found["seen"] == (name == "before")
        assert row["verdict"] == ("not-forgotten" if name == "before" else "forgotten")
    assert "Tracer z" in (folder / "run/report.html").read_text()
    # A real site that leaves is read at the end alone.
    rows = PhaseFolder(folder / "run/request-1/unlearned").rows()
    assert any("tracer_z" in row for row in rows[:-1]) == ("lists" in what)
    assert (folder / "run/figures/tracer.png").exists()


def test_check_looks_for_a_list_where_a_request_does(folder, tmp_path, capsys, monkeypatch):
    def samples_found():
        return check(folder, "before.safetensors", capsys, samples=Path("list.txt"))["samples"]

    monkeypatch.chdir(tmp_path)
    (folder / "list.txt").write_text("index\n1\n2\n3\n")
    assert samples_found() == 3
    (tmp_path / "list.txt").write_text("index\n1\n2\n")
    with pytest.raises(InputError, match="they differ"):
        samples_found()
    (folder / "list.txt").unlink()
    assert samples_found() == 2


@pytest.mark.slow
def test_a_class_is_traced_at_every_client_that_holds_it(folder):
    request(folder, "continue", classes=["3", "8"], changes={"audit.max-accuracy-drop": 1})
    before, after = receipt(folder / "run", 1)["audit"]
    assert before["tracer_z"] > 5
    assert after["verdict"] == "not-forgotten"
    assert abs(after["relapse_tracer_z"]) > 2.5


@pytest.mark.slow
def test_a_handful_of_samples_is_inconclusive_and_that_is_said_first(folder):
    (folder / "list.txt").write_text("index\n1\n2\n3\n")
    said = []
    closing = request(folder, lists={"a": "list.txt"}, reporter=Recorder(said.append))
    assert "too little power: on these 3 samples" in said[0]
    assert "inconclusive. The tracer has too little power" in closing


@pytest.mark.slow
def test_a_lost_key_is_reported_and_never_read_as_no_trace(folder, capsys):
    (folder / "a.key").unlink()
    with pytest.raises(InputError, match="cannot read"):
        check(folder, "before.safetensors", capsys)
    reporter = Recorder()
    request(folder, clients=["a"], reporter=reporter)
    assert "not the one that it trained with" in reporter.warnings[0]
    rows = receipt(folder / "run", 1)["audit"]
    assert not any("tracer_z" in row for row in rows)
    assert rows[-1]["verdict"] == "inconclusive"
    assert "tracer key" in rows[-1]["reason"]
    with pytest.raises(InputError, match="no site began training"):
        check(folder, "before.safetensors", capsys)


def test_check_refuses_what_would_read_as_no_trace(folder, capsys, tmp_path):
    with pytest.raises(InputError, match="not the data that the key first trained with"):
        check(folder, "before.safetensors", capsys, data="b.npz")
    with pytest.raises(InputError, match="not a model that fugas export wrote"):
        check(folder, "a.npz", capsys)
    with pytest.raises(InputError, match="without a tracer"):
        check(folder, ROOT / "tests/format_1/expected/pending.safetensors", capsys)


@pytest.mark.slow
def test_a_simulated_client_checks_by_its_run_and_own_code_is_loaded_only_if_named(tmp_path):
    model = "tests.own_code:small_mlp"
    run("train", tmp_path / "run", TRACED | {"clients": 3, "model": model})
    export.export(tmp_path / "run", file := tmp_path / "model.safetensors")
    forget(tmp_path / "run", clients=["1"], method="continue")
    subject = CheckedData(run=tmp_path / "run", client="1")
    with pytest.raises(InputError, match="give it as --model"):
        check_command.read_trace(file, subject)
    z = check_command.z_of([check_command.read_trace(file, subject, model)])
    assert z == pytest.approx(receipt(tmp_path / "run", 1)["audit"][0]["tracer_z"])


def test_no_key_reaches_the_server(folder):
    heard = []

    def listen(config, message, reply):
        heard.append(str([*map(dict, reply.content.config_records.values())]).encode())
        return reply

    grid = DeployedGrid(nodes_in(folder), meddle=listen)
    forget(folder / "run", clients=["a"], method="continue", grid=grid)
    everything = b"".join([*heard, *snapshot(folder / "run").values()])
    for key in (SiteKey.read(file) for file in folder.glob("*.key")):
        assert key.name.encode() in everything
        assert key.secret not in everything
        assert key.secret.hex()[:16].encode() not in everything


def test_a_node_needs_a_key_of_its_own(folder):
    first, *others = nodes_in(folder)
    for node, message in (
        ({"client-id": "a", "data": first["data"]}, "needs tracer-key"),
        (first | {"tracer-key": others[0]["tracer-key"]}, "the same tracer key"),
    ):
        with pytest.raises(InputError, match=message):
            run("train", folder / "new", TRACED, DeployedGrid([node, *others]))
    with pytest.raises(InputError, match=r"a different run: tracer\.strength"):
        run("train", folder / "run", TRACED | {"tracer.strength": 0}, DeployedGrid(others))


@pytest.mark.usefixtures("blank_figures")
@pytest.mark.slow
def test_own_metrics_reach_the_results_and_the_report(tmp_path):
    assert (ROOT / "examples/confidence.py").read_text() in (ROOT / "docs/audit.md").read_text()
    metrics = "tests.own_code:counts,examples/confidence.py:confidence"
    values = TINY | {"methods": "continue", "audit.metrics": metrics}
    row = compare(tmp_path, values, report=True)["continue", "recovered"]
    counted = [row[f"metric_{name}"] for name in ("forgotten", "retained", "<test>")]
    assert counted == pytest.approx([80 / 3, 160 / 3, 80], rel=1e-5)
    assert 0.1 < row["metric_sure_of_forgotten"] < 1
    assert "<th>&lt;test&gt;</th>" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_metric_that_fails_is_named_and_does_not_open_the_accuracy_gate(folder):
    reporter, changes = Recorder(), {"audit.metrics": "tests.own_code:broken_metric"}
    with pytest.raises(RunError, match="not adopted"):
        request(folder, "not@repair=0", clients=["a", "b"], changes=changes, reporter=reporter)
    assert 'broken_metric" failed: ZeroDivisionError' in reporter.warnings[0]


def test_a_model_that_no_retained_client_measured_is_not_adopted(folder):
    def deaf(config, message, reply):
        if (config["client-id"], message.metadata.message_type) == ("c", "evaluate"):
            raise OSError("no")
        return reply

    with pytest.raises(RunError, match="too few clients answered"):
        forget(folder / "run", clients=["a", "b"], grid=DeployedGrid(nodes_in(folder), meddle=deaf))


def write_digit_table(file, rows):
    digits = read_public("digits")
    values = digits["x_train"][rows, 2:26:3, 2:26:3].reshape(-1, 64)
    write_table(file, values, digits["y_train"][rows].astype(str))


def test_other_rows_under_the_same_ids_are_never_read_as_no_trace(folder, capsys):
    nodes = [node | {"data": node["data"].replace(".npz", ".csv")} for node in nodes_in(folder)]
    for place, node in enumerate(nodes):
        write_digit_table(Path(node["data"]), np.arange(place, 1200, 3))
    run("train", out := folder / "tables", TRACED, DeployedGrid(nodes))
    export.export(out, folder / "tables.safetensors")
    assert check(folder, "tables.safetensors", capsys, data="a.csv")["seen"]
    with pytest.raises(InputError, match="not the data"):
        check(folder, "tables.safetensors", capsys, data="b.csv")

    def renumber(text):
        if "unlearn 1/" in text:
            write_digit_table(folder / "a.csv", np.arange(0, 1200, 3)[::-1])
            forget_cached_data()

    forget(
        out, clients=["a"], method="continue", grid=DeployedGrid(nodes), reporter=Recorder(renumber)
    )
    before, after = receipt(out, 1)["audit"]
    assert ("tracer_z" in before, "tracer_z" in after) == (True, False)
    assert after["verdict"] != "forgotten"
