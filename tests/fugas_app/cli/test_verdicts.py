"""What each verdict means for the exit status, `status`, `export`, `check` and `verify`."""

import json
import shutil

import pytest

from fugas_app.store.files import sha256_of
from fugas_app.store.manifest_file import load_manifest
from tests.certificates import issued
from tests.support import NARROW, NO_CURVES, command, findings, forget, models_in, receipt, run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("blank_figures")]

TRACED = NARROW | NO_CURVES | {"clients": 4, "tracer.strength": 1, "tracer.block": 1, "seeds": 100}
TRACED |= {"train.rounds": 13, "train.epochs": 2, "train.rate": 0.1, "record.sums": True}
TRACED |= {"unlearn.rounds": 1, "recover.rounds": 0, "audit.samples": 0, "audit.relapse-rounds": 0}
TRACED |= {"audit.max-accuracy-drop": 0.2}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run("train", out := tmp_path_factory.mktemp("traced"), TRACED)
    return out


@pytest.fixture(scope="module")
def retrained(trained, tmp_path_factory):
    out = shutil.copytree(trained, tmp_path_factory.mktemp("retrained") / "run")
    forget(out, clients=["0"], method=None)
    return out


@pytest.fixture
def out(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def request(capsys, out, *flags):
    return command(capsys, "forget", out, "--in-process", *flags)[0]


def standing(capsys, out):
    """Client 0's state, whether any request is open, and the commands that `status` advises."""
    facts = json.loads(command(capsys, "status", out, "--json")[1])
    advised = [step.partition("fugas ")[2].split()[0] for step in facts["next"]]
    return facts["clients"][0]["state"], any(r["open"] for r in facts["requests"]), advised


def checked(capsys, out, file):
    own = ("--run", out, "--client", "0", "--model", NARROW["model"])
    return command(capsys, "check", file, *own)[0]


def test_data_that_is_still_seen_keeps_the_request_open_until_a_retraining(out, tmp_path, capsys):
    seen, clean = tmp_path / "seen.safetensors", tmp_path / "clean.safetensors"
    assert request(capsys, out, "--client=0", "--method=continue") == 3
    state, is_open, advised = standing(capsys, out)
    assert (state != "forgotten", is_open, advised[0]) == (True, True, "forget")
    assert "training-1/model.safetensors" in models_in(out)
    assert (command(capsys, "export", out, seen)[0], seen.exists()) == (2, False)
    assert command(capsys, "export", out, seen, "--force")[0] == 0
    assert checked(capsys, out, seen) == 3

    assert request(capsys, out, "--client=0") == 0
    assert standing(capsys, out) == ("forgotten", False, [])
    assert command(capsys, "export", out, clean)[0] == checked(capsys, out, clean) == 0


def test_a_blind_audit_closes_the_request_and_proves_nothing(tmp_path, capsys):
    run("train", out := tmp_path / "run", TRACED | {"tracer.strength": 0, "train.rounds": 2})
    assert request(capsys, out, "--client=0", "--method=continue") == 0
    assert receipt(out, 1)["verdict"] == "inconclusive"
    assert standing(capsys, out) == ("left, not proven", False, ["forget", "purge"])
    assert "training-1/model.safetensors" in models_in(out)
    assert request(capsys, out) == 0
    assert standing(capsys, out) == ("forgotten", False, [])


@pytest.mark.parametrize(
    ("method", "verdicts"),
    [("fugas-undo", ["forgotten"]), ("continue", ["not-forgotten", "retrained"])],
)
def test_until_forgotten_ends_with_proof_and_a_purge(out, capsys, method, verdicts):
    assert request(capsys, out, "--client=0", "--method", method, "--until-forgotten") == 0
    assert [attempt.verdict for attempt in load_manifest(out).ledger] == verdicts
    assert standing(capsys, out) == ("forgotten", False, [])
    assert len(models_in(out)) == 1


def test_a_planted_trace_that_got_back_in_overrules_a_retraining(trained, tmp_path, capsys):
    knowing = {"weights": str(trained / "training-1/model.safetensors"), "public-weights": True}
    run("train", out := tmp_path / "run", TRACED | knowing | {"train.rounds": 1})
    assert request(capsys, out, "--client=0") == 3
    done = receipt(out, 1)
    assert (done["verdict"], done["audit"][-1]["rests_on"]) == ("not-forgotten", "tracer")
    assert (issued(out, 1).outcome, standing(capsys, out)[1]) == ("not-forgotten", True)
    assert "training-1/model.safetensors" in models_in(out)


@pytest.mark.parametrize(
    ("flags", "method"),
    [
        (["--client=0", "--without=1"], "fast-retrain"),
        (["--client=0", "--method=fugas-undo", "--keep-old"], "fugas-undo"),
        (["--class=3", "--method=fugas-undo"], "fast-retrain"),
    ],
)
def test_a_dry_run_says_what_then_happens(out, capsys, flags, method):
    def foreseen():
        return json.loads(command(capsys, "forget", out, *flags, "--dry-run", "--json")[1])

    facts = foreseen()
    assert command(capsys, "forget", out, *flags, "--dry-run")[0] == 0
    assert request(capsys, out, *flags) == 0
    (entry,), done = load_manifest(out).ledger, receipt(out, 1)
    assert facts["method"] == entry.method.name == method
    assert facts["method-reason"] == entry.method_reason
    assert facts["is-certain"] == (done["verdict"] == "retrained")
    assert facts["may-purge"] == bool(load_manifest(out).purges)
    assert facts["without"] == findings(out, 1).get("without", {"clients": []})["clients"]
    assert sum(facts["training-samples"].values()) == done["forgotten"]["training-samples"]
    rounds = done["audit"][-1]["rounds"]
    assert (
        facts["planned-rounds"] * facts["is-certain"] <= rounds <= facts["most-rounds"]["unlearn"]
    )
    assert (facts["already-forgotten"], foreseen()["already-forgotten"]) == (False, True)


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def edit_the_ledger(out, **changes):
    for file in out.glob("manifest.*"):
        edit_json(file, lambda manifest: manifest["ledger"][0].update(changes))


def edit_the_history(out, **changes):
    """The ledger gets the new receipt's hash, so only the history itself can give it away."""
    edit_json(file := out / "receipts/request-1.json", lambda r: r["history"].update(changes))
    edit_the_ledger(out, **{"receipt-sha256": sha256_of(file)})


def let_the_leaver_train(out):
    file = out / "request-1/unlearned/rounds.jsonl"
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    rows[-1]["clients"].append("0")
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"rounds-sha256": {"unlearned": sha256_of(file)}}


@pytest.mark.parametrize(
    ("doctor", "status"),
    [
        (edit_the_history, 0),
        (let_the_leaver_train, 1),
        (lambda out: edit_the_history(out, **let_the_leaver_train(out)), 1),
        (lambda out: edit_the_history(out, **{"first-weights-sha256": "0" * 64}), 1),
        (lambda out: edit_the_ledger(out, clean=False), 1),
        (lambda out: shutil.copy(out / "initial.safetensors", out / "request-1"), 1),
    ],
)
def test_verify_checks_the_history_behind_retrained(retrained, tmp_path, capsys, doctor, status):
    doctor(out := shutil.copytree(retrained, tmp_path / "run"))
    assert command(capsys, "verify", out)[0] == status
