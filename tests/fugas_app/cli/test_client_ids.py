"""Tests that a client can be named in any Unicode form, that any id works, and no unknown one."""

import json
import unicodedata

import numpy as np
import pytest

import fugas_app
from clients.common.errors import InputError
from fugas_app.operations import commands
from fugas_app.settings.job import RequestSpec
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.tensors import read_arrays, write_arrays
from tests.sites import LEAN, Sites, rows_from, write_rows
from tests.support import command, receipt, snapshot

pytestmark = pytest.mark.usefixtures("blank_figures")

COMPOSED, DECOMPOSED = (unicodedata.normalize(form, "Zürich") for form in ("NFC", "NFD"))


def write_named_sites(folder, *names):
    for place, name in enumerate(names):
        rows = rows_from(100 * place, 30)
        write_rows(
            folder / f"{name}.csv", [r | {"label": r["label"].replace("z", "é")} for r in rows]
        )
    return LEAN | {"data.path": folder}


@pytest.fixture
def out(tmp_path):
    settings = write_named_sites(tmp_path / "sites", DECOMPOSED, "__metadata__", "west")
    fugas_app.train(settings=settings, out=tmp_path / "run")
    return tmp_path / "run"


def test_a_client_and_a_class_are_forgotten_by_their_decomposed_names(out, capsys):
    (out.parent / "sites/list.txt").write_text("00001\n")
    assert command(capsys, "inspect", out, "--client", DECOMPOSED)[0] == 0
    fugas_app.forget(out, samples={DECOMPOSED: "list.txt"}, method="retrain")
    forgotten = fugas_app.forget(out, DECOMPOSED, "e\u0301", method="retrain")["forgotten"]
    assert receipt(out, 1)["forgotten"]["samples"] == {COMPOSED: 1}
    assert (forgotten["clients"], forgotten["classes"]) == ([COMPOSED], ["é"])


def test_a_comparison_takes_a_decomposed_id(tmp_path):
    settings = write_named_sites(tmp_path / "sites", DECOMPOSED, "west") | {"forget": DECOMPOSED}
    rows = fugas_app.compare(methods="continue", settings=settings, out=tmp_path / "run")
    assert rows[-1]["request"] == f"client {COMPOSED}"


def test_a_real_node_keeps_its_decomposed_id_and_is_found_by_the_usual_one(tmp_path):
    sites = Sites.of_tables(tmp_path)
    sites.sources[DECOMPOSED] = sites.sources.pop("north")
    sites.train()
    job = commands.request_job(sites.out, {}, None, target=RequestSpec(clients=(COMPOSED,)))
    sites.forget(clients=job.target.clients)
    assert load_manifest(sites.out).forgotten().clients == (DECOMPOSED,)

    write_rows(file := tmp_path / "other.csv", rows_from(900, 30))
    sites.sources[COMPOSED] = file
    with pytest.raises(InputError, match="seems to hold the data of"):
        sites.train()
    sites.train(0, confirmed=[DECOMPOSED])
    assert load_manifest(sites.out).clients[COMPOSED].vouched


def test_a_client_may_have_the_name_that_safetensors_reserves(out, capsys):
    history = out / "training-1/history.safetensors"
    assert "__metadata__" in read_arrays(history)[0]
    fugas_app.forget(out, "__metadata__", method="federaser")
    assert command(capsys, "purge", out, "--yes")[0] == command(capsys, "verify", out)[0] == 0
    assert set(read_arrays(history)[0]) == {COMPOSED, "west"}


def test_no_two_names_of_arrays_are_stored_alike(tmp_path):
    arrays = {"\0" * n + "__metadata__": np.array([n]) for n in range(3)}
    write_arrays(tmp_path / "file", arrays, {"round": 1})
    assert read_arrays(tmp_path / "file") == (arrays, {"round": 1})


@pytest.mark.parametrize("flag", ["--confirm-absent=wets", "--set=federation.rebind=wets"])
def test_an_unknown_id_in_a_flag_is_refused(out, capsys, flag):
    before = snapshot(out)
    for words in (
        ("train", "--out", out, "--set=train.rounds=2", "--in-process"),
        ("forget", out, "--client", COMPOSED, "--dry-run"),
    ):
        status, _, error = command(capsys, *words, flag)
        assert (status, 'Did you mean "west"?' in error) == (2, True)
    assert snapshot(out) == before
    assert command(capsys, "forget", out, "--client", COMPOSED, "--in-process", flag)[0] == 2
    requests = json.loads(command(capsys, "status", out, "--json")[1])["requests"]
    assert [request["state"] for request in requests] == ["recorded"]


def test_real_nodes_refuse_an_unknown_id_in_confirm_absent(tmp_path, capsys):
    sites = Sites.of_tables(tmp_path)
    for _ in ("a new run", "a stored one"):
        with pytest.raises(InputError, match='--confirm-absent names "nort"'):
            sites.train(confirmed=["nort"])
        sites.train(confirmed=["north"])
    asked = ("forget", sites.out, "--client=west", "--dry-run", "--superlink=own")
    for client, is_doubted in (("nort", True), ("north", False)):
        status, output, _ = command(capsys, *asked, f"--confirm-absent={client}")
        assert (status, f'--confirm-absent names "{client}"' in output) == (0, is_doubted)
