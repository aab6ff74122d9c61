"""Tests that forgotten data stays out of training, whatever a site does to its files."""

import shutil
from contextlib import nullcontext

import pytest
from PIL import Image

from clients.common.errors import InputError
from fugas_app.errors import RunError
from tests.sites import Sites, read_rows, rows_from, write_pictures, write_rows
from tests.support import Recorder, findings, receipt

GONE = set(range(10, 30))


def each(**changes):
    return lambda rows: [row | {k: change(row) for k, change in changes.items()} for row in rows]


def rounded(rows):
    return each(b=lambda row: f"{float(row['b']):.2f}")(rows)


def without_gone(rows):
    return [row for row in rows if int(row["a"]) not in GONE]


def renumbered(rows):
    return [row | {"id": f"{place:05}"} for place, row in enumerate(reversed(rows))]


def after_request(folder, ids=True, before=None):
    sites = Sites.of_tables(folder, ids)
    sites.edit("north", before or list)
    sites.train()
    assert sites.trained & GONE
    rows = enumerate(read_rows(sites.sources["north"]), start=2)
    names = [row.get("id", line) for line, row in rows if int(row["a"]) in GONE]
    names = names if ids else ["line", *names]
    sites.forget("continue", lists=sites.write_list("north", names))
    return sites


def assert_rebuilt_without_them(sites):
    sites.forget()
    assert receipt(sites.out, 2)["verdict"] == "retrained"
    assert not sites.trained & GONE
    assert len(sites.trained & set(range(100))) > 15


@pytest.mark.parametrize(
    ("ids", "edit"),
    [
        (True, lambda rows: [*rows, rows_from(90, 1)[0] | {"id": ""}]),
        (True, each(id=lambda row: row["a"])),
        (True, each(id=lambda row: f"{row['a']}.0")),
        (True, lambda rows: rounded(each(id=lambda row: row["a"])(rows))),
        (True, lambda rows: [{k: v for k, v in row.items() if k != "id"} for row in rows[::-1]]),
        (True, rounded),
        (False, each(id=lambda row: f"p{row['a']}")),
        (False, rounded),
        (False, lambda rows: rows[::-1]),
    ],
)
@pytest.mark.slow
def test_rows_are_known_after_an_edit(tmp_path, ids, edit):
    sites = after_request(tmp_path, ids)
    sites.edit("north", edit)
    assert_rebuilt_without_them(sites)


def test_ids_may_change_their_case(tmp_path):
    sites = after_request(tmp_path, before=each(id=lambda row: f"p{row['a']}"))
    sites.edit("north", lambda rows: rounded(each(id=lambda row: row["id"].upper())(rows)))
    assert_rebuilt_without_them(sites)


@pytest.mark.parametrize(
    "edit",
    [
        lambda rows: rounded(renumbered(rows)),
        lambda rows: rounded(renumbered(rows[:35])),
    ],
    ids=["all marks change", "and others are deleted"],
)
@pytest.mark.slow
def test_it_stops_when_rows_are_lost_from_sight_until_the_operator_confirms(tmp_path, edit):
    sites = after_request(tmp_path)
    sites.edit("north", edit)
    for job in (sites.forget, sites.train):
        with pytest.raises(InputError, match=r'"north" no longer finds .* --confirm-absent'):
            job()
        assert not sites.trained
    sites.edit("north", without_gone)
    sites.train(confirmed=["north"])
    sites.forget()
    assert findings(sites.out, 2)["vouched"]["clients"] == ["north"]
    assert receipt(sites.out, 2)["verdict"] == "inconclusive"


@pytest.mark.parametrize("ids", [True, False])
def test_deleting_and_admitting_needs_a_word_only_where_rows_have_no_ids(tmp_path, ids):
    sites = after_request(tmp_path, ids)
    sites.edit("north", lambda rows: [*without_gone(rows), *rows_from(60, 20, ids)])
    with nullcontext() if ids else pytest.raises(InputError, match="no longer finds"):
        assert_rebuilt_without_them(sites)


