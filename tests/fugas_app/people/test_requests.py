"""Many people's requests end with one command, and each with a certificate of its own."""

import json
import shutil
from datetime import UTC, datetime, timedelta

import pytest
from safetensors.numpy import load_file

import fugas_app
from fugas_app.operations.status import status_of
from tests.hospitals import EXACT, SETTINGS, Hospitals, patients, visit

pytestmark = pytest.mark.slow
MODES = pytest.mark.parametrize("settings", [SETTINGS, EXACT], ids=["trained", "exact"])
SHARED = {"data.shared-ids": True}


def trained(tmp_path, capsys, settings=SETTINGS, **how):
    sites = Hospitals(tmp_path, capsys, settings, **how)
    assert sites.train() == 0, sites.said
    return sites


def attempts(sites):
    return [request for request in sites.manifest().ledger if request.closed]


def training_rows(sites):
    return {c: sum(record.classes.values()) for c, record in sites.manifest().clients.items()}


@MODES
@pytest.mark.parametrize("simulated", [False, True])
def test_twenty_people_take_one_command_and_one_retraining(tmp_path, capsys, settings, simulated):
    sites = trained(tmp_path, capsys, settings, simulated=simulated)
    asked = [(("north", "south", "west")[n % 3], f"P-{n // 3}", f"GDPR/{n:02}") for n in range(20)]
    (file := tmp_path / "r.csv").write_text("\n".join(["site,id,reference", *map(",".join, asked)]))
    earlier = sites.export()
    assert sites.forget("--people", file) == 0, sites.said
    assert not sites.trained & {s for site, id, _ in asked for s in sites.serials(site, id)}
    (attempt,) = attempts(sites)
    assert (attempt.purges, sites.open_references()) == (True, [])
    certificates, model = sites.certificates(), sites.export()
    assert list(certificates) == [reference for *_, reference in asked]
    for site, _, reference in asked:
        own = certificates[reference]
        assert own.outcome == ("exact" if settings is EXACT else "retrained")
        assert [other for *_, other in asked if own.mentions(other)] == [reference]
        assert [other for other in ("north", "south", "west") if own.mentions(other)] == [site]
        assert {
            "found",
            "barred",
            "other-ids",
        } <= own.codes.keys()
        assert "not-purged" not in own.codes
        assert (own.certifies(model), own.certifies(earlier)) == (True, False)
    assert sites.files_with("P-") == []
    assert not any("P-" in text for text in sites.messages)
    assert sites.fugas("verify", sites.out) == 0, sites.said
    assert sites.forget("--people", file) == 0
    assert (len(sites.manifest().inbox), len(attempts(sites))) == (20, 1)


def test_a_recorded_person_is_out_of_training_at_once_with_their_later_visits(tmp_path, capsys):
    sites = trained(tmp_path, capsys)
    everyone = set(sites.trained)
    patient = next(f"P-{n}" for n in range(12) if sites.serials("north", f"P-{n}") & everyone)
    sites.away = {"north", "south", "west"}
    assert sites.forget("--person", f"north={patient}", "--reference=A", "--record-only") == 0
    sites.away = set()
    sites.edit("north", lambda rows: [*rows, visit(patient, 77)])
    assert sites.train() == 0
    assert sites.trained == everyone - sites.serials("north", patient)
    assert (attempts(sites), sites.open_references()) == ([], ["A"])
    assert sites.fugas("export", sites.out, tmp_path / "m.safetensors") == 2
    forced = sites.export("--force")
    assert sites.forget() == 0
    assert sites.certificates()["A"].codes["found"].startswith("3 ")
    assert not sites.certificates()["A"].certifies(forced)


def test_status_gives_an_open_requests_age(tmp_path, capsys):
    sites = trained(tmp_path, capsys, EXACT)
    sites.forget("--person=north=P-1", "--record-only")
    (request,) = sites.manifest().inbox
    request.made_at = (datetime.now(UTC) - timedelta(days=9, hours=1)).isoformat()
    request.save(sites.out)
    assert [r["days-open"] for r in status_of(sites.out)["requests"]] == [9]
    sites.forget()
    assert [(r["days-open"], r["verdict"]) for r in status_of(sites.out)["requests"]] == [
        (None, "exact")
    ] * 2


