import numpy as np
import pytest

from clients.common.errors import InputError
from clients.data import table
from clients.protocol.setup import DataSettings

CLEAN = "age,income,label\n31,1234.5,café\n42,-0.25,tea\n"


def read(tmp_path, content, **data):
    file = tmp_path / "site.csv"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return table.read_table(file, DataSettings(**data))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace("\n", ",,\n"),
        "Patients, 2026\nlabel\n\n" + CLEAN.replace("\n42", "\n\n,,\n42"),
        "sep=;\nLabel ; Income ; AGE\ncafé;1.234,5;31\n tea ;−0,25;42",
        'age,income,label\n31,"1,234.5","café"\nage,income,label\n4.2e1,-.25,tea\n',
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
        ("x,y,label\n1,,a\n", 'line 2, column "y": the cell is empty'),
        ("x,label\nNaN,a\n", 'line 2.*"NaN" is not a number'),
        ("x,label\n1e99,a\n", "line 2.*too large"),
        ("x,y,label\n1,2,a\n3,4", "line 3: 2 of 3 cells"),
        ("x,label\n1,5,a\n", "line 2: a cell lies under no column name"),
        ("x,label\n1,\n", "line 2: the label is empty"),
        ("x,label\n1,Yes\n2,yes\n", 'line 3: is "yes" the class "Yes"'),
        ("x,X,label\n1,2,a\n", 'line 1: two columns are named "x"'),
        ("x,class\n1,a\n", 'names a column "label" .found "class", "x".'),
        ("x,label\n", "no rows"),
        ("", "names a column"),
        (b"PK\x03\x04\0\0", "not text"),
    ],
)
def test_ambiguity_and_damage_name_the_file_and_line(tmp_path, content, message):
    with pytest.raises(InputError, match=f"site.csv.*{message}"):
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
        file.truncate(table.MOST_BYTES + 1)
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