def test_a_plain_deletion_needs_no_word_and_a_restored_file_no_new_request(tmp_path):
    sites = after_request(tmp_path)
    whole = read_rows(sites.sources["north"])
    sites.edit("north", lambda rows: without_gone(rows)[:-3])
    sites.train()
    write_rows(sites.sources["north"], [*whole, rows_from(90, 1)[0] | {"id": ""}])
    assert_rebuilt_without_them(sites)


def test_an_edit_in_the_middle_of_a_run_stops_it(tmp_path):
    sites = after_request(tmp_path)

    def edit(text):
        if text == "train 1/3":
            sites.edit("north", lambda rows: rounded(renumbered(rows)))

    with pytest.raises(InputError, match="no longer finds"):
        sites.train(3, reporter=Recorder(edit))
    assert sites.trained
    assert not sites.trained & GONE


def _as_jpeg(file):
    Image.open(file).save(file.with_suffix(".jpg"), quality=90)
    file.unlink()


@pytest.mark.parametrize(
    "edit",
    [
        lambda file: file.rename(file.with_name(f"scan-{file.name}")),
        lambda file: file.rename(file.parents[1] / "y" / file.name),
        _as_jpeg,
    ],
    ids=["renamed", "moved", "jpeg"],
)
@pytest.mark.slow
def test_images_are_known_after_an_edit(tmp_path, edit):
    sites = Sites(tmp_path, {"north": tmp_path / "north", "south": tmp_path / "south"})
    write_pictures(tmp_path / "north", range(30))
    write_pictures(tmp_path / "south", range(30, 50))
    sites.train()
    gone = set(range(0, 20, 2))
    assert sites.trained & gone
    sites.forget("continue", lists=sites.write_list("north", [f"x/{n}.png" for n in gone]))
    for file in list((tmp_path / "north/x").iterdir()):
        edit(file)
    sites.forget()
    assert sites.trained & set(range(30))
    assert not sites.trained & gone


@pytest.mark.parametrize("name", ["North", "clinic-7", "south"])
@pytest.mark.slow
def test_a_forgotten_site_is_noticed_under_another_id(tmp_path, name):
    sites = Sites.of_tables(tmp_path)
    sites.train()
    sites.forget("continue", clients=["north"])
    rows = read_rows(sites.sources.pop("north"))
    sites.sources.setdefault(name, tmp_path / "new/data.csv")
    write_rows(sites.sources[name], [*rows[5:], *rows_from(100, 60 * (name == "south"))])
    with pytest.raises(InputError, match=f'"{name}" seems to hold the data of client "north"'):
        sites.forget()
    assert not sites.trained


def test_a_receipt_does_not_rule_out_copies_that_the_sketches_miss(tmp_path):
    sites = Sites.of_tables(tmp_path, count=40)
    small = read_rows(sites.sources["north"])
    write_rows(sites.sources["west"], [*small, *rows_from(1000, 760)])
    sites.train()
    sites.forget(clients=["north"])
    assert sites.trained & {int(row["a"]) for row in small}
    assert {"copies", "copies-found"} & findings(sites.out, 1).keys() == {"copies"}


def test_a_copy_that_was_there_before_the_request_is_named_in_the_receipt(tmp_path):
    sites = Sites.of_tables(tmp_path)
    sites.sources["twin"] = shutil.copy(sites.sources["north"], tmp_path / "twin.csv")
    sites.train()
    sites.forget(clients=["north"])
    assert findings(sites.out, 1)["copies-found"]["clients"] == ["twin"]
    assert receipt(sites.out, 1)["verdict"] == "inconclusive"


def test_a_forgotten_class_is_noticed_under_another_label(tmp_path):
    sites = Sites.of_tables(tmp_path)
    sites.train()
    sites.forget("continue", classes=["z"])
    sites.edit("west", lambda rows: [row for row in rows if row["label"] != "z"])
    sites.train()
    sites.edit("north", each(label=lambda row: row["label"].replace("z", "x")))
    with pytest.raises(InputError, match='"north" has fewer samples of the forgotten class "z"'):
        sites.forget()


