"""Tests reading CSV and Parquet files: encodings, numbers, dates, gaps, and the errors."""

from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from clients.common.errors import InputError
from clients.data.readers import table
from clients.data.tables import table_file
from clients.protocol.data_settings import DataSettings

CLEAN = "age,income,label\n31,1234.5,café\n42,-0.25,tea\n"


def read(tmp_path, content, **data):
    file = tmp_path / "site.csv"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return table.read_table(file, DataSettings(**data))[:2]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace("\n", ",,\n"),
        "Patients, 2026\nlabel\n\n" + CLEAN.replace("\n42", "\n\n,,\n42"),
        "sep=;\nLabel ; Income ; AGE\ncafé;1.234,5;31\n tea ;−0,25;42",
        'age,income,label\n31,"1,234.5","café"\nage,income,label\n4.2e1,-.25,tea\n',
        'age, income, label\n31, "1,234.5", "café"\n42, -0.25, tea,,\n',
        ",age,income,label\n0,31,1234.5,café\n1,42,-0.25,tea\n",
    ],
)
def test_ordinary_files_read_like_the_clean_one(tmp_path, content):
    samples, columns = read(tmp_path, content)
    assert columns == ("age", "income")
    np.testing.assert_array_equal(samples.inputs(), [[31, 1234.5], [42, -0.25]])
    assert [samples.classes[label] for label in samples.labels] == ["café", "tea"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x;label\n2;a\n1.234;b\n", 'line 3, column "x": "1.234" could have a decimal mark'),
        ('x,label\n"1,234",a\n', "line 2.*could have a decimal mark"),
        ("x;label\n0,5;a\n0.5;b\n", "line 3.*decimal point, but .*line 2"),
        ("x,label\n1,a\n2,a\n1o,a\n", "line 4.*it is not a number"),
        ("x,label\n1,a\n2,a\nunknown,a\nunknown,a\nunknown,a\n", "line 4.*not a number"),
        ("x,label\n12%,a\n3%,a\n", "line 2.*not a number"),
        ('x,label,note\n1,a,"5 inch\n2,b,ok\n', "line 2: a quote is not closed"),
        ('x,label,note\n1,a,"5 inch\n2,b,ok\n3,a,"6 inch\n', "line 2: a quote is not closed"),
        ("x,label\n1,a\n2,NA\n", 'line 3: the label "NA" means that it is missing'),
        ("x,label\n1,a\n2,?\n", "line 3: the label .* is missing"),
        ("x,label\n1,0.37\n", "line 2: the label .* is a real number"),
        ("x,label\n1,low\n2,low.\n", 'line 3: is "low." the class "low"'),
        ("day,label\n15/03/55,a\n", "line 2.*set data.date-format"),
        ("x,label\n" + "1,a\n" * 9 + "lost,a\nlate,a\n", "line 11.*not a number"),
        ("x,y,label\nu,v,a\ny,x,label\n", "line 3: this is a header"),
        ("day,label\n01/02/2024,a\n", "line 2.*day or the month first"),
        ("day,label\n2024-01-02,a\n2024-01-03,a\n2024-13-40,a\n", "line 4.*no date"),
        ("0.5,1.5,0\n", 'names a column "label". Set .* data.columns'),
        ("x,label\n1e99,a\n", "line 2.*too large"),
        ("x,y,label\n1,2,a\n3,4", "line 3: 2 of 3 cells"),
        ("x,label\n1,5,a\n", "line 2: a cell lies under no column name"),
        ("x,label\n1,\n", "line 2: the label is empty"),
        ("x,label\n1,Yes\n2,yes\n", 'line 3: is "yes" the class "Yes"'),
        ("x,X,label\n1,2,a\n", 'line 1: two columns are named "x"'),
        ("x,class\n1,a\n", 'names a column "label" .found "class", "x".'),
        ("x,label\n", "no rows"),
        ("", "names a column"),
        (CLEAN.encode("cp1252"), "line 2: .*data.encoding"),
        (b"PK\x03\x04\0\0", "not text"),
    ],
)
def test_ambiguity_and_damage_name_the_file_and_line(tmp_path, content, message):
    with pytest.raises(InputError, match=f"(?s)site.csv.*{message}"):
        read(tmp_path, content)


@pytest.mark.parametrize(("decimal", "value"), [("point", 1.234), ("comma", 1234)])
def test_the_decimal_setting_settles_a_doubt(tmp_path, decimal, value):
    samples, _ = read(tmp_path, "x;label\n1.234;a\n", decimal=decimal)
    assert samples.inputs()[0, 0] == pytest.approx(value)


def test_samples_are_named_by_id_or_else_by_line(tmp_path):
    assert read(tmp_path, "ID,x,label\n007,1,a\n")[0].sample_names() == ["007"]
    assert read(tmp_path, "title\nx,label\n\n1,a\n")[0].sample_names() == ["4"]


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(table_file.MOST_BYTES + 1)
    with pytest.raises(InputError, match="limit of 256 MiB"):
        table.read_table(tmp_path / "big.csv", DataSettings())


def test_a_column_of_remarks_can_be_ignored(tmp_path):
    samples, columns = read(tmp_path, "x,Remarks,label\n1,checked,a\n", ignore_columns="remarks")
    assert (samples.inputs().tolist(), columns) == ([[1]], ("x",))


