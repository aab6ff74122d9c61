"""Tests the formats, encodings, quotes and labels with which tables come."""

import gzip
import json
from datetime import datetime

import numpy as np
import pandas as pd
import pytest

from clients.common.errors import InputError
from clients.common.text import EncodingError
from clients.data.readers.folders import site_entries
from clients.data.readers.sources import folder_cautions, open_site
from clients.data.readers.table import read_table
from clients.data.tables import table_file
from clients.protocol.data_settings import DataSettings

FRAME = pd.DataFrame(
    {
        "id": ["007", "008", "p9"],
        "dose": [1.234, None, -0.5],
        "ward": ["süd", "nord", None],
        "seen": [datetime(2020, 3, 2), datetime(2021, 1, 1), datetime(2021, 1, 2)],
        "ok": [True, False, True],
        "label": [1, 0, 1],
    }
)


def save(frame, file):
    file.parent.mkdir(exist_ok=True)
    if ".json" in file.name:
        frame.to_json(file, orient="records", lines=".jsonl" in file.name, date_format="iso")
    elif file.suffix == ".xlsx":
        frame.to_excel(file, index=False)
    elif file.suffix == ".parquet":
        frame.to_parquet(file)
    else:
        frame.to_csv(file, index=False)
    return file


def read(tmp_path, content, name="site.csv", **data):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(tmp_path / name, DataSettings(**data))


def texts_in(table):
    return [item["text"] for item in table.samples.inputs()]


@pytest.mark.parametrize(
    "suffix", ["jsonl", "json", "jsonl.gz", "xlsx", "csv.bz2", "csv.gz", "csv.xz", "csv.zip", "txt"]
)
def test_every_format_reads_as_its_csv_does(tmp_path, suffix):
    ours, plain = (
        read_table(save(FRAME, tmp_path / f"a.{kind}"), DataSettings()) for kind in (suffix, "csv")
    )
    assert ours.samples.sample_names() == ["007", "008", "p9"]
    assert (ours.columns, ours.samples.labels.tolist()) == (plain.columns, [1, 0, 1])
    np.testing.assert_array_equal(ours.samples.inputs(), plain.samples.inputs())


@pytest.mark.parametrize("suffix", ["jsonl", "xlsx"])
def test_typed_numbers_are_right_in_a_run_with_decimal_commas(tmp_path, suffix):
    file = save(FRAME[["dose", "label"]], tmp_path / f"a.{suffix}")
    assert read_table(file, DataSettings(decimal="comma")).samples.inputs()[0, 0] == np.float32(
        1.234
    )


def test_json_lines_keep_long_ids_and_count_blank_lines(tmp_path):
    rows = '{"id": 9007199254740993, "x": 1, "label": 0}\n\n{"id": null, "x": 2, "label": 1}\n'
    assert read(tmp_path, rows, "a.jsonl").samples.sample_names() == ["9007199254740993", ""]
    assert read(tmp_path, rows.replace("id", "y"), "a.jsonl").samples.sample_names() == ["1", "3"]
    with pytest.raises(InputError, match="line 4: this is not JSON"):
        read(tmp_path, rows + '{"x": \n', "a.jsonl")


def test_a_workbooks_one_table_is_found_and_its_rows_have_excels_numbers(tmp_path):
    def write(*sheets):
        with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
            pd.DataFrame({"About": ["Doses in mg"]}).to_excel(book, sheet_name="Notes")
            for sheet in sheets:
                FRAME[["dose", "label"]].to_excel(book, sheet_name=sheet, startrow=2, index=False)
        return tmp_path / "a.xlsx"

    assert read_table(write("May"), DataSettings()).samples.sample_names() == ["4", "5", "6"]
    with pytest.raises(InputError, match='each of the sheets "June", "May"'):
        read_table(write("May", "June"), DataSettings())


@pytest.mark.parametrize(
    ("name", "cause"), [("a.xlsx", "damaged"), ("a.csv.gz", "cannot unpack"), ("a.jsonl", "JSON")]
)
def test_a_damaged_file_is_named(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, "x,label\n1,a\n", name)


def test_a_compressed_table_has_the_limit_of_a_plain_one(tmp_path, monkeypatch):
    monkeypatch.setattr(table_file, "MOST_BYTES", 1 << 20)
    with pytest.raises(InputError, match="unpacks to more than the limit of 1 MiB"):
        read(tmp_path, gzip.compress(b"x,label\n" + b"1,a\n" * 300_000), "a.csv.gz")


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_label_of_lists_and_a_text_with_a_nul_are_refused(tmp_path, suffix):
    file = save(pd.DataFrame({"x": [1, 2], "label": [[0], [0, 1]]}), tmp_path / f"a.{suffix}")
    with pytest.raises(InputError, match='column "label": its cells are lists'):
        read_table(file, DataSettings())
    save(pd.DataFrame({"text": ["a\0b", "c"], "label": [0, 1]}), file)
    with pytest.raises(InputError, match=r'column "text", .*NUL'):
        read_table(file, DataSettings(text_column="text"))