@MODES
def test_a_certificate_holds_for_every_later_export_and_no_earlier_one(tmp_path, capsys, settings):
    sites, models = trained(tmp_path, capsys, settings), []
    for reference in "AB":
        models.append(sites.export())
        assert sites.forget(f"--person=north=P-{len(models)}", "--reference", reference) == 0
        models.append(sites.export())
        sites.edit(
            "west", lambda rows: [*rows, *patients(900 + 10 * len(models), 2, spell="Q{}".format)]
        )
        assert sites.train() == 0
    models.append(sites.export())
    first, second = sites.certificates().values()
    assert [first.certifies(model) for model in models] == [False, True, True, True, True]
    assert [second.certifies(model) for model in models] == [False, False, False, True, True]
    assert load_file(models[-1]).keys() == load_file(models[0]).keys()

    # A statement counts only in the file that it was signed for.
    old, new = models[0].read_bytes(), models[-1].read_bytes()
    (forged := tmp_path / "forged.safetensors").write_bytes(new[:-16] + old[-16:-1] + b"\1")
    assert not first.certifies(forged)
    statement = bytes.fromhex(new.split(b'"')[5].decode())
    assert json.loads(statement).keys() == {
        "signature",
        "kind",
        "export-sha256",
        "requests",
        "key-sha256",
    }
    assert json.loads(statement)["requests"] == sorted(c.document["token"] for c in (first, second))


@MODES
def test_a_shared_id_is_barred_at_every_site_and_at_one_that_joins(tmp_path, capsys, settings):
    sites = trained(tmp_path, capsys, settings)
    assert (sites.forget("--person=P-3"), sites.manifest().inbox) == (2, [])
    sites.settings = settings | SHARED
    assert sites.forget("--person=P-3", "--reference=A", "--set=data.shared-ids=true") == 0
    assert sites.certificates()["A"].codes["found"].startswith("6 ")
    sites.write("east", [*patients(400, 3), *(visit("P-3", 500 + n) for n in range(9))])
    sites.id_keys["east"] = None
    assert sites.train() == 2
    sites.id_keys["east"] = tmp_path / "other.key"
    sites.id_keys["east"].write_text("2" * 64)
    assert sites.train() == 2
    del sites.id_keys["east"]
    assert sites.train() == 0
    assert 0 < training_rows(sites)["east"] <= 6
    assert sites.files_with("1" * 64) == []
    assert not any("1" * 64 in text for text in sites.messages)


def test_sites_with_different_shared_keys_do_not_begin(tmp_path, capsys):
    sites = Hospitals(tmp_path, capsys, EXACT | SHARED)
    sites.id_keys["west"] = tmp_path / "other.key"
    sites.id_keys["west"].write_text("2" * 64)
    assert (sites.train(), sites.out.joinpath("manifest.json").exists()) == (2, False)


@MODES
def test_a_retraining_without_a_site_meets_its_requests_too(tmp_path, capsys, settings):
    sites = trained(tmp_path, capsys, settings)
    sites.away = {"north"}
    (tmp_path / "sites/list.txt").write_text("P-5")
    for reference, flag in {
        "A": "--person=north=P-1",
        "typo": "--person=north=P-99",
        "L": "--samples=north=list.txt",
    }.items():
        assert sites.forget(flag, "--reference", reference, "--record-only") == 0
    assert sites.forget("--person=south=P-2", "--reference=B") == 1
    assert list(sites.certificates()) == (["B"] if settings is EXACT else [])
    assert (sites.forget("--without=north"), sites.open_references()) == (0, []), sites.said
    model, certificates = sites.export(), sites.certificates()
    assert {r: "unchecked" in c.codes for r, c in certificates.items()} == {
        "A": True,
        "typo": True,
        "L": True,
        "B": False,
    }
    assert all(certificate.certifies(model) for certificate in certificates.values())

    sites.away = set()
    assert sites.train() == 0
    assert not sites.trained & (sites.serials("north", "P-1") | sites.serials("north", "P-5"))
    model = sites.export("--force")
    assert [certificates[r].certifies(model) for r in ("A", "B", "typo")] == [True, True, False]
    assert (sites.forget(), sites.open_references()) == (0, [])
    assert sites.certificates()["typo"].outcome == "nothing-found"


