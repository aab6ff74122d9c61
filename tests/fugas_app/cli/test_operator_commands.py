"""Tests the commands that show and check a run: status, verify, inspect and the dry run."""

import json
import shlex
import shutil

import pytest

from clients.common.errors import InputError
from fugas_app import __version__
from fugas_app.store.files import COMMAND_LOCK, locked, sha256_of
from fugas_app.store.manifest_file import load_manifest
from tests.sites import Sites, read_rows, rows_from, write_pictures, write_rows
from tests.support import (
    ROOT,
    Recorder,
    command,
    current_model,
    forget,
    receipt,
    run,
    snapshot,
)


@pytest.fixture(scope="module")
def lived(tmp_path_factory):
    sites = Sites.of_tables(tmp_path_factory.mktemp("lived"))
    sites.train(2)
    sites.forget("fugas-undo", clients=["north"], reference="<b>GDPR/17</b>")
    sites.train()
    sites.forget(classes=["z"])
    return sites.out


@pytest.fixture
def out(lived, tmp_path):
    return shutil.copytree(lived, tmp_path / "a run")


def facts_of(capsys, *words):
    return json.loads(command(capsys, *words, "--json")[1])


def test_version(capsys):
    assert command(capsys, "--version")[:2] == (0, f"fugas {__version__}\n")


def test_receipts_form_a_chain_and_carry_the_reference(out, capsys):
    first, second = receipt(out, 1), receipt(out, 2)
    assert (first["reference"], first["previous-receipt-sha256"]) == ("<b>GDPR/17</b>", None)
    assert second["previous-receipt-sha256"] == sha256_of(out / "receipts/request-1.json")
    found = facts_of(capsys, "verify", out)
    assert (found["holds"], found["head"]) == (True, sha256_of(out / "receipts/request-2.json"))
    assert command(capsys, "purge", out, "--yes")[0] == command(capsys, "verify", out)[0] == 0


def edit_json(*names, change):
    def edit(out):
        for file in (file for name in names for file in out.glob(name)):
            content = json.loads(file.read_text())
            change(content)
            file.write_text(json.dumps(content))

    return edit


def forge_the_first_receipt(out):
    edit_json("receipts/request-1.json", change=lambda r: r.update(limits=[]))(out)
    forged = {"receipt-sha256": sha256_of(out / "receipts/request-1.json")}
    edit_json("manifest.*", change=lambda m: m["ledger"][0].update(forged))(out)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda out: current_model(out).unlink(), "model.safetensors is missing"),
        (lambda out: (out / "training-1/model.safetensors").unlink(), "is missing"),
        (lambda out: shutil.copy(out / "initial.safetensors", current_model(out)), "SHA-256"),
        (lambda out: (out / "receipts/request-1.json").unlink(), "request-1.json is missing"),
        (edit_json("receipts/*2.json", change=lambda r: r.update(status="x")), "not the receipt"),
        (forge_the_first_receipt, "chain is broken before receipt 2"),
        (edit_json("manifest.json", change=lambda m: m["ledger"].pop()), "not what was last"),
        (edit_json("manifest.*", change=lambda m: m["ledger"].pop()), "not in the manifest"),
        (
            edit_json("manifest.*", change=lambda m: m["ledger"][0]["removal"].update(clients=[])),
            "disagree on what was forgotten",
        ),
        (edit_json("manifest.*", change=lambda m: m.update(current="training-1")), "should be in"),
        (lambda out: next(out.glob("request-2/*/sums/*")).unlink(), "lacks a file"),
    ],
)
def test_verify_finds(out, capsys, harm, message):
    harm(out)
    status, _, errors = command(capsys, "verify", out)
    assert status == 1
    assert message in errors
    assert "fugas verify" in facts_of(capsys, "status", out)["next"][0]


def test_a_folder_of_format_1_verifies_and_says_what_it_cannot_check(capsys):
    found = facts_of(capsys, "verify", ROOT / "tests/format_1/federation")
    assert (found["holds"], found["receipts"]) == (True, 2)
    assert "no chain" in found["notes"][0]


def test_a_request_is_recorded_while_the_folder_is_busy_and_status_says_what_next(out, capsys):
    with locked(out, COMMAND_LOCK):
        asked = ("forget", out, "--client", "west", "--reference", "B-2", "--superlink", "down")
        status, _, errors = command(capsys, *asked)
    assert status
    assert "The request is on record" in errors
    before, facts = snapshot(out), facts_of(capsys, "status", out)
    assert [(r["state"], r["open"], r.get("verdict")) for r in facts["requests"]] == [
        ("done", False, "inconclusive"),
        ("done", False, "retrained"),
        ("recorded", True, None),
    ]
    assert [c["state"] for c in facts["clients"]] == ["forgotten", "taking part", "leaving"]
    assert facts["sha256"] == sha256_of(current_model(out))
    steps = [shlex.split(step.partition(": ")[2]) for step in facts["next"]]
    assert steps == [
        ["fugas", "forget", str(out), "--client=west", "--reference=B-2"],
        ["fugas", "purge", str(out)],
    ]
    assert "<b>GDPR/17</b>" in command(capsys, "status", out)[1]
    assert snapshot(out) == before


