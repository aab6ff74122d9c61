"""A request removes the one whom it names, or is refused. It never certifies someone else."""

import os
import shutil

import pandas as pd
import pytest
from PIL import Image

import fugas_app
from clients.common.errors import InputError
from clients.handshake import answer_handshake
from clients.node_config import NodeConfig
from clients.protocol.data_settings import DataSettings
from clients.protocol.instructions import Scope
from clients.protocol.people import Barred, SealedId
from clients.protocol.run_setup import Setup
from fugas_app.settings.people_list import named_in
from fugas_app.store.manifest_file import load_manifest
from tests.hospitals import EXACT, SETTINGS, Hospitals, patients, visit

ALL_TRAIN = SETTINGS | {"data.holdout": 1e-9}


def trained(tmp_path, capsys, north=None, settings=ALL_TRAIN):
    rows = {"north": north or patients(0), "south": patients(100)}
    sites = Hospitals(tmp_path, capsys, settings, sites=rows)
    assert sites.train() == 0, sites.said
    return sites


def left_out(sites):
    """The serial numbers of the rows that a further round does not use."""
    assert sites.train() == 0, sites.said
    return {int(r["a"]) for s in ("north", "south") for r in sites.rows(s)} - sites.trained


def test_a_typo_is_refused_whatever_was_deleted_and_holds_up_nobody(tmp_path, capsys):
    sites = trained(tmp_path, capsys)
    sites.edit("north", lambda rows: rows[4:])
    (tmp_path / "sites/list.txt").write_text("P-70")
    for flag in ("--person=north=P-70", "--samples=north=list.txt", "--person=nort=P-7"):
        assert (sites.forget(flag), sites.manifest().inbox, sites.trained) == (2, [], set())
    (file := tmp_path / "r.csv").write_text(
        "id,reference,site\nP-70,typo,north\nP-7,A,north\n,B,north"
    )
    assert sites.forget("--people", file) == 2
    assert (list(sites.certificates()), left_out(sites)) == (["A"], {14, 15})
    assert sites.files_with("P-70") == []


def test_a_typo_that_was_recorded_offline_stays_open_until_it_is_confirmed(tmp_path, capsys):
    sites = trained(tmp_path, capsys)
    sites.away = {"north", "south"}
    for person, reference in (("P-70", "gone"), ("P-7", "A")):
        sites.forget(f"--person=north={person}", "--reference", reference, "--record-only")
    sites.away = set()
    assert (sites.forget(), list(sites.certificates()), sites.open_references()) == (
        1,
        ["A"],
        ["gone"],
    )
    assert sites.forget("--person=north=P-70", "--confirm-absent=P-70") == 0, sites.said
    certificate = sites.certificates()["gone"]
    assert (certificate.outcome, sites.open_references()) == ("nothing-found", [])
    sites.edit("north", lambda rows: [*rows, visit("P-70", 70)])
    assert left_out(sites) == {14, 15, 70}
    assert sites.forget("--person=north=P-8", "--reference=B") == 0
    assert sites.certificates()["B"].headline == sites.certificates()["A"].headline


@pytest.mark.parametrize(
    "respell",
    [str.lower, lambda id: id.lstrip("0"), " {} ".format, lambda id: id.replace("-", "-00")],
)
def test_a_person_stays_out_when_the_ids_are_written_anew(tmp_path, capsys, respell):
    sites = trained(
        tmp_path, capsys, patients(0, spell=lambda n: f"{n + 1:04}" if n != 5 else "AB-7")
    )
    assert sites.forget("--person=north=0004", "--person=north=AB-7", "--record-only") == 0
    sites.edit(
        "north", lambda rows: [r | {"patient": respell(r["patient"]), "b": "0"} for r in rows[::-1]]
    )
    assert left_out(sites) == {6, 7, 10, 11}


def test_other_ids_do_not_bring_a_person_back(tmp_path, capsys):
    sites = trained(tmp_path, capsys)
    sites.forget("--person=north=P-1", "--record-only")
    sites.edit(
        "north", lambda rows: [*rows[:2], *(r | {"patient": "Q"} for r in rows[2:4]), *rows[4:]]
    )
    assert left_out(sites) == {2, 3}
    sites.edit("north", lambda rows: [r | {"patient": f"Z{r['patient']}", "b": "0"} for r in rows])
    assert (sites.train(), sites.trained) == (2, set())


def test_ids_that_differ_only_in_case_are_two_people(tmp_path, capsys):
    sites = trained(
        tmp_path, capsys, patients(0, spell=lambda n: {1: "aB", 2: "Ab"}.get(n, f"P{n}"))
    )
    assert sites.forget("--person=north=AB") == 2
    assert sites.forget("--person=north=aB", "--reference=A") == 0
    assert "look-alikes" in sites.certificates()["A"].codes
    sites.edit("north", lambda rows: [row for row in rows if row["patient"] != "aB"])
    assert sites.forget("--person=north=aB", "--reference=again") == 0
    assert left_out(sites) == set()


