"""Tests what a certificate says, for each verdict, each kind of run and each earlier release."""

import shutil

import pytest
from flwr.serverapp.strategy import FedAvg

from fugas_app import Forgettable
from fugas_app.audit.findings import finding, for_certificate
from fugas_app.audit.verdict import Verdict
from fugas_app.cli.export import export
from fugas_app.cli.purge import purge_folder
from fugas_app.errors import RunError
from fugas_app.jobs import request_audit
from fugas_app.jobs.forgetting import TrainedBackend
from fugas_app.operations.status import status_of
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.migration import upgraded_receipt
from tests.certificates import issued
from tests.exact_sites import ExactSites, messy_rows
from tests.failures import each_failure
from tests.keyed_sites import nodes_in, write_keyed_sites
from tests.own_apps import WatchedGrid, initial
from tests.sites import SMALL, Sites, read_rows, write_rows
from tests.support import ROOT, command, forget, receipt, run

WRECK = {"method": "tests.own_code:Zeroed", "changes": {"audit.max-accuracy-drop": 0}}
DELETED = {"models-purged", "scores-purged", "site-figures-purged", "sums-gone"}


@pytest.fixture
def sites(tmp_path):
    sites = Sites.of_tables(tmp_path, **SMALL)
    sites.train(1)
    return sites


def purge(out):
    purge_folder(out, lambda: True)


@pytest.fixture(scope="module")
def trained_with_canaries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("canaries")
    write_keyed_sites(folder)
    values = {"canaries.count": 64, "train.rounds": 10, "train.epochs": 2, "train.rate": 0.1}
    values |= {"train.measure-every": 0, "unlearn.measure-every": 0, "recover.rounds": 0}
    values |= {"audit.relapse-rounds": 1, "federation.wait": 0.1, "record.sums": True}
    run("train", folder / "run", values, nodes_in(folder))
    return folder


@pytest.fixture
def with_canaries(trained_with_canaries, tmp_path):
    return shutil.copytree(trained_with_canaries, tmp_path / "copy")


@pytest.mark.slow
def test_forgotten_gives_the_readings_and_the_bound_that_were_measured(with_canaries):
    out = with_canaries / "run"
    forget(out, clients=["x"], grid=nodes_in(with_canaries))
    certificate, (before, after) = issued(out, 1), receipt(out, 1)["audit"]
    assert certificate.outcome == "forgotten"
    assert "as far as tests can tell" in certificate.headline
    readings = f"{before['canary_z']:.1f} before, and {after['canary_z']:.1f} after"
    assert readings in certificate.codes["canary-reading"]
    percent = int(certificate.codes["bound"].partition("at most ")[2].partition("%")[0])
    assert 0 <= percent - 100 * after["canary_share_bound"] < 1
    assert {"adjusted", "no-proof"} <= certificate.codes.keys()


@pytest.mark.slow
def test_a_later_sign_of_the_data_puts_a_good_verdict_in_doubt(with_canaries, monkeypatch):
    out = with_canaries / "run"
    forget(out, clients=["x"], grid=nodes_in(with_canaries))
    reading = {"request": 1, "seen": True, "canary_z": 9.0}
    monkeypatch.setattr(request_audit, "read_earlier_traces", lambda *_: [reading])
    forget(out, {"audit.max-accuracy-drop": 1}, clients=["y"], grid=nodes_in(with_canaries))
    first, second = issued(out, 1), issued(out, 2)
    assert first.outcome == "seen-again"
    assert "seen-elsewhere" in first.codes.keys() - second.codes.keys()


@pytest.mark.parametrize("part", ["clients", "classes", "lists"])
def test_a_good_verdict_does_not_pass_for_a_part_that_it_never_tested(sites, monkeypatch, part):
    rows = sites.write_list("west", ["id", "00203"])
    parts = {"clients": ["north"], "classes": ["z"], "lists": rows}
    sites.forget("continue", **{part: parts[part]})
    monkeypatch.setattr(request_audit, "judge", lambda *_: Verdict("forgotten", "It is gone."))
    sites.forget("continue", clients=["north", "west"])
    certificate = issued(sites.out, 2)
    assert (certificate.outcome, "earlier-part" in certificate.codes) == ("forgotten", True)
    assert "may not hold for every record" in certificate.headline
    assert "forgotten" not in {client["state"] for client in status_of(sites.out)["clients"]}