def test_a_running_training_heeds_a_request_from_its_next_round(tmp_path, capsys):
    sites = Sites.of_tables(tmp_path)

    def ask(text):
        if text == "train 2/4":
            with locked(sites.out, COMMAND_LOCK):
                command(capsys, "forget", sites.out, "--client", "north")
            sites.trained.clear()

    assert "4 rounds" in sites.train(4, reporter=Recorder(ask))
    assert min(sites.trained) >= 100
    sites.forget(clients=["west"])
    assert receipt(sites.out, 2)["also-settles"] == [1]
    assert not load_manifest(sites.out).open_requests()


@pytest.mark.slow
def test_a_dry_run_changes_nothing_and_foresees_the_request(tmp_path, capsys):
    out = tmp_path / "run"
    run("train", out, {"preset": "digits-traced", "train.rounds": 12})
    before = snapshot(out)
    facts = facts_of(capsys, "forget", out, "--client=1", "--method=fugas-undo", "--dry-run")
    words = ("forget", out, "--class", "3", "--method", "continue", "--dry-run")
    assert "tracer would see" in command(capsys, *words)[1]
    assert snapshot(out) == before
    forget(out, clients=["1"])
    done = receipt(out, 1)
    assert facts["training-samples"] == {"1": done["forgotten"]["training-samples"]}
    assert facts["expected-tracer-z"] == pytest.approx(done["audit"][0]["tracer_z"], abs=1e-3)
    assert facts["most-rounds"]["unlearn"] >= done["audit"][-1]["rounds"]


def test_a_node_that_has_lost_its_key_is_stopped(tmp_path, monkeypatch):
    sites = Sites.of_tables(tmp_path)
    sites.train()
    sites.forget(lists=sites.write_list("north", ["00003"]))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "new machine"))
    with pytest.raises(InputError, match="Restore its key"):
        sites.train()


def test_inspect_says_what_is_read(tmp_path, capsys):
    rows = rows_from(0, 60)
    write_rows(tmp_path / "data.csv", [*rows, rows[0], rows[1] | {"id": ""}])
    (site,) = facts_of(capsys, "inspect", tmp_path / "data.csv")["sites"]
    assert site["training-samples"] + site["held-out-samples"] == len(
        read_rows(tmp_path / "data.csv")
    )
    assert (site["features"], list(site["classes"])) == (list("abcd"), list("xyz"))
    assert ["have no usable id" in site["warnings"][0], '"00000"' in site["warnings"][1]] == [
        True,
        True,
    ]


def test_inspect_gives_every_problem_at_once(tmp_path, capsys):
    write_pictures(tmp_path, range(10))
    for name in ("stray.png", "x/2.png", "y/5.png"):
        (tmp_path / name).write_text("no image")
    status, _, errors = command(capsys, "inspect", tmp_path)
    assert status == 2
    assert all(name in errors for name in ("stray.png", "x/2.png", "y/5.png"))


def test_after_more_training_the_unlearned_model_is_not_said_to_carry_the_data(tmp_path, capsys):
    sites = Sites.of_tables(tmp_path)
    sites.train()
    sites.forget(clients=["north"])
    unlearned = current_model(sites.out)
    command(capsys, "purge", sites.out, "--yes")
    sites.train()
    assert facts_of(capsys, "status", sites.out)["next"] == []
    sites.forget(clients=["south"])
    assert str(unlearned) in command(capsys, "purge", sites.out)[1]


@pytest.mark.parametrize("name", ["forget", "inspect", "node", "tune"])
def test_help_has_no_escaped_brackets(capsys, name):
    text = command(capsys, name, "--help")[1]
    assert "[required]" in text or "[default: " in text
    assert "\\[" not in text


def test_a_file_that_is_silent_on_the_sums_does_not_end_their_record(tmp_path, capsys):
    (file := tmp_path / "run.toml").write_text('model = "mlp"\nclients = 2\ndata.train-size = 40')
    kept = []
    for rounds, sums in ((1, "true"), (2, None), (3, "false")):
        flags = [f"--set=train.rounds={rounds}", *([f"--set=record.sums={sums}"] if sums else [])]
        assert (
            command(capsys, "train", file, "--out", tmp_path / "run", "--in-process", *flags)[0]
            == 0
        )
        kept.append((tmp_path / f"run/training-{rounds}/sums").exists())
    assert kept == [True, True, False]