def test_a_sample_request_leaves_the_test_rows_with_the_same_ids(tmp_path):
    sites = Sites(tmp_path, {}, {"train.rate": 0.3, "train.epochs": 5})
    for place, name in enumerate(("north", "south")):
        sites.sources[name] = tmp_path / name
        write_rows(tmp_path / name / "train.csv", renumbered(rows_from(100 * place, 90)))
        test = renumbered(rows_from(100 * place + 1, 30 if name == "north" else 0))
        write_rows(tmp_path / name / "test.csv", test or renumbered(rows_from(1, 1)))
    sites.train(3)
    lists = sites.write_list("north", ["id", *(f"{n:05}" for n in range(30))])
    changes = {"audit.max-accuracy-drop": 0.3}
    with pytest.raises(RunError, match="not adopted"):
        sites.forget("tests.own_code:Zeroed", lists=lists, changes=changes)
    assert receipt(sites.out, 1)["audit"][-1]["accuracy"] == pytest.approx(10 / 31)


@pytest.mark.parametrize(
    ("method", "verdict"), [("retrain", "inconclusive"), ("fugas-undo", "inconclusive")]
)
@pytest.mark.slow
def test_rows_that_a_site_has_deleted_can_be_forgotten_and_stay_out_if_they_return(
    tmp_path, method, verdict
):
    sites = Sites.of_tables(tmp_path)
    sites.train()
    whole = read_rows(sites.sources["north"])
    sites.edit("north", without_gone)
    sites.train()
    lists = sites.write_list("north", [f"{n:05}" for n in GONE])
    with pytest.raises(InputError, match="--confirm-absent"):
        sites.forget(method, lists=lists)
    sites.forget(method, lists=lists, confirmed=["north"])
    assert findings(sites.out, 1)["unmatched"]["count"] == 20
    assert receipt(sites.out, 1)["verdict"] == verdict
    with pytest.raises(InputError, match="line 1: this client has no sample of that name"):
        sites.forget(lists=sites.write_list("north", ["00999"]))
    write_rows(sites.sources["north"], whole)
    sites.train()
    assert not sites.trained & GONE


def test_a_leaver_that_deleted_half_of_its_rows_first_is_said_to_have(tmp_path):
    sites = Sites.of_tables(tmp_path)
    sites.train()
    sites.edit("north", lambda rows: rows[:30])
    sites.forget("continue", clients=["north"])
    assert findings(sites.out, 1)["partly-measured"]["clients"] == ["north"]


def test_another_patient_with_the_same_values_stays(tmp_path):
    sites = Sites.of_tables(tmp_path)
    sites.edit("north", lambda rows: [*rows, *(row | {"id": f"t{row['a']}"} for row in rows)])
    sites.train()
    sites.forget(lists=sites.write_list("north", ["id", *(f"{n:05}" for n in GONE)]))
    assert sites.trained & GONE
    assert findings(sites.out, 1)["twins"]["count"] == 20


def test_a_site_whose_data_grows_in_every_round_goes_on_taking_part(tmp_path):
    sites = Sites.of_tables(tmp_path)

    def grow(text):
        if text.startswith("train "):
            sites.edit("west", lambda rows: [*rows, *rows_from(200 + len(rows), 5)])

    reporter = Recorder(grow)
    sites.train(4, reporter=reporter)
    assert not reporter.warnings
    assert sites.trained & set(range(270, 275))


def test_a_site_with_forgotten_samples_is_noticed_under_another_id(tmp_path):
    sites = after_request(tmp_path)
    sites.sources["north-clinic"] = sites.sources.pop("north")
    with pytest.raises(InputError, match='seems to hold the data of client "north"'):
        sites.train()


def test_a_class_is_noticed_under_another_label_at_a_site_that_was_away(tmp_path):
    sites = Sites.of_tables(tmp_path)
    sites.train()
    sites.away = {"north"}
    sites.forget("continue", classes=["z"])
    assert findings(sites.out, 1)["partly-measured"]["clients"] == ["north"]
    sites.away = set()
    sites.edit("north", each(label=lambda row: row["label"].replace("z", "x")))
    with pytest.raises(InputError, match="fewer samples of the forgotten class"):
        sites.train()


def test_ids_that_pass_to_other_rows_are_warned_of(tmp_path):
    sites = after_request(tmp_path)
    sites.edit("north", lambda rows: renumbered(without_gone(rows)))
    sites.train(reporter=(reporter := Recorder()))
    assert "20 ids of forgotten samples are now on other samples" in reporter.warnings[0]