def test_rows_without_a_usable_id_are_left_out_once_a_person_asks(tmp_path, capsys):
    odd = [visit(id, 50 + n) for n, id in enumerate(["", "NA", "1.23457E+11"])]
    sites = trained(tmp_path, capsys, [*patients(0), *odd])
    assert (left_out(sites), sites.forget("--person=north=P-1")) == (set(), 0)
    assert left_out(sites) == {2, 3, 50, 51, 52}


@pytest.mark.parametrize("settings", [SETTINGS, EXACT], ids=["trained", "exact"])
def test_a_row_without_an_id_weakens_no_verdict(tmp_path, capsys, settings):
    sites = trained(tmp_path, capsys, [*patients(0), visit("", 50)], settings)
    assert sites.forget("--person=north=P-1", "--reference=A") == 0
    assert sites.certificates()["A"].outcome in ("retrained", "exact")


def test_a_rows_id_is_not_taken_for_a_patients(tmp_path, capsys):
    def numbered(first):
        return [{"id": n} | row for n, row in enumerate(patients(first, spell=str))]

    settings = ALL_TRAIN | {"data.ignore-columns": "patient"}
    del settings["data.id-column"]
    sites = Hospitals(
        tmp_path, capsys, settings, sites={"north": numbered(50), "south": numbered(100)}
    )
    sites.train()
    assert (sites.forget("--person=north=7"), sites.manifest().inbox) == (2, [])


def test_a_site_that_loses_its_ids_or_its_key_may_not_train(tmp_path, capsys, monkeypatch):
    sites = trained(tmp_path, capsys)
    sites.forget("--person=north=P-1")
    with monkeypatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path / "new-home"))
        sites.train()
        assert not sites.trained & set(range(100))
    sites.edit("north", lambda rows: [{k: v for k, v in r.items() if k != "patient"} for r in rows])
    sites.train()
    assert not sites.trained & set(range(100))


def test_a_list_of_lines_holds_only_for_the_file_that_it_was_made_for(tmp_path, capsys):
    sites, file = trained(tmp_path, capsys), tmp_path / "sites/list.txt"
    file.write_text("line\n8")
    assert sites.forget("--samples=north=list.txt") == 0
    sites.edit("north", lambda rows: rows[:6] + rows[7:])
    file.write_text("line\n20")
    assert (sites.forget("--samples=north=list.txt"), len(sites.manifest().inbox)) == (2, 1)
    header = f"line@{sites.manifest().clients['north'].holding.places}"
    assert header in sites.said
    file.write_text(f"{header}\n19")
    assert sites.forget("--samples=north=list.txt") == 0
    assert left_out(sites) == {7, 18, 19}
    sites.edit("north", lambda rows: rows[1:])
    file.write_text(f"{header}\n3")
    assert sites.forget("--samples=north=list.txt") == 2


def test_a_list_that_is_overwritten_before_its_site_reads_it_removes_nobody(tmp_path, capsys):
    sites, file = trained(tmp_path, capsys), tmp_path / "sites/erase.txt"
    file.write_text("P-1")
    sites.away = {"north"}
    assert sites.forget("--samples=north=erase.txt", "--reference=A") == 1
    (request,) = sites.manifest().inbox
    request.recorded -= 60
    request.save(sites.out)
    file.write_text("P-2")
    os.utime(file, (0, 0))
    sites.away = set()
    for flags in (["--samples=north=erase.txt", "--reference=A"], []):
        assert sites.forget(*flags) != 0
    assert (sites.certificates(), bool(sites.manifest().requested())) == ({}, False)


@pytest.mark.parametrize("settings", [ALL_TRAIN, EXACT], ids=["trained", "exact"])
def test_deleting_and_admitting_after_a_list_blocks_and_weakens_nothing(tmp_path, capsys, settings):
    sites = trained(tmp_path, capsys, settings=settings)
    for number, flags in enumerate([["--confirm-absent=north"], [], []]):
        (tmp_path / "sites/list.txt").write_text(f"P-{number or 99}")
        assert sites.forget("--samples=north=list.txt", f"--reference={number}", *flags) == 0
        kept = [row for row in sites.rows("north") if row["patient"] != f"P-{number}"]
        sites.write("north", [*kept, *patients(50 + 2 * number, 1, spell=f"N{number}-{{}}".format)])
    verdicts = [request.verdict for request in sites.manifest().ledger]
    assert verdicts == ["inconclusive", *["exact" if settings is EXACT else "retrained"] * 2]


def test_a_person_is_a_folder_of_images(tmp_path):
    for number, name in enumerate(
        ["x/P-1/a", "y/P-1/may/b", "x/P-11/a", "y/P-2/P-1/a", "x/a", "y/a"]
    ):
        for site in ("north", "south"):
            (file := tmp_path / "sites" / site / f"{name}.png").parent.mkdir(
                parents=True, exist_ok=True
            )
            Image.new("L", (4, 4), 20 * number + (site == "north")).save(file)
    values = {"data.path": tmp_path / "sites", "data.image-size": 4, "data.holdout": 1e-9}
    fugas_app.train(None, values | {"train.mode": "exact", "exact.features": 8}, tmp_path / "run")
    assert fugas_app.forget(tmp_path / "run", people="north=P-1")["verdict"] == "exact"
    counts = {c: record.classes for c, record in load_manifest(tmp_path / "run").clients.items()}
    assert counts == {"north": {"x": 2, "y": 1}, "south": {"x": 3, "y": 3}}


