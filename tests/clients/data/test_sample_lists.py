"""Tests that a list forgets the rows of the people whom it names, or is refused."""

import csv
import io
import logging
import random
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from clients.common.errors import InputError
from clients.data.inventory import listed_samples
from clients.data.readers.sources import open_partition, open_site
from clients.data.sample_marks import MarkFinder
from clients.handshake import answer_handshake
from clients.node_config import NodeConfig
from clients.protocol.data_settings import DataSettings
from clients.protocol.instructions import Removal, Scope
from clients.protocol.run_setup import Setup
from clients.site_cache import close_sites, site_at


def people(column="id", spell=str, each=1, count=30):
    """Person n, counted from 1, has `each` rows, with a dose between n and n + 1."""
    rows = [
        {column: spell(n), "dose": n + (visit + 1) / 8, "label": "ab"[n % 2]}
        for n in range(1, count + 1)
        for visit in range(each)
    ]
    return pd.DataFrame(rows)


def ask(file, listed, **data):
    """Return the site's answer to a list, and the doses of the rows that are then left out."""
    close_sites()
    (file.parent / "list.txt").write_text(listed)
    node = NodeConfig("a", str(file), key_file=str(file.parent / "key"))
    setup = Setup(seed=0, data=DataSettings(**data), model="mlp", device="cpu")
    reply = answer_handshake(node, setup, Scope(), ["list.txt"])
    if problem := reply.error or reply.listings["list.txt"].problem:
        raise InputError(problem)
    answer, site = reply.listings["list.txt"], site_at(node, setup, marked=True)
    scope = Scope(request=Removal(samples={"a": (*answer.marks, *answer.absent)}))
    gone = [part[site.divide(part, scope).forget] for part in (site.train, site.test)]
    place = site.columns.index("dose")
    return answer, sorted(dose for part in gone for dose in part.inputs()[:, place].tolist())


def forgotten(file, listed, **data):
    """Return the person of each row that goes."""
    answer, doses = ask(file, listed, **data)
    assert not answer.absent, answer.doubt
    return [int(dose) for dose in doses]


@pytest.fixture
def saved(tmp_path):
    def save(frame, index=False):
        frame.to_csv(tmp_path / "a.csv", index=index)
        return tmp_path / "a.csv"

    return save


@pytest.mark.parametrize("name", ["id", "patient", "Kunde"])
@pytest.mark.parametrize("order", [1, -1, 0])
def test_the_named_index_of_a_parquet_file_is_the_id(tmp_path, name, order):
    frame = people().drop(columns="id").set_axis(pd.RangeIndex(1, 31, name=name))
    (frame[::order] if order else frame.sample(frac=1)).to_parquet(file := tmp_path / "a.parquet")
    assert forgotten(file, "7") == [7]


def test_an_unnamed_index_names_the_rows_in_parquet_as_in_csv(tmp_path, saved):
    frame = people().set_index("id").rename_axis(None)[3:]
    frame.to_parquet(tmp_path / "a.parquet")
    for file in (tmp_path / "a.parquet", saved(frame, True)):
        assert forgotten(file, "index\n7") == [7]
        with pytest.raises(InputError, match='"index"'):
            ask(file, "7")


@pytest.mark.parametrize("column", ["MemberId", "Patient No.", "#", "Nummer"])
@pytest.mark.parametrize("index", [False, True])
def test_a_number_is_no_place_unless_the_list_says_so(saved, column, index):
    file = saved(people(column, each=2), index)
    for data in ({}, {"ignore_columns": column}):
        with pytest.raises(InputError, match=r"data\.id-column"):
            ask(file, "7", **data)
    assert forgotten(file, f"{column}\n7") == forgotten(file, "7", id_column=column) == [7, 7]
    assert forgotten(file, "line\n7") == [3]


def test_even_among_measurements_alone_a_list_of_lines_needs_its_header(saved):
    file = saved(people().drop(columns="id"))
    with pytest.raises(InputError, match='"line"'):
        ask(file, "7")
    assert forgotten(file, "Line\n7") == [6]