@pytest.mark.parametrize("label", ["猫", "€", "Ä", "µg", "½"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_one_rare_character_is_never_taken_for_another_encoding(tmp_path, label, encoding):
    content = "x,label\n" + "0.43,tea\n" * 30 + f"0.76,{label}\n"
    assert set(read(tmp_path, content.encode(encoding))[0].classes) == {"tea", label}


def test_a_row_of_several_lines_is_named_by_its_last(tmp_path):
    content = 'x,note,label\n1,"two\nlines",a\n\n2,,b,\n3,one,a\n'
    samples, _ = read(tmp_path, content, ignore_columns="note")
    assert (samples.sample_names(), samples.inputs().ravel().tolist()) == (
        ["3", "5", "6"],
        [1, 2, 3],
    )


@pytest.mark.parametrize("gap", ["", "?", "NA", "n/a", "NaN", "NULL", "None", "-", "#N/A", "-9.0"])
def test_missing_cells_in_their_usual_spellings(tmp_path, gap):
    samples, _ = read(tmp_path, f"x,label\n1.5,a\n{gap},b\n", missing="-9" if "9" in gap else ())
    np.testing.assert_array_equal(samples.inputs(), [[1.5], [np.nan]])


@pytest.mark.parametrize(
    ("cells", "data"),
    [
        (["2020-03-02", "2021-01-01T08:30:00"], {}),
        (["2.3.2020", "01.01.2021"], {}),
        (["2 Mar 2020", "01-Jan-2021"], {}),
        (['"March 2, 2020"', '"January 1, 2021"'], {}),
        (["03/02/20", "01/01/21"], {"date_format": "%m/%d/%y"}),
    ],
)
def test_dates_are_years_since_2000(tmp_path, cells, data):
    samples, _ = read(tmp_path, "day,label\n" + "".join(f"{cell},a\n" for cell in cells), **data)
    np.testing.assert_allclose(samples.inputs().ravel(), [7366 / 365.25, 7671 / 365.25], rtol=1e-6)


def test_no_header_truth_values_and_a_mapping_of_labels(tmp_path):
    data = {"columns": "x,Smoker,label", "label_map": "0=well,1=ill,2=ill"}
    samples, columns = read(tmp_path, "1;yes;0\n2;FALSE;2.0\n3;No;1\n", **data)
    assert (columns, samples.inputs().tolist()) == (("smoker", "x"), [[1, 1], [0, 2], [0, 3]])
    assert samples.counts() == {"ill": 2, "well": 1}


def test_parquet_reads_as_its_csv_does(tmp_path):
    columns = {"id": [7, 8], "x": [0.1, None], "ok": [True, False], "kind": ["a", None]}
    columns |= {"day": [date(2020, 3, 2), date(2021, 1, 1)], "label": [1, 0]}
    parquet.write_table(pa.table(columns), tmp_path / "site.parquet")
    ours = table.read_table(tmp_path / "site.parquet", DataSettings()).samples
    content = "id,x,ok,kind,day,label\n7,0.1,true,a,2020-03-02,1\n8,,false,,2021-01-01,0\n"
    theirs = read(tmp_path, content)[0]
    assert (ours.contents(), ours.sample_names()) == (theirs.contents(), ["7", "8"])


def test_all_that_is_wrong_comes_in_one_message_that_names_nobody(tmp_path):
    rows = [f"{n},{n},Person {chr(65 + n % 26)}{chr(97 + n // 26)},a" for n in range(60)]
    rows[3], rows[5], rows[9] = "Smith,1,A B,a", "1,2", "1,1e99,C D,"
    with pytest.raises(InputError) as refusal:
        read(tmp_path, "\n".join(["x,y,name,label", *rows]), ignore_columns="nam")
    message = str(refusal.value)
    for part in (
        'line 5, column "x"',
        "line 7: 2 of 4",
        "line 11: the label",
        "like names or free",
    ):
        assert part in message
    assert 'Did you mean "name"' in message
    assert "Smith" not in message
    assert "Person" not in message


def test_a_date_that_defies_the_given_format_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 3"):
        read(tmp_path, "day,label\n01/02/2024,a\n05/13/2024,a\n", date_format="%d/%m/%Y")


def test_typed_numbers_have_no_decimal_style(tmp_path):
    columns = {"x": [1.234, -9.0], "y": [Decimal("1.250")] * 2, "z": ["yes ", " "], "label": [0, 1]}
    parquet.write_table(pa.table(columns), tmp_path / "site.parquet")
    found = table.read_table(tmp_path / "site.parquet", DataSettings(decimal="comma", missing="-9"))
    np.testing.assert_allclose(found.samples.inputs(), [[1.234, 1.25, 1], [np.nan, 1.25, np.nan]])


def test_a_category_is_the_same_however_a_site_writes_it(tmp_path):
    content = "x,label\nyes,a\n1.0,a\n07,a\n7,a\nNot Recorded,a\n"
    values = read(tmp_path, content, categories="x", missing="not recorded")[0].inputs().ravel()
    assert (values[0] == values[1] != values[2] == values[3], np.isnan(values[4])) == (True, True)
