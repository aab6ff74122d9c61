"""A request that names no method ends `retrained`, and leaves nothing that is not needed."""

import json
import shutil

import numpy as np
import pytest

from clients.data.site_key import user_key_file
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import PhaseFolder
from tests.certificates import issued
from tests.hub import own_hub
from tests.sites import write_pictures, write_rows
from tests.support import (
    NO_CURVES,
    Recorder,
    blobs,
    command,
    copy_of,
    current_model,
    findings,
    forget,
    models_in,
    receipt,
    run,
    snapshot,
    stopping_at,
    write_sites,
    write_table,
)

pytestmark = pytest.mark.usefixtures("blank_figures")

SITES = ("north", "east", "south", "west")
USUAL = NO_CURVES | {"clients": 4, "train.rounds": 13, "train.rate": 0.2, "recover.rounds": "auto"}
DEFAULT = {"method": None, "keep_old": False}
ADAMW = {"train.optimizer": "adamw", "train.rate": 0.01}


def tables(folder, _=None):
    write_sites(folder, **dict.fromkeys(SITES, "abc"))
    return {}


def images(folder, _):
    for place, site in enumerate(SITES):
        write_pictures(folder / site, range(12 * place, 12 * place + 12))
    return {"model": "mlp", "train.rate": 0.01, "audit.max-accuracy-drop": 1}


def regression(folder, _):
    for seed, site in enumerate(SITES):
        numbers = np.random.default_rng(seed).normal(size=(60, 2))
        write_rows(folder / f"{site}.csv", [{"x": x, "y": 3 * x + e} for x, e in numbers])
    return {"task": "regression", "data.label-column": "y", "train.rate": 0.05}


def write_texts(folder):
    from tests.tiny_transformers import sentences

    for seed, site in enumerate(SITES):
        rows = zip(*sentences(24, seed), strict=True)
        write_rows(folder / f"{site}.csv", [{"text": text, "label": name} for text, name in rows])
    return ADAMW | {"data.text-column": "text"}


def text(folder, hub):
    from tests.tiny_transformers import save

    save(hub("tiny/bert", "1" * 40), "bert")
    return write_texts(folder) | {"model": "hf:tiny/bert", "audit.max-accuracy-drop": 1}


def language(folder, hub):
    from tests.tiny_transformers import WORDS, save_language_model

    save_language_model(hub("tiny/gpt2", "1" * 40), WORDS[1:])
    values = {"task": "language", "model": "hf:tiny/gpt2", "data.ignore-columns": "label"}
    return write_texts(folder) | values