@pytest.mark.parametrize("word", ["masked", "not-forgotten"])
def test_a_request_whose_data_is_still_seen_says_so_first(sites, monkeypatch, word):
    monkeypatch.setattr(request_audit, "judge", lambda *_: Verdict(word, '"west" shows it.'))
    sites.forget("continue", clients=["north"])
    certificate = issued(sites.out, 1)
    assert certificate.headline.startswith("The removal was not confirmed")
    assert "Assume that the model still holds" in certificate.codes["seen"]
    assert not certificate.mentions("west")


def test_inconclusive_comes_first_and_a_purge_moves_files_from_kept_to_deleted(sites, capsys):
    sites.forget("fugas-undo", clients=["north"], reference="REF-1")
    words = ["certificate", sites.out, "--request", 1, "--out", sites.folder / "letter"]
    status, said, warned = command(capsys, *words)
    assert (status, said.partition(":")[0]) == (0, "The result is inconclusive")
    assert "fugas purge" in warned
    before = issued(sites.out, 1)
    assert {"models-kept", "scores-kept", "site-figures-kept"} <= before.codes.keys()
    assert DELETED & before.codes.keys() == {"sums-gone"}
    purge(sites.out)
    assert command(capsys, *words)[::2] == (0, "")
    after = issued(sites.out, 1)
    assert after.codes.keys() >= DELETED
    assert "not-purged" not in after.codes
    assert after.document["purge-sha256"] == load_manifest(sites.out).purges[0].receipt_sha256


def test_a_failed_attempt_vouches_for_nothing_and_the_operator_hears_of_a_later_one(sites, capsys):
    with pytest.raises(RunError, match="not adopted"):
        sites.forget(clients=["north"], **WRECK)
    certificate = issued(sites.out, 1)
    assert certificate.outcome == "failed"
    assert {"no-model", "nothing-deleted", "all-kept"} <= certificate.codes.keys()
    assert not certificate.certifies(next(sites.out.glob("request-1/*/model.safetensors")))
    sites.forget(clients=["north"])
    words = ["certificate", sites.out, "--request", 1, "--out", sites.folder / "letter"]
    assert "give --request 2" in command(capsys, *words)[2]
    assert "rebuilt-since" in issued(sites.out, 1).codes
    assert {"retrained", "left-out"} <= issued(sites.out, 2).codes.keys()


def test_a_request_that_waits_is_unfinished_until_a_rebuild_covers_it(sites):
    sites.away = {"north", "south", "west"}
    with pytest.raises(Exception, match="connected"):
        sites.forget(clients=["north"], reference="REF-1")
    waiting = issued(sites.out, load_manifest(sites.out).inbox[0].name)
    assert waiting.outcome == "unfinished"
    sites.away = set()
    sites.forget()
    covered, rebuild = issued(sites.out, 1), issued(sites.out, 2)
    assert (covered.outcome, "shared-attempt" in covered.codes) == ("retrained", True)
    assert not any(map(rebuild.mentions, ("north", "REF-1")))


def test_a_retraining_gets_a_short_page_that_begins_with_the_removal(sites):
    sites.forget(None, clients=["north"], keep_old=False)
    certificate = issued(sites.out, 1)
    assert certificate.outcome == "retrained"
    assert certificate.headline.startswith("The data has been removed from the model,")
    assert certificate.codes.keys() == {
        *("asked", "barred", "retrained", "finished", "model-current", "later-models", "left-out"),
        *("copies", *DELETED, "model-kept", "record-kept", "out-of-reach"),
    }
    assert sum(len(text.split()) for text in certificate.codes.values()) < 300


def test_a_retraining_names_its_base_model_and_the_old_models_that_are_kept(sites, monkeypatch):
    base = finding("base-model", name="lab/base", revision="0" * 40)
    monkeypatch.setattr(TrainedBackend, "first_weights", lambda _: base)
    sites.forget(None, clients=["north"], keep_old=True)
    certificate = issued(sites.out, 1)
    assert (certificate.outcome, "models-kept" in certificate.codes) == ("retrained", True)
    assert "lab/base" in certificate.codes["base-model"]