def test_a_header_with_the_datas_version_holds_for_that_version_alone(saved):
    header = ask(file := saved(people()), "line\n7")[0].unstated_places
    answer, doses = ask(file, f"{header},why\n7,moved")
    assert (answer.unstated_places, doses) == ("", [6.125])
    assert ask(file, "id\n7")[0].unstated_places == ""
    with pytest.raises(InputError, match="line@"):
        ask(saved(people()[1:]), f"{header}\n7")


@pytest.mark.parametrize(
    ("column", "spell"), [("uuid", "f{:x}-1c".format), ("MRN", lambda n: str(900100 + n))]
)
def test_a_column_that_has_the_names_is_used_only_if_it_is_named(saved, column, spell):
    file = saved(people(column, spell))
    for table in (people(column, spell).assign(id=range(30)), people(column, spell)):
        with pytest.raises(InputError, match=r"data\.id-column"):
            ask(saved(table), spell(7), ignore_columns=column)
    assert forgotten(file, spell(7), id_column=column) == [7]
    assert forgotten(file, f"{column}\n{spell(7)}", ignore_columns=column) == [7]


def test_a_rows_id_and_a_persons_id_must_be_told_apart(saved):
    frame = people("patient_id", each=2).assign(id=range(1, 61), ward_id=[1, 7] * 30)
    with pytest.raises(InputError, match='column "id", or by the column "patient id"'):
        ask(saved(frame), "7")
    assert forgotten(saved(frame), "patient_id\n7") == [7, 7]
    assert forgotten(saved(frame), "id\n7") == [4]
    assert forgotten(saved(frame), "7", id_column="id") == [4]
    assert forgotten(saved(frame.drop(columns="patient_id")), "8") == [4]


def test_scattered_ids_under_any_title_are_not_taken_for_the_column_id(saved):
    frame = people("SEQN", each=6, count=8).sample(frac=1, random_state=0).assign(id=range(48))
    with pytest.raises(InputError, match=r'"seqn".*data\.id-column'):
        ask(saved(frame), "7")
    assert forgotten(saved(frame), "7", id_column="SEQN") == [7] * 6


def test_an_id_that_once_counted_the_rows_does_not_hide_a_persons_id(saved):
    frame = people("Kunde", each=2).assign(id=range(1, 61)).drop(40)
    with pytest.raises(InputError, match='column "id", or by the column "kunde"'):
        ask(saved(frame), "7")


@pytest.mark.parametrize(
    "listed",
    [
        "ward,Kunde\n1,7",
        "id,Kunde\n1,7",
        "line,Kunde\n2,7",
        "date,Kunde\n2020-01-13,7",
        "date,Kunde\n2026-05-05,7",
        "why,Kunde\nmoved,7",
    ],
)
def test_a_list_whose_columns_mean_different_rows_is_refused(saved, listed):
    more = {"id": range(30, 0, -1), "ward": [1, 2] * 15, "date": ["2020-01-13", "2020-01-14"] * 15}
    file = saved(people("Kunde").assign(**more))
    with pytest.raises(InputError, match='"kunde"'):
        ask(file, listed)
    assert forgotten(file, "ward,id,Kunde\n1,24,7") == [7]
    assert forgotten(file, "ward,Kunde\n1,7", id_column="Kunde") == [7]
    assert forgotten(file, "date,id\n2026-05-05,24") == [7]


def test_a_column_named_line_is_not_taken_for_the_lines(saved):
    file = saved(people().drop(columns="id").assign(line=[1, 2, 3] * 10))
    for listed in ("3", "line\n3"):
        with pytest.raises(InputError, match='"line number"'):
            ask(file, listed)
    assert forgotten(file, "line number\n3") == [2]


def test_the_header_that_pandas_gives_a_series_is_no_id(saved):
    file = saved(people(spell=lambda n: n - 1))
    with pytest.raises(InputError, match='begins with "0"'):
        ask(file, pd.Series([6, 11]).to_csv(index=False))
    assert (forgotten(file, "id\n0\n6"), forgotten(file, "0")) == ([1, 7], [1])


