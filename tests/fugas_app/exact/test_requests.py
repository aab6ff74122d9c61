"""Requests on an exact head: the verdict is given only when true, and nothing old is kept."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest

import fugas_app
from clients.common.errors import InputError
from clients.protocol.data_settings import DataSettings
from clients.protocol.exact import EXACT as EXACT_KEY
from clients.protocol.reader_rules import rules_of
from fugas_app.errors import RunError
from fugas_app.operations.status import status_of
from fugas_app.store.files import sha256_of
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.signing import opened, read_public_key
from fugas_app.store.tensors import read_arrays, read_facts, write_arrays
from strategies.core.errors import RoundError
from tests.certificates import issued
from tests.exact_sites import (
    EXACT,
    ExactSites,
    codes,
    fresh_export,
    messy_rows,
    verdict,
)
from tests.fugas_app.exact.three_sites import ROWS, stored, without
from tests.sites import write_rows
from tests.support import command, current_model, models_in, receipt


def test_a_client_leaves_with_no_node_and_no_superlink(sites, tmp_path, capsys):
    manifest = load_manifest(sites.out)
    manifest.superlink = "down"
    manifest.save(sites.out)
    shutil.rmtree(sites.folder / "north")
    _, said, _ = command(capsys, "forget", sites.out, "--client", "north", "--dry-run")
    assert "No site would be asked" in said
    status, said, _ = command(capsys, "forget", sites.out, "--client", "north")
    assert status == 0
    assert "Verdict: exact." in said
    assert sites.digest() == fresh_export(tmp_path / "fresh", without("north"))
    assert receipt(sites.out, 1)["export-sha256"] == sites.digest()
    assert read_facts(sites.export())["classes"] == ["a", "b", "c"]
    assert load_manifest(sites.out).form.classes == ("a", "b", "c")
    assert not any("north" in name for name in stored(sites.out))
    assert '<span class="verdict exact">' in (sites.out / "report.html").read_text()
    assert "already forgotten" in command(capsys, "forget", sites.out, "--client", "north")[1]
    _, said, _ = command(capsys, "status", sites.out)
    assert "Nothing is open" in said
    assert "could not be proved" not in said
    assert "is left to purge" in command(capsys, "purge", sites.out)[1]
    assert "has the same bits" in command(capsys, "verify", sites.out)[1]


def test_the_old_head_and_sums_go_with_a_signed_receipt(sites):
    old = {f"site-sums/{name}" for name in stored(sites.out)}
    sites.forget({"south": ["p2-0"]}, clients=["north"])
    old -= {f"site-sums/{name}" for name in stored(sites.out)}
    content = (sites.out / "receipts/purge-1.json").read_bytes()
    signed = opened(content, read_public_key(sites.out / "signing.pub"))
    assert signed["last-receipt-sha256"] == sha256_of(sites.out / "receipts/request-1.json")
    assert signed["deleted"]["models"] == ["training-1/model.safetensors"]
    assert (len(old), set(signed["deleted"]["sums"])) == (2, {*old, "training-1/sites.json"})
    assert not any(
        (sites.out / name).exists() for names in signed["deleted"].values() for name in names
    )
    assert {"models-purged", "sums-gone"} <= issued(sites.out, 1).codes.keys()


def test_keep_old_keeps_the_old_head_until_a_purge_but_never_its_sums(sites, capsys):
    old = current_model(sites.out).read_bytes()
    assert command(capsys, "forget", sites.out, "--client", "north", "--keep-old")[0] == 0
    sites.write("east", messy_rows(4))
    sites.train()
    assert models_in(sites.out)["training-1/model.safetensors"] == old
    assert sorted(name.partition("-")[0] for name in stored(sites.out)) == ["east", "south", "west"]
    status = status_of(sites.out)
    assert (status["problems"], status["purges"]) == ([], [])
    assert status["next"][0].endswith(f"fugas purge {sites.out}")
    assert {"models-kept", "sums-gone"} <= issued(sites.out, 1).codes.keys()
    assert command(capsys, "purge", sites.out, "--yes")[0] == 0
    assert (len(models_in(sites.out)), status_of(sites.out)["next"]) == (1, [])
    assert "models-purged" in issued(sites.out, 1).codes


def test_only_the_sites_concerned_send_sums_and_a_new_site_needs_one_round(sites):
    def senders():
        return sorted(c["client-id"] for c, kind in sites.last_grid.sent if kind == "train")

    assert sites.forget(classes=["d"])["audit"][-1]["accuracy"] > 0.5
    assert senders() == ["north"]
    sites.write("east", messy_rows(4))
    sites.away = set(ROWS)
    assert "of 4 clients" in sites.train()
    assert senders() == ["east"]
    sites.away = set()
    assert "as it did" in sites.train()
    assert len(load_manifest(sites.out).trainings) == 2


def test_a_class_waits_for_a_site_that_holds_it(sites, tmp_path):
    before, sites.away = stored(sites.out), {"west"}
    with pytest.raises(RunError, match='"west" must send its sums afresh'):
        sites.forget(classes=["c"])
    assert stored(sites.out) == before
    assert "still open" in sites.forget(clients=["west"])["still-open"][0]
    assert verdict(sites.forget(classes=["c"]))[0] == "exact"
    left = {c: [row for row in rows if row["label"] != "c"] for c, rows in without("west").items()}
    assert sites.digest() == fresh_export(tmp_path / "fresh", left)


@pytest.mark.parametrize("fault", ["error", "facts", "nan"])
def test_a_site_that_fails_a_request_changes_nothing(sites, fault):
    def meddle(config, message, reply):
        if config["client-id"] == "west" and message.metadata.message_type == "train":
            if fault == "error":
                raise OSError("the disk is gone")
            if fault == "facts":
                reply.content.config_records["fitres.metrics"][EXACT_KEY] = "{}"
            else:
                array = next(iter(reply.content.array_records["fitres.parameters"].values()))
                array.data = array.data[:-8] + np.float64("nan").tobytes()
        return reply

    before, sites.meddle = stored(sites.out), meddle
    with pytest.raises(RoundError, match='"west" did not send its sums'):
        sites.forget(classes=["c"])
    assert stored(sites.out) == before
    assert load_manifest(sites.out).outstanding().classes == ("c",)


def test_copies_at_another_site_are_not_called_exact_even_once_its_files_have_lost_them(tmp_path):
    sites = ExactSites(tmp_path, ROWS | {"mirror": ROWS["north"] + messy_rows(5, 10)})
    sites.train()
    sites.write("mirror", messy_rows(5, 10))
    sites.forget({"south": ["p2-0"]})  # Its handshake sees the new files, but its sums stay.
    doubted = sites.forget(clients=["north"])
    assert doubted["verdict"] == "inconclusive"
    assert doubted["findings"][0] == {
        "code": "copies-found",
        "clients": ["mirror"],
        "client": "north",
    }
    assert (len(models_in(sites.out)), len(stored(sites.out))) == (1, 3)
    sites.train()
    assert verdict(sites.forget(clients=["north"]))[0] == "exact"


def test_samples_that_cannot_be_found_need_a_word_and_are_not_called_exact(sites, tmp_path):
    sites.write("south", ROWS["south"][2:])
    with pytest.raises(InputError, match="--confirm-absent"):
        sites.forget({"south": ["p2-0", "p2-1"]})
    assert (
        verdict(sites.forget({"south": ["p2-0", "p2-1"]}, confirmed=["south"]))[0] == "inconclusive"
    )
    left = ROWS | {"south": ROWS["south"][2:]}
    assert sites.digest() == fresh_export(tmp_path / "fresh", left)
    for how in ({"confirmed": ["west"]}, {}):
        doubted = sites.forget({"west": ["p3-999"]}, **how)
        assert doubted["verdict"] == "inconclusive"
        assert doubted["findings"][0] == {"code": "vouched", "clients": ["west"]}
    # The word of that site bears on a class too, but not on another site's leaving.
    assert sites.forget(classes=["d"])["findings"][0] == {
        "code": "vouched",
        "clients": ["south", "west"],
    }
    assert sites.forget(clients=["north"])["verdict"] == "exact"


def test_an_edited_sample_does_not_come_back(sites):
    sites.forget({"south": ["p2-0"]})
    before = sites.digest()
    sites.write("south", [ROWS["south"][0] | {"age": "1"}, *ROWS["south"][1:]])
    sites.train()
    assert sites.digest() == before


def cells(*values, count=60):
    """A table whose first rows have these values in the column "x", and the others the last."""
    padded = [*values, *values[-1:] * count]
    return [{"n": n, "x": padded[n], "label": "ab"[n % 2]} for n in range(count)]


@pytest.mark.parametrize(
    "values",
    [("low", "mid", "high", "7"), ("0,5", "0,5", "0,5", "1.250")],
    ids=["kind", "decimal-mark"],
)
def test_forgotten_rows_do_not_decide_how_the_others_are_read(tmp_path, values):
    rows = cells(*values)
    if values[0] == "low":  # Most cells must be words, or the column is refused.
        rows = cells(*values[:3] * 11, values[3])
    going = sum(row["x"] != values[3] for row in rows)
    sites = ExactSites(tmp_path / "sites", {"only": rows})
    sites.train()
    assert verdict(sites.forget({"only": ["line", *range(2, 2 + going)]}))[0] == "exact"
    assert sites.digest() == fresh_export(tmp_path / "fresh", {"only": rows[going:]})


def test_dates_that_only_a_forgotten_row_explains_are_not_called_exact(tmp_path):
    sites = ExactSites(tmp_path, {"only": cells("25/03/2024", "01/02/2024")})
    sites.train()
    doubted = sites.forget({"only": ["line", 2]})
    assert (doubted["verdict"], "shaped-totals" in codes(doubted)) == ("inconclusive", True)


@pytest.mark.parametrize(("others", "word"), [("utf-8", "inconclusive"), ("cp1252", "exact")])
def test_a_forgotten_row_that_decided_the_encoding_is_not_called_exact(
    tmp_path, monkeypatch, others, word
):
    monkeypatch.setattr(DataSettings, "rules", rules_of(2))  # Only a stored run falls back.
    sites = ExactSites(tmp_path, {"only": cells("Bern", "Zürich")})
    file = sites.sources["only"]
    file.write_bytes(file.read_text("utf-8").encode(others) + "99,Liège,c\n".encode("cp1252"))
    sites.train()
    assert verdict(sites.forget(classes=["c"]))[0] == word


@pytest.mark.parametrize(
    ("kept", "forgotten", "word"),
    [({}, 3, "inconclusive"), ({}, None, "inconclusive"), ({"size": None}, 3, "exact")],
)
def test_a_json_key_that_only_forgotten_rows_had_is_not_called_exact(
    tmp_path, kept, forgotten, word
):
    rows = [row | kept for row in cells(1, 2)]
    rows += [{"n": n, "x": 1, "size": forgotten, "label": "c"} for n in range(9)]
    sites = ExactSites(tmp_path)
    sites.sources["only"] = tmp_path / "data.jsonl"
    sites.sources["only"].write_text("\n".join(map(json.dumps, rows)))
    sites.train()
    found = sites.forget(classes=["c"])
    assert (found["verdict"], "shaped-totals" in codes(found)) == (word, word != "exact")


@pytest.mark.parametrize("shape", [(5,), (4, 4, 3)])
def test_an_archive_with_ids_forgets_exactly_even_the_one_sample_without(tmp_path, shape):
    inputs = np.random.default_rng(0).integers(0, 256, (41, *shape))
    labels, names = np.array([*"ab" * 20, "c"]), np.array([*map("p{}".format, range(40)), ""])

    def trained(folder, count):
        sites = ExactSites(folder)
        folder.mkdir()
        file = sites.sources["only"] = folder / "data.npz"
        np.savez(file, x_train=inputs[:count], y_train=labels[:count], id=names[:count])
        sites.train()
        return sites

    sites = trained(tmp_path / "all", 41)
    assert verdict(sites.forget(classes=["c"]))[0] == "exact"
    assert sites.digest() == trained(tmp_path / "left", 40).digest()


def test_clients_in_one_file_do_not_shape_each_other(tmp_path):
    rows = [row | {"site": "a"} for row in cells("0,5")]
    others = [row | {"site": "b"} for row in cells("2.125", "1.250")]
    for name, content in (("all", rows + others), ("left", others)):
        write_rows(tmp_path / f"{name}.csv", content)
        values = {"data.path": tmp_path / f"{name}.csv", "data.client-column": "site"}
        fugas_app.train(None, EXACT | values, tmp_path / name)
    assert verdict(fugas_app.forget(tmp_path / "all", "a"))[0] == "exact"
    assert len({current_model(tmp_path / name).read_bytes() for name in ("all", "left")}) == 1


@pytest.mark.parametrize("saves", [1, 2])
def test_a_killed_request_ends_with_the_same_bits(sites, tmp_path, saves):
    save, calls = Manifest.save, []

    def dying(manifest, folder):
        if len(calls) + 1 == saves:
            raise KeyboardInterrupt
        calls.append(save(manifest, folder))

    with mock.patch.object(Manifest, "save", dying), pytest.raises(KeyboardInterrupt):
        sites.forget(clients=["north"])
    assert len(stored(sites.out)) == 3
    assert sites.forget(clients=["north"])["request"] == 1
    assert sites.digest() == fresh_export(tmp_path / "fresh", without("north"))


def test_verify_finds_another_head_damaged_sums_and_a_restored_leaver(sites, capsys):
    backup = stored(sites.out)
    old_arrays, old_facts = read_arrays(current_model(sites.out))
    sites.forget(clients=["south"])
    for name, content in backup.items():
        (sites.out / "site-sums" / name).write_bytes(content)
    assert "may hold forgotten data" in command(capsys, "verify", sites.out)[2]
    command(capsys, "purge", sites.out, "--yes")
    assert command(capsys, "verify", sites.out)[0] == 0

    file = next((sites.out / "site-sums").glob("west*"))
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    assert "is damaged" in command(capsys, "verify", sites.out)[2]
    with pytest.raises(InputError, match="give fugas train while that site is connected"):
        sites.forget(classes=["d"])
    sites.train()
    assert command(capsys, "verify", sites.out)[0] == 0

    # A head that is not the sums', with every hash made to fit.
    arrays, facts = read_arrays(model := current_model(sites.out))
    manifest = load_manifest(sites.out)
    for forged in (arrays | {"bias": arrays["bias"] + 1e-3}, facts), (old_arrays, old_facts):
        write_arrays(model, *forged, plain=True)
        manifest.hashes[f"{manifest.current}/model.safetensors"] = sha256_of(model)
        manifest.save(sites.out)
        assert "not the head that the retained sums give" in command(capsys, "verify", sites.out)[2]