@pytest.fixture(scope="module", params=[tables, images, regression, text, language])
def of_each_kind(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kind")
    with own_hub(folder / "hub") as hub:
        values = request.param(folder / "sites", hub) | {"data.path": str(folder / "sites")}
        run("train", folder / "run", USUAL | values)
        yield folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    tables(sites := tmp_path_factory.mktemp("sites"))
    run("train", out := tmp_path_factory.mktemp("trained"), USUAL | {"data.path": str(sites)})
    return out


@pytest.fixture
def out(trained, tmp_path):
    tables(tmp_path / "sites")
    return copy_of(trained, tmp_path / "run", tmp_path / "sites")


def status_of(capsys, out):
    return json.loads(command(capsys, "status", out, "--json")[1])


def old_models(out):
    return models_in(out).keys() - {str(current_model(out).relative_to(out))}


@pytest.mark.slow
@pytest.mark.parametrize("is_gone", [False, True])
def test_it_ends_retrained_and_purges(of_each_kind, tmp_path, capsys, is_gone):
    leaver = shutil.ignore_patterns("north*") if is_gone else None
    sites = shutil.copytree(of_each_kind / "sites", tmp_path / "sites", ignore=leaver)
    out = copy_of(of_each_kind / "run", tmp_path / "run", sites)
    assert not list(out.rglob("sums"))
    assert command(capsys, "forget", out, "--client", "north", "--in-process")[0] == 0
    done = receipt(out, 1)
    assert (done["method"]["name"], done["verdict"]) == ("fast-retrain", "retrained")
    assert done["history"]["clients"] == ["east", "south", "west"]
    assert (old_models(out), list(out.rglob("scores.safetensors"))) == (set(), [])
    certificate, facts = issued(out, 1), status_of(capsys, out)
    assert certificate.outcome == "retrained"
    assert {"models-purged", "not-purged"} & certificate.codes.keys() == {"models-purged"}
    assert {c["id"] for c in facts["clients"] if c["state"] == "forgotten"} == {"north"}
    assert (facts["next"], facts["problems"]) == ([], [])


def test_an_attack_that_takes_the_leavers_oddness_for_a_trace_does_not_overrule_it(tmp_path):
    tables(tmp_path / "sites")
    (tmp_path / "sites/north.csv").unlink()
    write_table(tmp_path / "sites/north/train.csv", *blobs(list("abc"), 7))
    values, labels = blobs(list("abc"), 8)
    write_table(tmp_path / "sites/north/test.csv", values, labels[::-1])
    run("train", out := tmp_path / "run", USUAL | {"data.path": str(tmp_path / "sites")})
    forget(out, clients=["north"], **DEFAULT)
    before, after = receipt(out, 1)["audit"]
    assert min(before["mia_auc_low"], after["mia_auc_low"]) > 0.6
    assert (before["verdict"], after["verdict"]) == ("not-forgotten", "retrained")


def test_a_label_that_only_the_forgotten_row_had_is_in_no_file(tmp_path, capsys):
    tables(sites := tmp_path / "sites")
    with (sites / "west.csv").open("a") as file:
        file.write("rare,1,2,3,4,5,6,huntington\n")
    (sites / "list.txt").write_text("rare")
    run("train", out := tmp_path / "run", USUAL | {"data.path": str(sites), "data.holdout": 0.1})
    assert b"huntington" in current_model(out).read_bytes()
    assert command(capsys, "forget", out, "--samples", "west=list.txt", "--in-process")[0] == 0
    for rounds in (13, 14):  # The site still has the row, and reports on its file again.
        assert command(capsys, "export", out, out / f"export-{rounds}.safetensors")[0] == 0
        assert [file for file, content in snapshot(out).items() if b"huntington" in content] == []
        run("train", out, load_manifest(out).settings.flat() | {"train.rounds": 14})


def assert_old_models_wait_for_a_purge(capsys, out, advised=("purge",)):
    assert receipt(out, 1)["verdict"] == "retrained"
    assert old_models(out) == {"training-1/model.safetensors"}
    assert [step.split()[-2] for step in status_of(capsys, out)["next"]] == [*advised]
    assert {"models-kept", "not-purged"} <= issued(out, 1).codes.keys()
    assert command(capsys, "purge", out, "--yes")[0] == 0
    assert (old_models(out), status_of(capsys, out)["next"]) == (set(), [])


def test_keep_old_keeps_the_old_models_even_if_the_request_is_repeated(out, capsys):
    for flags in (["--keep-old"], []):
        assert command(capsys, "forget", out, "--client=north", "--in-process", *flags)[0] == 0
    assert_old_models_wait_for_a_purge(capsys, out)


def test_a_fall_in_utility_is_adopted_stands_in_the_summary_and_deletes_nothing(out, capsys):
    forget(out, {"train.rate": 1e-20}, clients=["north"], **DEFAULT)
    before, after = (row["accuracy"] for row in receipt(out, 1)["audit"])
    assert before > 0.95 > 0.7 > after
    assert findings(out, 1)["utility-fell"]["reason"] in receipt(out, 1)["summary"]
    assert_old_models_wait_for_a_purge(capsys, out, advised=("--method", "purge"))


def test_nothing_is_deleted_if_utility_was_not_measured(tmp_path, capsys):
    tables(tmp_path / "sites")
    values = USUAL | {"data.path": str(tmp_path / "sites"), "data.holdout": 1e-9}
    run("train", out := tmp_path / "run", values)
    forget(out, clients=["north"], **DEFAULT)
    assert "utility-unknown" in findings(out, 1)
    assert_old_models_wait_for_a_purge(capsys, out)


def test_a_killed_request_does_not_block_a_purge_and_resumes_after_it(out, capsys):
    forget(out, clients=["north"], method=None)
    with pytest.raises(KeyboardInterrupt):
        forget(out, clients=["east"], reporter=stopping_at("unlearn 2/"), **DEFAULT)
    assert command(capsys, "purge", out, "--yes")[0] == 0
    assert old_models(out) == set()
    forget(out, clients=["east"], **DEFAULT)
    assert [request.verdict for request in load_manifest(out).ledger] == ["retrained"] * 2


def test_it_resumes_if_the_leaver_goes_in_the_middle(out, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        forget(out, clients=["north"], reporter=stopping_at("unlearn 2/"), **DEFAULT)
    (tmp_path / "sites/north.csv").unlink()
    forget(out, {"clients": 3}, clients=["north"], **DEFAULT)
    assert [request.verdict for request in load_manifest(out).ledger] == ["retrained"]


def test_fugas_undo_gives_way_without_sums_and_says_so(out):
    forget(out, clients=["north"], method="fugas-undo", keep_old=False)
    (request,) = load_manifest(out).ledger
    assert (request.method.name, request.verdict) == ("fast-retrain", "retrained")
    assert request.method_reason in (out / "fugas.log").read_text()
    assert receipt(out, 1)["account"][0] == request.method_reason
    assert old_models(out) == set()


def test_a_share_is_not_certified_as_chosen_records(out, tmp_path):
    (tmp_path / "sites/list.txt").write_text("r1\nr2")
    for lists in ({"west": "list.txt"}, {"east": "1%"}):
        forget(out, lists=lists, **DEFAULT)
    assert ["at random" in issued(out, n).codes["asked"] for n in (1, 2)] == [False, True]


def test_a_new_site_is_enrolled_without_more_rounds(out, tmp_path):
    write_table(tmp_path / "sites/centre.csv", *blobs(list("abc"), 9))
    values, heard = load_manifest(out).settings.flat() | {"clients": 5}, []
    run("train", out, values, reporter=Recorder(heard.append))
    assert any('"centre"' in said for said in heard)
    assert load_manifest(out).clients.keys() == {"centre", *SITES}
    run("train", out, values | {"train.rounds": 14})
    assert "centre" in PhaseFolder(out / "training-2").rows()[0]["clients"]


@pytest.mark.parametrize("is_own", [True, False])
def test_only_the_users_own_data_is_marked_with_a_key_that_the_run_lacks(
    tmp_path, monkeypatch, is_own
):
    write_sites(tmp_path / "sites", **dict.fromkeys("01", "abc"))
    values = {"data.path": str(tmp_path / "sites")} if is_own else {"data.train-size": 60}
    marks = []
    for place, user in enumerate(("one", "one", "other")):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / user))
        out = tmp_path / f"run-{place}"
        run("train", out, values | {"model": "mlp", "clients": 2, "train.rounds": 1})
        forget(out, lists={"0": "10%"}, method=None)
        marks.append(set(load_manifest(out).ledger[0].removal.samples["0"]))
        assert user_key_file().exists() == is_own
    assert marks[0] == marks[1]
    assert marks[0] & marks[2] == (set() if is_own else marks[0])