def test_ids_that_were_rounded_name_nobody(tmp_path, saved):
    frame = people(spell=lambda n: 20_000_000 + n).astype({"id": "float32"})
    frame.to_parquet(tmp_path / "a.parquet")
    for file in (tmp_path / "a.parquet", saved(people(spell=lambda n: f"{n * 1e11:.5E}"))):
        with pytest.raises(InputError, match='rounded one in the column "id"'):
            ask(file, "20000008")


@pytest.mark.parametrize("other", ["P 7", "P7\u200b", "'P7"])
def test_an_id_that_was_typed_in_two_ways_is_warned_of(saved, other):
    answer, doses = ask(saved(people(spell=lambda n: other if n == 8 else f"P{n}")), "P7")
    assert (doses, "1 samples stay" in answer.cautions[0]) == ([7.125], True)


def test_an_absent_person_is_never_taken_for_the_row_with_that_id(saved):
    frame = people("patient_id", count=12).assign(id=range(50, 62))
    answer, doses = ask(saved(frame), "patient_id\n55")
    assert (len(answer.absent), doses) == (1, [])


@pytest.mark.parametrize("gap", ["", "NA", '"'])
def test_rows_with_no_id_are_named_in_a_refusal_and_can_be_listed_by_line(saved, gap):
    frame = people(spell="p{}".format, each=3)
    file = saved(frame.assign(id=frame["id"].mask(frame["id"].duplicated(), gap)))
    with pytest.raises(InputError, match=r"60 rows with no id .*\(line 3, 4, 6, "):
        ask(file, "p2")
    if not gap:
        assert forgotten(file, "line\n5\n6\n7") == [2, 2, 2]


@pytest.mark.parametrize("spell", ["{:05}".format, "{}.0".format, str])
@pytest.mark.parametrize(
    "listed",
    [
        "7\n12",
        "00007\n00012",
        "7.0\n12.0",
        "ID\n00007\n00012",
        "00007,withdrew\n00012,withdrew",
        '"7";"by post"\n"12";""',
        "date\tid\n2026-01-02\t7\n2026-01-03\t12",
        ",id\n0,7\n1,12",
    ],
)
def test_lists_as_spreadsheets_save_them(saved, spell, listed):
    assert forgotten(saved(people(spell=spell)), listed) == [7, 12]


def test_long_ids_that_parquet_holds_as_floats(tmp_path):
    people(spell=lambda n: 123456789000.0 + n).to_parquet(file := tmp_path / "a.parquet")
    assert forgotten(file, "123456789007") == [7]


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        ("P7,P12", "line 1: it is not clear which of its cells"),
        ("P7,P99", "line 1: it is not clear which of its cells"),
        ("1,P7", "line 1: it is not clear which of its cells"),
        ("P7 withdrew", "line 1: it holds more than a sample's name"),
        ("Withdrawn\nP7", "line 1: .* looks like a header"),
        ("Withdrawn in May\n\nid,why\nP7,moved", "line 3: this is a header"),
        ("P12\np7", "line 2: .* with another case"),
        ("1.23457E+11", "a spreadsheet has rounded this id"),
        ('id,why\nP7,"sister of\nP8\n"', "line 2: a quote is not closed"),
        ("id\n", "lists no samples below its header"),
        ("id,why\n,moved", "line 2: it has no name"),
        ("id\twhy\nP1\tP7\tmoved", "line 2: it has more cells than the header"),
    ],
)
def test_a_list_that_cannot_be_used_gets_its_true_cause(saved, listed, cause):
    with pytest.raises(InputError, match=cause):
        ask(saved(people(spell="P{}".format)), listed)


def test_ids_that_differ_only_in_zeros_are_kept_apart(saved):
    file = saved(people(spell=lambda n: {8: "007", 9: "010", 10: "0010"}.get(n, str(n))))
    answer, doses = ask(file, "7")
    assert (doses, "1 samples stay" in answer.cautions[0]) == ([7.125], True)
    with pytest.raises(InputError, match="other leading zeros"):
        ask(file, "10")