@MODES
def test_a_person_whose_site_was_removed_is_certified_at_once(tmp_path, capsys, settings):
    sites = trained(tmp_path, capsys, settings)
    assert sites.forget("--client=west", "--reference=site") == 0
    sites.away = {"north", "south", "west"}
    for _ in range(2):
        assert sites.forget("--person=west=P-1", "--reference=A") == 0, sites.said
    assert (len(attempts(sites)), list(sites.certificates())) == (1, ["site", "A"])
    certificate = sites.certificates()["A"]
    assert certificate.outcome == attempts(sites)[0].verdict
    assert "site-left" in certificate.codes
    sites.away = {"west"}
    sites.edit("north", lambda rows: rows[2:])
    sites.train()
    assert certificate.certifies(sites.export())


def test_a_person_who_asks_twice_gets_two_certificates_and_one_retraining(tmp_path, capsys):
    sites = trained(tmp_path, capsys)
    sites.forget("--person=north=P-1", "--reference=A")
    sites.edit("north", lambda rows: [row for row in rows if row["patient"] != "P-1"])
    assert sites.forget("--person=north=P-1", "--reference=B") == 0, sites.said
    assert ([c.outcome for c in sites.certificates().values()], len(attempts(sites))) == (
        ["retrained"] * 2,
        1,
    )


def test_a_doubt_about_another_request_does_not_weaken_a_persons(tmp_path, capsys):
    rows = {"north": patients(0), "south": patients(100), "west": patients(100)}
    sites = trained(tmp_path, capsys, sites=rows)
    sites.forget("--client=west", "--reference=site", "--record-only")
    assert sites.forget("--person=north=P-1", "--reference=A") == 0
    own = sites.certificates()["A"]
    assert (attempts(sites)[0].verdict, own.outcome) == ("inconclusive", "retrained")
    assert "copies-found" not in own.codes
    assert own.certifies(sites.export())
    assert sites.certificates()["site"].outcome != "retrained"


def test_new_patients_with_a_new_label_and_a_missing_cell_block_no_request(tmp_path, capsys):
    sites = trained(tmp_path, capsys, SETTINGS | {"model": "mlp"})
    new = [row | {"label": "rare", "b": ""} for row in patients(50, 8, 1, "N-{}".format)]
    sites.edit("north", lambda rows: [*rows, *new])
    assert sites.forget("--person=north=P-1", "--reference=A") == 0, sites.said
    assert (sites.manifest().form.classes, sites.manifest().form.shape) == (
        ("rare", "x", "y"),
        (4,),
    )
    assert sites.train() == 0
    assert sites.trained & set(range(50, 58))


def test_a_persons_file_cannot_be_lost_in_silence(tmp_path, capsys):
    sites = trained(tmp_path, capsys)
    sites.forget("--person=north=P-1")
    assert sites.train("--set=data.id-column=c") == 2
    shutil.rmtree(sites.out / "inbox")
    assert (sites.train(), sites.trained) == (2, set())


def test_the_python_function_takes_people_in_each_form(tmp_path, capsys):
    sites = trained(tmp_path, capsys, EXACT, simulated=True)
    (file := tmp_path / "r.csv").write_text("id,site,reference\nP-5,west,file")
    forms = ["north=P-1", ["north=P-2"], {"south": ["P-3"]}, [{"id": "P-4", "site": "west"}], file]
    for number, people in enumerate(forms):
        assert (
            fugas_app.forget(sites.out, people=people, reference=str(number), record_only=True)
            is None
        )
    receipt = fugas_app.forget(sites.out)
    assert (receipt["verdict"], receipt["forgotten"]["people"]) == ("exact", 5)
    assert list(sites.certificates()) == ["0", "1", "2", "3", "file"]


def test_a_dry_run_counts_a_persons_rows_and_records_nothing(tmp_path, capsys):
    sites = trained(tmp_path, capsys, simulated=True)
    assert sites.forget("--person=north=P-1", "--person=west=P-99", "--dry-run", "--json") == 0
    assert list(json.loads(sites.said)["rows-by-person"].values()) == [2, 0]
    assert sites.manifest().inbox == []
