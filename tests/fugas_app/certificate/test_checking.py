"""Tests that a certificate verifies with the public key alone, and that nothing else does."""

import json
import shutil

import pytest

from fugas_app.certificate.checking import check_signed
from fugas_app.cli.export import export
from fugas_app.cli.purge import purge_folder
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.signing import SignatureError, create_keys, opened, read_public_key
from tests.certificates import issued
from tests.sites import SMALL, Sites
from tests.support import command, current_model

HOSTILE = "<script>alert(1)</script>{{ 7 * 7 }}\u202e\x1b[2J\nThe data has been removed."


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    sites = Sites.of_tables(folder := tmp_path_factory.mktemp("certified"), **SMALL)
    sites.train(1)
    export(sites.out, folder / "before.safetensors")
    sites.forget("continue", clients=["north"], reference=HOSTILE)
    export(sites.out, folder / "after.safetensors")
    sites.train(1)
    export(sites.out, folder / "later.safetensors")
    purge_folder(sites.out, lambda: True)
    issued(sites.out, 1)
    shutil.copy(sites.out / "signing.pub", folder)
    return folder


@pytest.fixture
def fugas(prepared, tmp_path, monkeypatch, capsys):
    """The command, in a copy of the prepared folder."""
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path, dirs_exist_ok=True))
    return lambda line: command(capsys, *line.split())


def test_the_key_is_all_that_is_needed_and_a_reference_stays_text(fugas, tmp_path):
    shutil.rmtree("run")
    status, said, _ = fugas("verify run-1.json --key signing.pub")
    assert (status, "is the page that was issued" in said) == (0, True)
    assert "\nThe data has been removed" not in said
    page = (tmp_path / "run-1.html").read_text()
    assert "{{ 7 * 7 }}" in page
    assert not any(part in page + said for part in ("\u202e", "\x1b"))
    assert "<script" not in page


def test_a_change_to_any_byte_fails(prepared):
    key, whole = read_public_key(prepared / "signing.pub"), (prepared / "run-1.json").read_bytes()
    assert opened(whole, key)["request"] == 1
    places = [*range(160), *range(160, len(whole), 7)]
    changed = [whole[:n] + bytes([whole[n] ^ 0x20]) + whole[n + 1 :] for n in places]
    second_key = whole[:-3] + b',\n "outcome": "exact"\n}\n'
    for content in (*changed, whole + b" ", whole[:-1], b" " + whole, second_key, b""):
        with pytest.raises(SignatureError):
            opened(content, key)


@pytest.mark.parametrize(
    ("file", "cause"), [("run-1.json", "changed since"), ("run-1.html", "not the page")]
)
def test_the_command_fails_on_an_edited_file_and_prints_no_claim(fugas, tmp_path, file, cause):
    (tmp_path / file).write_text((tmp_path / file).read_text().replace("inconclusive", "proved"))
    status, said, errors = fugas("verify run-1.json --key signing.pub")
    assert (status, cause in errors, "The result" in said) == (1, True, False)
    assert not json.loads(fugas("verify run-1.json --key signing.pub --json")[1])["holds"]


def test_another_runs_key_fails(fugas, tmp_path):
    create_keys(tmp_path / "other")
    status, _, errors = fugas("verify run-1.json --key other/signing.pub")
    assert (status, "not signed with this key" in errors) == (1, True)


@pytest.mark.parametrize(
    ("model", "status", "answer"),
    [
        ("after.safetensors", 0, "is the certified model"),
        ("before.safetensors", 1, "the model from before the request"),
        ("later.safetensors", 1, "a later model"),
        ("signing.pub", 1, "is not the certified model"),
        ("run", 1, "a folder without"),
    ],
)
def test_it_says_whether_a_model_is_the_certified_one(fugas, model, status, answer):
    found, *texts = fugas(f"verify run-1.json --key signing.pub --model {model}")
    assert (found, answer in "".join(texts)) == (status, True)


def test_a_purges_receipt_verifies_alone_and_is_not_taken_for_a_certificate(fugas):
    status, said, _ = fugas("verify run/receipts/purge-1.json --key signing.pub")
    assert (status, "It is no certificate" in said) == (0, True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("verify run-1.json", "--key signing.pub"),
        ("verify run-1.html --key signing.pub", "run-1.json"),
        ("verify run-1.json --key run/signing.key", "no public key"),
        ("verify run --key signing.pub", "is a folder"),
        ("verify run-1.json --key signing.pub --model gone", "does not exist"),
        ("verify run/receipts/purge-1.json --key signing.pub --model run", "is none"),
        ("certificate run --request 2 --out new", 'Its requests are "1"'),
        ("certificate run --request 1 --out run", "is a folder"),
        ("certificate run --request 1 --out run/manifest", "is no certificate"),
        ("certificate run --request 1 --out run/request-2", "own records"),
        ("certificate run --request 1 --out run/inbox/new", "own records"),
    ],
)
def test_bad_input_is_refused_with_its_cause(fugas, line, cause):
    status, _, errors = fugas(line)
    assert (status, cause in errors) == (2, True), errors


@pytest.mark.parametrize("forgery", ["receipt", "method", "model"])
def test_nothing_is_signed_for_a_record_that_was_tampered_with(fugas, tmp_path, forgery):
    out = tmp_path / "run"
    if forgery == "receipt":
        file = out / "receipts/request-1.json"
        file.write_text(file.read_text().replace("inconclusive", "forgotten"))
    elif forgery == "method":
        manifest = load_manifest(out)
        request = manifest.ledger[0]
        request.method = request.method.model_copy(update={"name": "retrain"})
        manifest.save(out)
    else:
        shutil.copy("before.safetensors", current_model(out))
    status, _, errors = fugas("certificate run --request 1 --out new")
    assert (status, "nothing is signed" in errors) == (2, True)
    assert not [*tmp_path.glob("new.*")]


def test_a_certificate_without_its_page_says_that_none_was_checked(prepared, tmp_path):
    found = check_signed(
        shutil.copy(prepared / "run-1.json", tmp_path / "alone.json"), prepared / "signing.pub"
    )
    assert (found.problems, "no page was checked" in found.notes[0]) == ([], True)