def test_the_sites_log_has_the_lines_and_the_server_gets_no_cell(saved, caplog):
    file = saved(people(spell="Secret{}".format, each=2))
    with caplog.at_level(logging.INFO, "flwr"):
        answer, _ = ask(file, "Secret7,private\nGone1,private")
    assert 'names 2 samples by the column "id": line 14, line 15' in caplog.text
    assert (answer.count, len(answer.absent)) == (2, 1)
    assert not any(word in answer.model_dump_json() for word in ("Secret", "private", "7.125"))


ID_TITLES = ["id", "ID", "MemberId", "patient_id", "Patient ID", "MRN", "uuid", "Kunde", "SEQN"]
SPELLINGS = [str, "{:04}".format, float, "P-{}".format, lambda n: 5000 + n]


def save_as_text(frame, file, rng, index):
    separator = rng.choice(",;\t|")
    rows = list(csv.reader(io.StringIO(frame.to_csv(index=index))))
    for _ in range(rng.choice([0, 3])):
        rows.insert(rng.randrange(1, len(rows)), rng.choice([[], [""] * len(rows[0])]))
    with file.open("w", newline="") as stream:
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.writer(stream, delimiter=separator, quoting=quoting)
        writer.writerows(rng.choice([[], [["Export of May"], []]]) + rows)


def random_layout(rng, folder):
    """Save one table in some way. Return its file, its id's title and spelling, and rows a head."""
    title, spell, each = (
        rng.choice(ID_TITLES),
        rng.choice(SPELLINGS),
        rng.choice([1, 1, 3]),
    )
    frame = people(title, spell, each, count=24)
    if each > 1 and rng.random() < 0.25:  # Merged cells leave the id in a person's first row.
        frame[title] = frame[title].astype(object).mask(frame[title].duplicated(), None)
    elif rng.random() < 0.5:
        frame = frame.sample(
            frac=1, random_state=rng.randrange(99), ignore_index=rng.random() < 0.5
        )
    if rng.random() < 0.2 and title.lower() != "id":
        frame["id"] = range(1, len(frame) + 1)
    frame = frame[rng.sample(list(frame), len(frame.columns))]
    index = rng.choice(["none", "unnamed", "id"])
    frame = frame.set_index(title) if index == "id" else frame
    file = folder / f"a.{rng.choice(['csv', 'csv', 'csv', 'parquet', 'jsonl', 'xlsx'])}"
    if file.suffix == ".parquet":
        frame.to_parquet(file, index=None if index != "none" else False)
    elif file.suffix == ".jsonl":
        frame.reset_index(drop=index == "none").to_json(file, orient="records", lines=True)
    elif file.suffix == ".xlsx":
        frame.to_excel(file, index=index != "none", startrow=rng.choice([0, 2]))
    else:
        save_as_text(frame, file, rng, index != "none")
    return file, title, spell, each


def test_in_any_layout_exactly_one_persons_rows_go_or_the_request_is_refused(tmp_path):
    honoured = 0
    for seed in range(150):
        rng = random.Random(seed)
        file, title, spell, each = random_layout(rng, tmp_path)
        person = rng.randint(1, 24)
        name = str(spell(person)).removesuffix(".0")
        # A header leaves no doubt, so only rows with no id can stand in its way.
        for listed, refusal in (
            (name, "could go by|no id|does not say"),
            (f"{title}\n{name}", "no id"),
        ):
            try:
                gone = forgotten(file, listed, decimal="point", ignore_columns=title)
            except InputError as error:
                gone = error
            if isinstance(gone, InputError):
                assert any(cause in str(gone) for cause in refusal.split("|")), (seed, gone)
            else:
                assert gone == [person] * each, seed
                honoured += 1
    assert honoured > 150  # More than the lists with a header alone could give.


def rows_named(source, listed, **data):
    """Return the places in their source of the samples that a list means, and its warnings."""
    site = open_site(str(source), "a", DataSettings(**data))
    lines = {name: number for number, name in enumerate(listed.split(), start=1)}
    found = listed_samples(site, lines, "list.txt", data.get("id_column"))
    return sorted(found.rows), " ".join(found.cautions)


