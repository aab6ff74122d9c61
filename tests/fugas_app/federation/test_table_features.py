"""Tests how sites with untidy tables agree on their features, and then train and forget."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from clients import build_model, prepare_rows
from clients.common.errors import InputError
from clients.data.readers.sources import open_site
from clients.protocol.data_settings import DataSettings
from fugas_app.cli import export
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import PhaseFolder
from tests.grids import DeployedGrid
from tests.hospitals import Hospitals
from tests.sites import write_rows
from tests.support import current_model, forget, run, snapshot
from tests.user_model_runs import LEAN, settings_for, trained_accuracy


def test_a_test_table_without_labels_is_passed_over_and_one_with_dotted_labels_refused(tmp_path):
    write_rows(tmp_path / "train.csv", [{"x": n / 4, "label": "ab"[n % 2]} for n in range(40)])
    write_rows(tmp_path / "test.csv", [{"x": 1}])
    site = open_site(str(tmp_path), "c", DataSettings())
    assert (site.holds_out, site.cautions) == (
        True,
        ("test.csv has no labels, so it is not used.",),
    )
    write_rows(tmp_path / "test.csv", [{"x": 1, "label": "a."}])
    with pytest.raises(InputError, match=r'is the label "a\." the class "a"'):
        open_site(str(tmp_path), "c", DataSettings())


def patients(seed, **changes):
    """A patient is ill if the ward is "north wing", or if the dose is missing."""
    rng = np.random.default_rng(seed)
    rows = [
        {"id": f"p{n}", "ward": rng.choice(["north wing", "south wing", "east wing"])}
        | {"dose": rng.choice(["?", "120", "80.5", "95"]), "smoker": rng.choice(["yes", "no"])}
        | {"seen": f"2024-0{1 + n % 9}-15"}
        for n in range(150)
    ]
    ill = (row["ward"] == "north wing" or row["dose"] == "?" for row in rows)
    return [row | {"label": int(label)} | changes for row, label in zip(rows, ill, strict=True)]


def test_untidy_tables_train_forget_and_export_and_no_category_reaches_the_server(tmp_path):
    sites, out, said = tmp_path / "sites", tmp_path / "run", []
    write_rows(sites / "a.csv", [*patients(0), patients(0, ward="Dr Rare's room", id="q")[0]])
    write_rows(sites / "b.csv", patients(1, smoker=""))
    write_rows(sites / "c.csv", patients(2, smoker="0"))
    (sites / "list.txt").write_text("q\np1")

    def grid():
        def listen(config, message, reply):
            said.append(str([dict(record) for record in reply.content.config_records.values()]))
            return reply

        return DeployedGrid(
            [{"client-id": c, "data": str(sites / f"{c}.csv")} for c in "abc"], meddle=listen
        )

    run("train", out, LEAN | {"train.rate": 0.01}, grid())
    forget(out, lists={"a": "list.txt"}, grid=grid())
    export.export(out, file := tmp_path / "model.safetensors")
    everything = "".join(said).encode() + b"".join(snapshot(out).values())
    assert b"wing" not in everything
    assert b"Rare" not in everything
    new = patients(3)
    inputs = torch.from_numpy(
        prepare_rows(file, [row | {"ward": row["ward"].title()} for row in new])
    )
    model = build_model("mlp", inputs.shape[1:], 2)
    model.load_state_dict(load_file(file))
    assert np.mean(model(inputs).argmax(1).numpy() == [row["label"] for row in new]) > 0.97
    assert [f.kind for f in load_manifest(out).form.features] == [
        "number",
        "date",
        "number",
        "category",
    ]


@pytest.mark.parametrize("column", ["RecordId", "Unnamed: 0", "patient_id"])
def test_a_column_of_ids_is_warned_of_or_names_the_rows(tmp_path, column):
    write_rows(
        file := tmp_path / "a.csv", [{column: n, "x": n % 2, "label": n % 2} for n in range(60)]
    )
    assert "like an id" in trained_accuracy(tmp_path / "run", settings_for("auto", file))[1][0]
    site = open_site(str(file), "c", DataSettings(id_column=column))
    assert (site.columns, site.train.has_ids, site.cautions) == (("x",), True, ())


@pytest.mark.parametrize(("first", "step"), [(0, 1), (31_000, 977), (1_750_000_000, 60)])
def test_a_column_is_never_called_an_id_for_its_values(tmp_path, first, step):
    rows = [{"mileage": first + n * step, "label": n % 2} for n in range(60)]
    write_rows(file := tmp_path / "a.csv", rows)
    site = open_site(str(file), "c", DataSettings())
    assert (site.columns, site.train.has_ids, site.cautions) == (("mileage",), False, ())


def test_a_column_to_ignore_must_exist_at_some_site_and_kinds_must_agree(tmp_path):
    write_rows(tmp_path / "sites/a.csv", patients(0, remark="none"))
    write_rows(tmp_path / "sites/b.csv", patients(1))
    values = settings_for("auto", tmp_path / "sites") | {"clients": 2, "train.rounds": 1}
    run("train", tmp_path / "one", values | {"data.ignore-columns": "remark"})
    with pytest.raises(
        InputError, match=r'no site has a column "smokr" to ignore\. Did you mean "smoker"'
    ):
        run("train", tmp_path / "two", values | {"data.ignore-columns": "remark,smokr"})
    write_rows(tmp_path / "sites/b.csv", patients(1, ward="3"))
    with pytest.raises(InputError, match='"ward" is a category in client "a" and a number in'):
        run("train", tmp_path / "three", values | {"data.ignore-columns": "remark"})


def test_a_new_rows_numbers_are_never_read_in_the_files_decimal_style(tmp_path):
    write_rows(file := tmp_path / "a.csv", [{"x": f"{n},5", "label": n % 2} for n in range(40)])
    run(
        "train",
        tmp_path / "run",
        settings_for("auto", file) | {"data.decimal": "comma", "train.rounds": 1},
    )
    rows = [{"x": 1.234}, {"x": "1.220"}, {"x": 1.5}]
    assert prepare_rows(current_model(tmp_path / "run"), rows).ravel() == pytest.approx(
        [1.234, 1220, 1.5]
    )


def test_a_sites_broken_table_leaves_no_cell_in_the_folder_and_a_late_site_is_read_as_agreed(
    tmp_path,
):
    sites, out = tmp_path / "sites", tmp_path / "run"
    for seed, site in enumerate("abcd"):
        write_rows(sites / f"{site}.csv", patients(seed))
    values = settings_for("auto", sites) | {"clients": 4, "train.rounds": 1}
    run("train", out, values)
    write_rows(sites / "a.csv", [*patients(0), patients(0, dose="Jane b.1961")[0]])
    (sites / "b.csv").write_text("Jane,HIV\n")
    write_rows(sites / "e.csv", patients(5, ward="3"))
    run("train", out, values | {"clients": 5, "train.rounds": 2})
    assert PhaseFolder(out / "training-2").rows()[0]["missing"].keys() == {"a", "b"}
    assert not any(b"Jane" in file.read_bytes() for file in out.rglob("*") if file.is_file())


def test_a_run_can_change_whether_it_shares_ids_until_a_person_is_recorded(tmp_path, capsys):
    hospitals = Hospitals(tmp_path, capsys)
    for shares in ("false", "true", "false", "true"):
        assert hospitals.train(f"--set=data.shared-ids={shares}") == 0
        assert hospitals.manifest().settings.data.shared_ids == (shares == "true")
    assert hospitals.forget("--person", "north=P-1") == 0, hospitals.said
    assert hospitals.train("--set=data.shared-ids=false") == 2
    assert "data.shared-ids" in hospitals.said