def test_anothers_retraining_certifies_an_unproven_request_and_tells_nothing_of_itself(sites):
    sites.forget("continue", lists=sites.write_list("west", ["id", "00203"]), reference="OURS")
    sites.edit("west", lambda rows: rows[:-1])
    theirs = sites.write_list("west", ["id", "00204", "00214"], "theirs.txt")
    sites.forget(None, clients=["north"], lists=theirs, reference="THEIRS", confirmed=["west"])
    ours, other = issued(sites.out, 1), issued(sites.out, 2)
    assert (ours.outcome, "shared-attempt" in ours.codes) == ("retrained", True)
    assert ours.document["model"] == other.document["model"]
    assert "unmatched" in other.codes.keys() - ours.codes.keys()
    assert not any(map(ours.mentions, ("north", "THEIRS")))


def test_records_that_were_drawn_at_random_are_not_called_chosen(sites):
    sites.forget(None, lists={"west": "20%"})
    asked = issued(sites.out, 1).codes["asked"]
    assert ("drawn at random" in asked, "chosen" in asked) == (True, False)


def test_copies_are_reported_without_the_other_site_or_its_request(tmp_path):
    sites = Sites.of_tables(tmp_path, **SMALL)
    write_rows(sites.sources["south"], read_rows(sites.sources["north"]))
    sites.train(1)
    sites.forget("continue", lists=sites.write_list("west", ["id", "00203"]), reference="THEIRS")
    sites.forget(clients=["north"], reference="OURS")
    certificate = issued(sites.out, 2)
    assert certificate.outcome == "inconclusive"
    assert certificate.codes.keys() & {"copies-found", "left-out"} == {"copies-found"}
    assert not any(map(certificate.mentions, ("south", "west", "THEIRS")))
    assert '1 chosen record of the site "west"' in issued(sites.out, 1).codes["asked"]


def test_an_old_receipts_limit_that_is_not_known_is_admitted_and_not_repeated():
    old = receipt(ROOT / "tests/format_2/class", 1) | {"limits": ['"west" has a new problem.']}
    said = {found["code"]: for_certificate(found) for found in upgraded_receipt(old)["findings"]}
    assert said.keys() == {"further-limits", "earlier-release"}
    assert "west" not in said["further-limits"]


def test_files_that_come_back_or_were_copied_aside_count_as_kept(sites, capsys):
    backup = shutil.copytree(sites.out / "training-1", sites.folder / "backup")
    sites.forget(clients=["north"])
    purge(sites.out)
    shutil.copytree(backup, sites.out / "training-1", dirs_exist_ok=True)
    assert not DELETED & issued(sites.out, 1).codes.keys()
    shutil.copytree(backup, sites.out / "training-1.old")
    assert "training-1.old/model.safetensors" in command(capsys, "purge", sites.out, "--yes")[2]
    assert {*DELETED, "foreign-files"} <= issued(sites.out, 1).codes.keys()


def test_a_purge_reaches_the_scores_of_a_later_attempt_that_failed(sites):
    sites.forget("continue", clients=["north"])
    with pytest.raises(RunError, match="not adopted"):
        sites.forget(clients=["north", "west"], **WRECK)
    assert [*sites.out.glob("request-2/*/scores.safetensors")]
    purge(sites.out)
    assert not [*sites.out.glob("request-2/*/scores.safetensors")]
    assert "not-purged" not in issued(sites.out, 1).codes


@pytest.fixture
def exact(tmp_path):
    sites = ExactSites(tmp_path, {f"site-{n}": messy_rows(n) for n in range(3)})
    sites.train()
    return sites


