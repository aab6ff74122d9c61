"""Tables with odd labels, odd cells or a great size."""

import time
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest

import fugas_app
from clients.common.errors import InputError
from clients.data.readers import sources
from clients.data.readers.sources import open_partition
from clients.data.tables import table_file
from clients.protocol.data_settings import DataSettings
from tests.saved_tables import saved, site, write


def test_rows_with_no_target_can_be_left_out_and_the_rest_keep_their_lines(tmp_path):
    (file := tmp_path / "a.csv").write_text("x,label\n1,1\n2,\n3,NA\n4,0\n")
    for task in ("regression", "classification"):
        with pytest.raises(InputError, match=r"line 3.*data\.drop-unlabelled"):
            site(file, task=task)
        read = site(file, task=task, drop_unlabelled=True)
        assert (read.train.sample_names(), read.train.inputs().tolist()) == (["2", "5"], [[1], [4]])
        assert read.table.read().lines.tolist() == [2, 5]


@pytest.mark.parametrize("data", [{}, {"label_column": "a,b"}])
def test_several_labels_are_pointed_to_a_torch_data_set(tmp_path, data):
    file = saved(tmp_path, "jsonl", {"a": [0], "b": [1], "label": [["x", "y"]]})
    with pytest.raises(InputError, match="torch Dataset"):
        site(file, **data)


def test_a_column_that_varies_past_a_models_digits_is_named(tmp_path):
    rows = {"clock": 1_750_000_000 + np.arange(40), "year": 2000, "label": np.arange(40) % 2}
    (caution,) = site(saved(tmp_path, "csv", rows)).cautions
    assert '"clock"' in caution


def test_two_spellings_of_a_category_are_warned_of_but_not_quoted(tmp_path):
    rows = {"kind": ["flat", "flat.", "house"], "label": [0, 1, 0]}
    (caution,) = site(saved(tmp_path, "csv", rows)).cautions
    assert ('"kind"' in caution, "flat" in caution) == (True, False)


def test_a_long_cell_does_not_hide_the_header(tmp_path):
    file = saved(tmp_path, "csv", {"text": ["a, " * 70_000 + "b", "c"], "label": [0, 1]})
    assert len(site(file, text_column="text").train.inputs()[0]["text"]) == 210_001


@pytest.mark.parametrize("cell", ["CQ1048576", "XFD1048576", "B900000"])
def test_a_stray_cell_far_out_is_refused_at_once_by_its_name(tmp_path, cell):
    import openpyxl

    book = openpyxl.load_workbook(file := saved(tmp_path, "xlsx", {"x": [1, 2], "label": [0, 1]}))
    book.active[cell].number_format = "0.00"
    book.save(file)
    assert len(site(file).train) == 2
    book.active[cell] = "note"
    book.save(file)
    start = time.process_time()
    with pytest.raises(InputError, match=cell):
        site(file)
    assert time.process_time() - start < 1


def test_a_workbook_that_unpacks_past_the_limit_is_not_opened(tmp_path):
    with zipfile.ZipFile(file := saved(tmp_path, "xlsx", {"x": [1], "label": [0]}), "a") as book:
        book.writestr("xl/sharedStrings.xml", "")
        book.getinfo("xl/sharedStrings.xml").file_size = 2 << 30
    with pytest.raises(InputError, match="limit"):
        site(file)


def test_a_folder_of_sites_is_listed_once_for_all_of_them(tmp_path, monkeypatch):
    write(tmp_path, {f"{n}.csv": f"x,label\n{n},0\n" for n in range(20)})
    listings, iterdir = [], type(tmp_path).iterdir
    monkeypatch.setattr(type(tmp_path), "iterdir", lambda p: listings.append(p) or iterdir(p))
    data = DataSettings(path=str(tmp_path), holdout=1e-9)
    open_partition(data, 0, 20, 0)
    listings.clear()
    assert [open_partition(data, n, 20, 0).client for n in range(20)] == list(map(str, range(20)))
    assert not listings
    sources.close_sources()


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_a_file_that_unpacks_past_the_limit_is_not_unpacked_whole(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(table_file, "MOST_BYTES", 1 << 20)
    with pd.io.common.get_handle(
        file := tmp_path / f"a.csv.{suffix}", "w", compression="infer"
    ) as opened:
        opened.handle.write("a" * (24 << 20))
    tracemalloc.start()
    with pytest.raises(InputError, match="limit"):
        site(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 << 20


def test_a_table_of_many_columns_is_refused_for_an_exact_head_in_the_handshake(tmp_path):
    columns = dict.fromkeys(map(str, range(4100)), range(8)) | {"label": [0, 1] * 4}
    values = {"data.path": saved(tmp_path, "csv", columns), "train.mode": "exact", "clients": 2}
    with pytest.raises(InputError, match="4,100 columns"):
        fugas_app.train(None, values, tmp_path / "run")