LIST = pd.DataFrame(
    {"Reference": ["GDPR-1", "Müller, 2"], "ID ": ["007", "P-2"], "site": ["n", ""]}
)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("r.csv", lambda file: LIST.to_csv(file)),
        ("r.csv", lambda file: LIST.to_csv(file, sep=";", index=False, encoding="utf-8-sig")),
        ("r.csv", lambda file: file.write_text("Requests of May\n\n" + LIST.to_csv(index=False))),
        ("r.txt", lambda file: LIST.to_csv(file, sep="\t", index=False, encoding="utf-16")),
        ("r.xlsx", lambda file: LIST.to_excel(file, index=False, startrow=2)),
    ],
)
def test_a_table_of_requests_as_spreadsheets_save_it(tmp_path, name, save):
    save(tmp_path / name)
    found = [person[:3] for person in named_in(tmp_path / name, None)]
    assert found == [("007", "n", "GDPR-1"), ("P-2", "", "Müller, 2")]


@pytest.mark.parametrize(
    "text",
    [
        "P-1,GDPR-1",
        "id\nP-1",
        "id,reference\n",
        "id,id,reference\n1,2,3",
        "id,reference\nP,1,GDPR-1",
    ],
)
def test_a_table_of_requests_that_is_in_doubt_is_refused(tmp_path, text):
    (tmp_path / "r.csv").write_text(text)
    with pytest.raises(InputError, match=r"r\.csv"):
        named_in(tmp_path / "r.csv", None)


def test_a_person_is_a_folder_or_a_file_of_texts(tmp_path):
    for name in ("P-1/a", "P-1/b", "P-2", "P-3/P-1/a"):
        (file := tmp_path / f"texts/{name}.txt").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"the text {name}")
    node = NodeConfig("a", str(tmp_path / "texts"))
    data = DataSettings(text_column="text", holdout=1e-9)
    setup = Setup(seed=0, task="language", data=data, model="none", device="cpu", people=())
    key = answer_handshake(node, setup, Scope()).id_key
    ids = {person: SealedId.of(person, key) for person in ("P-1", "P-2", "P")}
    people = (("a", Barred(ids=ids, asked=list(ids)).model_dump_json()),)
    reply = answer_handshake(node, setup.model_copy(update={"people": people}), Scope())
    assert ([reply.sightings[person].rows for person in ids], reply.profile.count("keep")) == (
        [3, 1, 0],
        0,
    )


@pytest.mark.parametrize(("gone", "other"), [("aB3x", "Ab3X"), ("017", "17")])
def test_a_look_alike_is_not_taken_for_a_person_whose_rows_are_deleted(
    tmp_path, capsys, gone, other
):
    sites = trained(tmp_path, capsys, [*patients(0), visit(other, 50)])
    assert (sites.forget(f"--person=north={gone}"), sites.manifest().inbox) == (2, [])
    assert sites.forget(f"--person=north={gone}", f"--confirm-absent=north={gone}") == 0
    assert (sites.certificates()[None].outcome, left_out(sites)) == ("nothing-found", set())


@pytest.mark.parametrize("move", [shutil.copy, shutil.move])
def test_a_sites_file_under_a_new_name_does_not_bring_its_people_back(tmp_path, capsys, move):
    sites = trained(tmp_path, capsys)
    sites.forget("--person=north=P-1", "--reference=A")
    move(sites.file("north"), sites.file("north-2027"))
    assert (sites.train(), sites.trained) == (2, set())
    if move is shutil.copy:
        assert sites.train("--confirm-absent=north-2027") == 0
        assert not sites.certificates()["A"].certifies(sites.export())


def test_each_flag_counts_and_no_reference_holds_an_id(tmp_path, capsys):
    sites = trained(tmp_path, capsys)
    for number in (1, 2):
        (tmp_path / f"{number}.csv").write_text(f"site,id,reference\nnorth,P-{number},F{number}")
    flags = ["--person=north=P-10", "--reference=A", "--person=south=P-11"]
    for wrong in (["--reference=B", "--reference=C"], ["--confirm-absent=P-12"]):
        assert (sites.forget(*flags, *wrong), sites.manifest().inbox) == (2, [])
    assert (sites.forget(flags[0], flags[2], "--reference=of P-10"), sites.manifest().inbox) == (
        2,
        [],
    )
    assert sites.forget(*flags, "--reference=B", "--record-only") == 0
    assert sites.forget(f"--people={tmp_path}/1.csv", f"--people={tmp_path}/2.csv") == 0
    assert [c.mentions("south") for c in sites.certificates().values()] == [
        False,
        True,
        False,
        False,
    ]
    assert list(sites.certificates()) == ["A", "B", "F1", "F2"]
