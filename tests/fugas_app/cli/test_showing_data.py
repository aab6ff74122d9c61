"""Tests what inspect, train and the dry run show of a site's data, and data.client-column."""

import json

import numpy as np
import pytest

from clients.common.errors import InputError
from clients.data.readers.folders import site_entries
from clients.data.readers.sources import open_site
from clients.protocol.data_settings import DataSettings
from tests.sites import LEAN, Sites, rows_from, watching, write_rows
from tests.support import Recorder, command, forget, run, snapshot


def members(first):
    return [{"MemberId": int(row.pop("id")) + 1} | row for row in rows_from(first, 40)]


def test_inspect_shows_the_roles_and_the_first_rows_as_read(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("Who,note,y,said\n" + "p1,x,0,très bien\np2,x,1,no\n" * 9)
    keys = ("id-column=who", "label-column=y", "text-column=said", "holdout=0.01")
    _, output, _ = command(
        capsys, "inspect", tmp_path / "a.csv", *(f"--set=data.{k}" for k in keys)
    )
    for part in ('Id: "who"', 'Label: "y"', 'Text: "said"', 'Not used: "note"'):
        assert part in output
    assert 'line 2: Who="p1" y="0" said="très bien"' in output


def test_inspect_shows_the_range_of_the_pixels(tmp_path, capsys):
    images = np.arange(40, 200, dtype=np.uint8).reshape(10, 4, 4)
    np.savez(tmp_path / "a.npz", x_train=images, y_train=[0, 1] * 5, x_test=images, y_test=[0] * 10)
    assert "as read: 40 to 199" in command(capsys, "inspect", tmp_path / "a.npz")[1]


def test_train_repeats_the_warnings_and_the_dry_run_shows_the_rows(tmp_path, capsys):
    sites, out = tmp_path / "sites", tmp_path / "run"
    write_rows(sites / "a.csv", members(0))
    write_rows(sites / "b.csv", members(100))
    (sites / "withdrawn.csv").write_text("MemberId\n7\n")
    values = LEAN | {"data.path": str(sites), "clients": 2}
    run("train", out, values, reporter=(reporter := Recorder()))
    inspected = json.loads(command(capsys, "inspect", sites, "--json")[1])["sites"]
    warnings = [warning for site in inspected for warning in site["warnings"]]
    assert any('"memberid" is named like an id' in warning for warning in warnings)
    assert all(warning in "".join(reporter.warnings) for warning in warnings)

    before = snapshot(out)
    _, output, _ = command(capsys, "forget", out, "--samples=a=withdrawn.csv", "--dry-run")
    assert 'names 1 samples by the column "memberid"' in output
    assert 'line 8: MemberId="7"' in output
    (sites / "list.txt").write_text("7\n")
    asked = ("forget", out, "--samples=a=list.txt")
    status, _, errors = command(capsys, *asked, "--in-process")
    assert (status, "data.id-column" in errors, snapshot(out)) == (2, True, before)
    _, output, _ = command(capsys, *asked, "--dry-run", "--set=data.id-column=MemberId")
    assert 'line 8: MemberId="7"' in output

    write_rows(sites / "withdrawn.csv", members(0)[:9])
    status, _, errors = command(capsys, "forget", out, "--samples=a=withdrawn.csv", "--dry-run")
    assert (status, "also read as a client's data" in errors) == (2, True)


def study(file, sites=("north", "south", "west")):
    rows = [row | {"Site": sites[n // 3 % len(sites)]} for n, row in enumerate(rows_from(0, 180))]
    write_rows(file, rows)
    return {site: {int(row["a"]) for row in rows if row["Site"] == site} for site in sites}


def test_one_table_is_split_by_its_client_column_and_forgets_a_site_and_a_row(tmp_path):
    serials, out = study(tmp_path / "study.csv"), tmp_path / "run"
    values = {"data.path": str(tmp_path / "study.csv"), "data.client-column": "site", "clients": 3}
    trained, rebuilt = set(), set()
    with watching(lambda batch, *_: trained.update(batch)):
        run("train", out, LEAN | values)
    assert all(trained & own for own in serials.values())
    leaver = min(trained & serials["south"])
    (tmp_path / "list.txt").write_text(f"{leaver:05}")
    with pytest.raises(InputError, match="has no sample"):
        forget(out, lists={"west": "list.txt"})
    with watching(lambda batch, _, task: task.part == "forget" or rebuilt.update(batch)):
        forget(out, clients=["north"], lists={"south": "list.txt"}, method="retrain")
    assert rebuilt == trained - serials["north"] - {leaver}


def test_a_real_node_takes_only_its_own_rows_of_a_shared_table(tmp_path):
    serials = study(file := tmp_path / "study.csv")
    sites = Sites(tmp_path, {"north": file, "west": file}, {"data.client-column": "Site"})
    sites.train()
    assert sites.trained & serials["west"]
    assert not sites.trained & serials["south"]
    with pytest.raises(InputError, match='no row with "east"'):
        open_site(str(file), "east", DataSettings(client_column="site"))


def test_the_client_column_splits_texts_and_a_test_table_too(tmp_path):
    rows = [{"site": n % 2 + 1.0, "text": f"t{n}", "label": n % 3} for n in range(6)]
    write_rows(tmp_path / "train.csv", rows)
    write_rows(tmp_path / "test.csv", rows[:2])
    data = DataSettings(path=str(tmp_path), client_column="site", text_column="text")
    assert list(site_entries(data)) == ["1", "2"]
    site = open_site(str(tmp_path), "2", data)
    said = [[item["text"] for item in part.inputs()] for part in (site.train, site.test)]
    assert (said, site.train.sample_names()) == ([["t1", "t3", "t5"], ["t1"]], ["3", "5", "7"])


@pytest.mark.parametrize(
    ("sites", "cause"),
    [(("north", ""), "line 5.*names no client"), (("north", "North"), 'is "North" the client')],
)
def test_a_row_with_no_client_or_a_misspelt_one_is_refused(tmp_path, sites, cause):
    study(tmp_path / "study.csv", sites)
    with pytest.raises(InputError, match=cause):
        site_entries(DataSettings(path=str(tmp_path / "study.csv"), client_column="site"))