def test_an_exact_head_needs_no_test_and_purges_by_itself(exact):
    exact.forget(clients=["site-0"], keep_old=False)
    exact.forget({"site-1": ["p1-0", "p1-1"]}, keep_old=False)
    first, second = issued(exact.out, 1), issued(exact.out, 2)
    for certificate in (first, second):
        assert certificate.headline.endswith("calculated again without it.")
        assert {"same-model", "models-purged", "sums-gone"} <= certificate.codes.keys()
        assert "not-purged" not in certificate.codes
    assert "earlier-totals" in second.codes.keys() - first.codes.keys()
    assert ("model-replaced" in first.codes, "model-current" in second.codes) == (True, True)
    assert (first.certifies(exact.export()), second.certifies(exact.export())) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full disk", "kill"])
def test_an_exact_request_that_is_cut_short_claims_only_what_is_gone(exact, kind):
    out, seen = exact.out, set()
    for _ in each_failure(out, kind, lambda: exact.forget(clients=["site-0"], keep_old=False)):
        if not load_manifest(out).ledger:
            continue
        certificate = issued(out, 1)
        seen.add(certificate.outcome)
        assert (certificate.outcome == "exact") == bool(load_manifest(out).forgotten())
        assert ("sums-gone" in certificate.codes) == (not [*out.glob("site-sums/site-0*")])
        is_gone = bool({"models-gone", "models-purged"} & certificate.codes.keys())
        assert is_gone == (not [*out.glob("training-1/model*")])
        if "not-purged" in certificate.codes:
            purge(out)
            assert "not-purged" not in issued(out, 1).codes
        exact.forget(clients=["site-0"], keep_old=False)
        assert [request.verdict for request in load_manifest(out).ledger] == ["exact"]
    assert seen == {"exact", "unfinished"}


def test_no_removal_is_claimed_if_a_listed_name_matched_nothing(exact):
    exact.write("site-1", messy_rows(1)[:-1])
    exact.forget({"site-1": ["p1-0", "p1-999"]}, confirmed=["site-1"])
    certificate = issued(exact.out, 1)
    assert "unmatched" in certificate.codes
    assert certificate.outcome == "inconclusive"


@pytest.mark.parametrize(
    ("how", "outcome", "codes"),
    [
        ({"method": "fugas-undo"}, "inconclusive", {"adjusted", "not-measured", "starting-point"}),
        ({"clean": True}, "retrained", {"retrained", "left-out", "pretrained"}),
    ],
)
def test_a_users_own_app_gets_one_too(tmp_path, how, outcome, codes):
    out = tmp_path / "run"
    Forgettable(FedAvg(), out, sums=True).start(WatchedGrid(), initial(), 2)
    Forgettable(FedAvg(), out).forget(WatchedGrid(), 2, max_accuracy_drop=1, **how)
    purge(out)
    export(out, file := tmp_path / "model.safetensors")
    certificate = issued(out, 1)
    assert certificate.outcome == outcome
    assert {*codes, "models-purged"} <= certificate.codes.keys()
    assert not {"not-purged", "foreign-files"} & certificate.codes.keys()
    assert certificate.certifies(file)


@pytest.mark.parametrize(
    ("stored", "number", "outcome", "codes"),
    [
        ("format_1/federation", 1, "inconclusive", {"model-replaced", "models-kept"}),
        ("format_1/federation", 2, "forgotten", {"class-test", "no-planted-test", "models-kept"}),
        ("format_2/federation", 2, "inconclusive", {"models-gone", "no-planted-test"}),
        ("format_2/class", 1, "inconclusive", {"models-kept", "model-current"}),
        ("format_1/pending", 1, "unfinished", {"pending", "all-kept"}),
        ("format_2/pending", 1, "unfinished", {"abandoned", "all-kept"}),
    ],
)
def test_a_run_of_an_earlier_release_claims_only_what_it_recorded(
    tmp_path, stored, number, outcome, codes
):
    out = shutil.copytree(ROOT / "tests" / stored, tmp_path / "run")
    before = (out / "manifest.json").read_bytes()
    certificate = issued(out, number)
    assert certificate.outcome == outcome
    assert codes <= certificate.codes.keys()
    assert ("earlier-release" in certificate.codes) == (outcome != "unfinished")
    assert not {"bound", "models-purged", "scores-purged"} & certificate.codes.keys()
    assert (out / "manifest.json").read_bytes() == before
    if "model-current" in certificate.codes:
        export(out, file := tmp_path / "model.safetensors")
        assert certificate.certifies(file)