def test_a_file_that_is_not_unicode_is_refused_until_its_encoding_is_set(tmp_path):
    content = "label,text\n1,汤很好喝\n"
    with pytest.raises(EncodingError, match=r"line 2: .*data\.encoding"):
        read(tmp_path, content.encode("gbk"), text_column="text")
    for encoding in ("gbk", "utf-16-le"):
        told = read(tmp_path, content.encode(encoding), text_column="text", encoding=encoding)
        assert (texts_in(told), told.cautions) == (["汤很好喝"], ())


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_goes_on_reading_windows_1252_and_warns(tmp_path, version):
    content = "label,text\n1,crème\n".encode("cp1252")
    table = read(tmp_path, content, text_column="text", reader_version=version)
    (caution,) = table.cautions
    assert (texts_in(table), "line 2" in caution, str(tmp_path) in caution) == (
        ["crème"],
        True,
        False,
    )


def test_a_bad_byte_and_a_nul_are_found_by_line(tmp_path):
    content = "label,text\r\n0,crème\r\n1,ok\r\n".encode()
    for encoding in (None, "utf-8"):
        with pytest.raises(EncodingError, match=r'line 4: .* encoding "utf-8"'):
            read(tmp_path, content + b"0,\xe9", text_column="text", encoding=encoding)
    with pytest.raises(EncodingError, match="line 4: "):
        read(tmp_path, content.decode().encode("utf-16") + b"0", text_column="text")
    with pytest.raises(InputError, match="line 4: a NUL"):
        read(tmp_path, content + b"0,a\0", text_column="text")


@pytest.mark.parametrize("separator", ["\t", ","])
def test_a_quote_that_swallows_rows_is_refused_until_the_quoting_is_set(tmp_path, separator):
    said = ["fine", '"Never', "good", 'cut to 12"', '"Fine" they say']
    content = "label\ttext\n" + "".join(f"{n % 2}\t{text}\n" for n, text in enumerate(said))
    content = content.replace("\t", separator)
    with pytest.raises(InputError, match=r"line 3: a quote joins 3 lines.*data\.quoting"):
        read(tmp_path, content, text_column="text")
    assert texts_in(read(tmp_path, content, text_column="text", quoting="none")) == said
    assert len(read(tmp_path, content, text_column="text", quoting="double").samples) == 3


def test_dropped_quotes_are_warned_of_and_prose_of_several_lines_is_not(tmp_path):
    dropped = read(tmp_path, 'label\ttext\n0\t"Fine" they say\n', text_column="text")
    assert "line 2: a cell goes on after its closing quote" in dropped.cautions[0]
    prose = read(tmp_path, 'label,text\n0,"Hi, you\nwell, ""no"""\n', text_column="text")
    assert (texts_in(prose), prose.cautions) == (['Hi, you\nwell, "no"'], ())


@pytest.mark.parametrize("name", ["a.tsv", "a.txt", "a.data"])
@pytest.mark.parametrize("said", [["so", "one, two, three"], ["yes, well", "no, never"]])
def test_with_no_header_commas_in_prose_separate_nothing(tmp_path, name, said):
    content = "".join(f"{n}\t{text}\n" for n, text in enumerate(said))
    assert texts_in(read(tmp_path, content, name, columns="label,text", text_column="text")) == said


@pytest.mark.parametrize(("setting", "mark"), [("space", " "), (":", ":"), ("tab", "\t")])
def test_the_separator_can_be_set(tmp_path, setting, mark):
    table = read(tmp_path, "x_y_label\n1_2,5_a\n".replace("_", mark), separator=setting)
    assert table.samples.inputs().tolist() == [[1, 2.5]]


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ('"x","label"\n"Ann",0.5,0\n"Bo",1.5,1\n', ["Ann", "Bo"]),
        ("x\tlabel\n1\t0.5\t0\n2\t1.5\t1\n", ["1", "2"]),
    ],
)
def test_the_row_names_of_r(tmp_path, content, names):
    samples = read(tmp_path, content).samples
    assert (samples.sample_names(), samples.inputs().tolist()) == (names, [[0.5], [1.5]])


def test_a_last_column_with_no_name_is_not_taken_for_row_names(tmp_path):
    with pytest.raises(InputError, match="under no column name"):
        read(tmp_path, "id,x,label\n1,0.5,a,seen\n2,1.5,b,new\n")


def test_a_misspelt_id_column_is_not_replaced_by_the_index(tmp_path):
    with pytest.raises(InputError, match=r'no column "membr" for data\.id-column'):
        read(tmp_path, ",member,x,label\n0,5,1,a\n", id_column="membr")


def test_none_and_a_minus_can_be_values(tmp_path):
    content = "allergy,test,label\nNone,-,a\n,,a\nNuts,+,b\n"
    usual = read(tmp_path, content)
    assert np.isnan(usual.samples.inputs()).sum() == 4
    assert ["data.not-missing" in caution for caution in usual.cautions] == [True, True]
    told = read(tmp_path, content, not_missing="None,-")
    assert (np.isnan(told.samples.inputs()).sum(axis=1).tolist(), told.cautions) == ([0, 2, 0], ())


