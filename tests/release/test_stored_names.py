"""A stored run means the same rows by the same names, even where a new run would read otherwise."""

import json
import shutil

import pytest

from tests.sites import watching
from tests.support import ROOT, command, forget, run


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/format_2_tables", tmp_path, dirs_exist_ok=True)
    for file in tmp_path.glob("*/manifest.*"):
        file.write_text(file.read_text().replace("/srv/fugas", str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(("kind", "shift"), [("csv", -1), ("parquet", 1)])
def test_old_names_stay_out_and_new_ones_go_by_the_same_rule(stored, capsys, kind, shift):
    out, names = stored / kind, json.loads((stored / "names.json").read_text())[kind]
    listed = command(capsys, "inspect", out, "--client", "a", "--names", "--json")[1]
    assert json.loads(listed)["names"] == names
    # The row that the quote joined is named by its last line.
    serials = {name: 20 if (kind, name) == ("csv", "24") else int(name) + shift for name in names}
    assert {"7", "8", "9"} & serials.keys()
    further = next(name for name in names if int(name) > 9)
    header = command(capsys, "inspect", out, "--client", "a", "--names")[1].split()[0]
    (stored / f"{kind}-sites/further.txt").write_text(f"{header}\n{further}")
    trained = set()
    with watching(lambda batch, _, task: task.part == "forget" or trained.update(batch)):
        forget(out, lists={"a": "further.txt"}, method="retrain")
    staying = {serial for name, serial in serials.items() if name not in ("7", "8", "9", further)}
    assert {serial for serial in trained if serial < 100} == staying
    assert max(trained) < 200


def test_a_new_run_reads_the_same_files_by_the_new_rules(stored, capsys):
    status, _, errors = command(capsys, "inspect", "csv-sites", "--set=data.ignore-columns=note")
    assert (status, "a quote joins 4 lines" in errors) == (2, True)
    values = {"data.path": "parquet-sites", "clients": 2, "train.rounds": 1, "train.rate": 0.001}
    run("train", stored / "new", values)
    output = command(capsys, "forget", stored / "new", "--samples=a=list.txt", "--dry-run")[1]
    assert 'row 6: id="7"' in output
