"""Tests what a certificate says, for each verdict, each kind of run and each earlier release."""

import shutil

import pytest
from flwr.serverapp.strategy import FedAvg

from fugas_app import Forgettable
from fugas_app.audit import receipts
from fugas_app.audit.verdict import Verdict
from fugas_app.cli.export import export
from fugas_app.cli.purge import purge_folder
from fugas_app.errors import RunError
from fugas_app.store.manifest_file import load_manifest
from tests.certificates import issued
from tests.exact_sites import ExactSites, messy_rows
from tests.failures import each_failure
from tests.keyed_sites import nodes_in, write_keyed_sites
from tests.own_apps import WatchedGrid, initial
from tests.sites import Sites, read_rows, write_rows
from tests.support import ROOT, command, forget, receipt, run

SMALL = {"count": 15, "settings": {"model": "tests.own_code:linear", "train.rate": 1e-5}}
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
    values |= {"audit.relapse-rounds": 1, "federation.wait": 0.1}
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
    monkeypatch.setattr("fugas_app.jobs.forgetting.read_earlier_traces", lambda *_: [reading])
    forget(out, {"audit.max-accuracy-drop": 1}, clients=["y"], grid=nodes_in(with_canaries))
    first, second = issued(out, 1), issued(out, 2)
    assert first.headline.startswith("The removal is in doubt")
    assert "seen-elsewhere" in first.codes.keys() - second.codes.keys()


@pytest.mark.parametrize("part", ["clients", "classes", "lists"])
def test_a_good_verdict_does_not_pass_for_a_part_that_it_never_tested(sites, monkeypatch, part):
    rows = sites.write_list("west", ["id", "00203"])
    parts = {"clients": ["north"], "classes": ["z"], "lists": rows}
    sites.forget("continue", **{part: parts[part]})
    monkeypatch.setattr(receipts, "judge", lambda *_: Verdict("forgotten", "It is gone."))
    sites.forget("continue", clients=["north", "west"])
    certificate = issued(sites.out, 2)
    assert (certificate.outcome, "earlier-part" in certificate.codes) == ("forgotten", True)
    assert "may not hold for every record" in certificate.headline


@pytest.mark.parametrize("word", ["masked", "not-forgotten"])
def test_a_request_whose_data_is_still_seen_says_so_first(sites, monkeypatch, word):
    monkeypatch.setattr(receipts, "judge", lambda *_: Verdict(word, 'Client "west" shows it.'))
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
    assert certificate.headline.startswith("This attempt failed")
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
    assert waiting.headline.startswith("The work was not completed")
    sites.away = set()
    sites.forget()
    covered, rebuild = issued(sites.out, 1), issued(sites.out, 2)
    assert (covered.outcome, "rebuilt-since" in covered.codes) == ("covered", True)
    assert not any(map(rebuild.mentions, ("north", "REF-1")))


def test_copies_are_reported_without_the_other_site_or_its_request(tmp_path):
    sites = Sites.of_tables(tmp_path, **SMALL)
    write_rows(sites.sources["south"], read_rows(sites.sources["north"]))
    sites.train(1)
    sites.forget("continue", lists=sites.write_list("west", ["id", "00203"]), reference="THEIRS")
    sites.forget(clients=["north"], reference="OURS")
    certificate = issued(sites.out, 2)
    assert "copies-found" in certificate.codes
    assert not any(map(certificate.mentions, ("south", "west", "THEIRS")))
    assert '1 chosen record of the site "west"' in issued(sites.out, 1).codes["asked"]


def test_a_limit_that_is_not_known_is_counted_and_not_repeated(sites, monkeypatch, capsys):
    monkeypatch.setattr(receipts, "limits", lambda *_: ['Client "west" has a new problem.'])
    sites.forget(clients=["north"])
    command(capsys, "certificate", sites.out, "--request", 1, "--out", sites.folder / "letter")
    page = (sites.folder / "letter.html").read_text()
    assert ("further reservations (1)" in page, "west" in page) == (True, False)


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


def test_an_exact_head_needs_no_test_and_no_purge(exact):
    exact.forget(clients=["site-0"])
    exact.forget({"site-1": ["p1-0", "p1-1"]})
    first, second = issued(exact.out, 1), issued(exact.out, 2)
    for certificate in (first, second):
        assert certificate.headline.endswith("calculated again without it.")
        assert {"same-model", "models-gone", "sums-gone"} <= certificate.codes.keys()
        assert "not-purged" not in certificate.codes
    assert "earlier-totals" in second.codes.keys() - first.codes.keys()
    assert ("model-replaced" in first.codes, "model-current" in second.codes) == (True, True)
    assert (first.certifies(exact.export()), second.certifies(exact.export())) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full disk", "kill"])
def test_an_exact_request_that_is_cut_short_claims_only_what_is_gone(exact, kind):
    out, seen = exact.out, set()
    for _ in each_failure(out, kind, lambda: exact.forget(clients=["site-0"])):
        if not load_manifest(out).ledger:
            continue
        certificate = issued(out, 1)
        seen.add(certificate.outcome)
        assert (certificate.outcome == "exact") == bool(load_manifest(out).forgotten())
        assert ("sums-gone" in certificate.codes) == (not [*out.glob("site-sums/site-0*")])
        assert ("models-gone" in certificate.codes) == (not [*out.glob("training-1/model*")])
        if "not-purged" in certificate.codes:
            purge(out)
            assert "not-purged" not in issued(out, 1).codes
    assert seen == {"exact", "unfinished"}


def test_the_first_sentence_is_qualified_if_a_listed_name_matched_nothing(exact):
    exact.write("site-1", messy_rows(1)[:-1])
    exact.forget({"site-1": ["p1-0", "p1-999"]})
    certificate = issued(exact.out, 1)
    assert "unmatched" in certificate.codes
    assert certificate.outcome == "exact"
    assert "may not hold for every record" in certificate.headline


@pytest.mark.parametrize(("method", "way"), [("fugas-undo", "adjusted"), ("retrain", "retrained")])
def test_a_users_own_app_gets_one_too(tmp_path, method, way):
    out = tmp_path / "run"
    Forgettable(FedAvg(), out).start(WatchedGrid(), initial(), 2)
    Forgettable(FedAvg(), out).forget(WatchedGrid(), 2, method=method, max_accuracy_drop=1)
    purge(out)
    export(out, file := tmp_path / "model.safetensors")
    certificate = issued(out, 1)
    assert certificate.outcome == "inconclusive"
    assert {way, "not-measured", "starting-point", "models-purged"} <= certificate.codes.keys()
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
        ("format_2/pending", 1, "unfinished", {"pending", "all-kept"}),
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