def test_a_label_with_an_equals_sign_can_be_mapped(tmp_path):
    content = "x,label\n1,<=5.\n2,>5.\n3,=5\n"
    table = read(tmp_path, content, label_map="<=5.=<=5,>5.=high,=5=<=5")
    assert table.samples.counts() == {"<=5": 2, "high": 1}


def test_labels_as_numpy_saves_them_are_whole_numbers(tmp_path):
    content = "x,label\n1,0.000000000000000000e+00\n2,1.2E+01\n"
    assert read(tmp_path, content).samples.classes == ("0", "12")


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("1,well\n2,ｗｅｌｌ", "Use one spelling"),
        ("1,well\n2,well\u200b", "Use one spelling"),
        ("1,3.7e-01", "is a real number"),
        ("1.5-,a\n2.5-,a\n3,b", "it is not a number"),
    ],
)
def test_odd_spellings_make_no_class_and_no_category(tmp_path, rows, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, f"x,label\n{rows}\n")


def test_counts_of_days_and_empty_texts_are_warned_of(tmp_path):
    days = "id,seen,label\n" + "".join(f"{n},{45300 + 7 * n},a\n" for n in range(12))
    assert "count of days" in read(tmp_path, days).cautions[0]
    said = read(tmp_path, "label,text\n0,ok\n1,\n", text_column="text")
    assert "no text, first line 3" in said.cautions[0]


def labelled(tmp_path, labels, **data):
    frame = pd.DataFrame({"x": np.arange(len(labels)) / 4, "label": labels})
    return open_site(str(save(frame, tmp_path / "a.csv")), "a", DataSettings(**data))


@pytest.mark.parametrize(
    ("labels", "likeness"),
    [
        ([1000 + 977 * n for n in range(30)], "a quantity to predict"),
        (list(range(300)), "a quantity to predict"),
        ([f"case {n}" for n in range(300)], "an id, or free text"),
        (["a|b", "b|c"] * 9, "a list of several labels"),
        (["a", "b", "a; b"] * 9, "a list of several labels"),
        (["['a']", "['a', 'b']"] * 9, "a list of several labels"),
    ],
)
def test_labels_that_are_no_classes_are_refused_unless_listed(tmp_path, labels, likeness):
    with pytest.raises(InputError, match=f"looks like {likeness}"):
        labelled(tmp_path, labels)
    classes = sorted(set(map(str, labels)))
    assert len(labelled(tmp_path, labels, classes=classes).train.classes) == len(classes)


def test_many_real_classes_pass_and_ages_are_warned_of(tmp_path):
    assert not labelled(tmp_path, [n % 100 for n in range(150)]).cautions
    assert not labelled(tmp_path, ["Cancer, lung", "Cancer, skin", "Cancer"] * 9).cautions
    assert '"#DIV/0!" is taken' in labelled(tmp_path, [0, 1] * 9 + ["#DIV/0!"]).cautions[0]
    assert "like a quantity" in labelled(tmp_path, [18 + n % 60 for n in range(300)]).cautions[0]


@pytest.mark.parametrize(
    "listed", ["7\n12\n", "id\n7\n", "007,withdrew\n", "Patient ID;why\n7;x\n"]
)
def test_a_list_among_the_sites_or_beside_a_sites_table_is_no_data(tmp_path, listed):
    save(FRAME, tmp_path / "a.csv")
    (tmp_path / "withdrawn.csv").write_text(listed)
    assert open_site(str(tmp_path), "a", DataSettings()).table.path.name == "a.csv"
    save(FRAME, tmp_path / "b.csv")
    data = DataSettings(path=str(tmp_path))
    assert list(site_entries(data)) == ["a", "b"]
    assert '"withdrawn.csv"' in folder_cautions(data)[0]


def test_sites_may_differ_in_format_and_one_with_a_misnamed_label_stays_a_site(tmp_path):
    for name in ("a.csv", "a.xlsx", "b.xlsx", "c.jsonl.gz", "d.parquet"):
        save(FRAME, tmp_path / name)
    save(FRAME.rename(columns={"label": "class"}), tmp_path / "e.csv")
    save(pd.DataFrame({"column": ["dose"], "unit": ["mg"]}), tmp_path / "codebook.xlsx")
    (tmp_path / "info.json").write_text(json.dumps({"label": "notes"}))
    found = site_entries(DataSettings(path=str(tmp_path))).values()
    assert [f.name for f in found] == ["a.csv", "b.xlsx", "c.jsonl.gz", "d.parquet", "e.csv"]


def test_compressed_parts_are_a_training_and_a_test_table(tmp_path):
    save(FRAME, tmp_path / "train.csv.gz")
    save(FRAME[:2], tmp_path / "test.csv.gz")
    site = open_site(str(tmp_path), "a", DataSettings())
    assert (len(site.train), len(site.test)) == (3, 2)
    assert not site_entries(DataSettings(path=str(tmp_path)))