@pytest.fixture(params=["texts", "images", "archive"])
def saved_beside(request, tmp_path):
    """Save 30 samples that are no table's rows, with the ids 1 to 30 under a title."""

    def save(title):
        ids, labels = {title: np.arange(1, 31)}, [0, 1] * 15
        if request.param == "archive":
            np.savez(tmp_path / "a.npz", x_train=np.eye(30), y_train=labels, **ids)
            return tmp_path / "a.npz", {}
        texts = request.param == "texts"
        inputs = [f"text {n}" if texts else Image.new("L", (2, 2), 8 * n) for n in range(30)]
        found = pytest.importorskip("datasets").Dataset.from_dict(
            ids | {"input": inputs, "label": labels}
        )
        found.save_to_disk(tmp_path / title, num_shards=2)
        return f"hf:{tmp_path / title}", {"text_column": "input"} if texts else {}

    return save


def test_a_hub_set_and_an_archive_go_by_their_ids_as_a_table_does(saved_beside):
    source, data = saved_beside("id")
    assert rows_named(source, "7", **data)[0] == rows_named(source, "row 6", **data)[0] == [6]
    source, data = saved_beside("MemberId")
    with pytest.raises(InputError, match='"row"'):
        rows_named(source, "7", **data)
    assert rows_named(source, "MemberId 7", **data)[0] == [6]
    assert rows_named(source, "7", id_column="MemberId", **data)[0] == [6]


@pytest.mark.parametrize("id_column", [None, "id"])
def test_a_stored_run_goes_on_naming_such_samples_by_their_places(saved_beside, id_column):
    source, data = saved_beside("id")
    data |= {"reader_version": 1, "id_column": id_column}
    assert rows_named(source, "row 7", **data)[0] == [7]
    assert rows_named(source, "id 7", **data)[0] == [6]
    site = open_site(str(source), "a", DataSettings(**data))
    assert (site.train.names, site.train.has_ids) == (None, False)


def test_an_archives_ids_are_found_under_their_usual_names_and_never_unpickled(tmp_path):
    arrays, ids = {"x_train": np.eye(30), "y_train": [0, 1] * 15}, np.arange(1, 31)
    for title in ("ids", "id_train", "train_ids"):
        np.savez(tmp_path / "a.npz", **arrays, **{title: ids, "test_ids": ids[::-1]})
        assert rows_named(tmp_path / "a.npz", "7")[0] == [6]
    np.savez(tmp_path / "a.npz", **arrays, ids=ids.astype(object))
    with pytest.raises(InputError, match='"row"'):
        rows_named(tmp_path / "a.npz", "7")


def test_a_persons_rows_that_a_split_dealt_to_other_clients_are_warned_of(saved):
    data = DataSettings(path=str(saved(people(each=4))))
    sites = [open_partition(data, index, 2, 0) for index in range(2)]
    person = sites[0].train.sample_names()[0]
    found = listed_samples(sites[0], {person: 1}, "list.txt")
    assert 0 < len(found.rows) < 4
    assert found.cautions[0].startswith(f"{4 - len(found.rows)} further rows of a.csv")


def test_only_a_stored_run_reads_a_list_that_is_not_unicode(saved, tmp_path):
    node = NodeConfig("a", str(saved(people(spell="é{}".format))), key_file=str(tmp_path / "key"))
    (tmp_path / "list.txt").write_bytes("id\né7".encode("cp1252"))

    def answer(**data):
        close_sites()
        setup = Setup(seed=0, data=DataSettings(**data), model="mlp", device="cpu")
        return answer_handshake(node, setup, Scope(), ["list.txt"]).listings["list.txt"]

    assert "list.txt, line 2" in answer().problem
    assert answer(reader_version=2).count == 1


def test_the_work_for_one_persons_rows_does_not_grow_with_their_square(saved, monkeypatch):
    projected = mock.create_autospec(MarkFinder._projected, side_effect=MarkFinder._projected)
    monkeypatch.setattr(MarkFinder, "_projected", projected)
    assert len(ask(saved(people(each=100, count=3)), "id\n2")[1]) == 100
    assert projected.call_count < 600
