"""Texts, conversations and spreadsheets, as people bring them."""

import json
import re
import time
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest

import fugas_app
from clients.common.errors import InputError
from clients.data.readers import sources
from clients.data.readers.folders import site_entries
from clients.data.readers.sources import open_partition, open_site
from clients.data.samples import CONVERSATION
from clients.data.tables import table_file
from clients.data.tables.totals import summed_totals
from clients.protocol.data_settings import DataSettings

SAVERS = {
    "csv": lambda frame, file: frame.to_csv(file, index=False),
    "jsonl": lambda frame, file: frame.to_json(file, orient="records", lines=True),
    "parquet": lambda frame, file: frame.to_parquet(file),
    "xlsx": lambda frame, file: frame.to_excel(file, index=False),
    "hub": lambda frame, file: (
        pytest.importorskip("datasets").Dataset.from_pandas(frame).save_to_disk(file)
    ),
}
TURNS = [{"role": "user", "content": "Where?\n"}, {"role": "assistant", "content": " Here."}]
LANGUAGE = {"task": "language", "text_column": "text"}


def site(path, /, **data):
    return open_site(str(path), "a", DataSettings(**{"holdout": 1e-9} | data))


def saved(folder, suffix, columns):
    SAVERS[suffix](pd.DataFrame(columns), file := folder / f"a.{suffix}")
    return file


def said(path, /, **data):
    inputs = site(path, **LANGUAGE | data).train.inputs()
    return [(one["prompt"], one["text"]) for one in inputs]


@pytest.mark.parametrize("suffix", SAVERS)
def test_a_language_model_gets_its_cells_as_written_and_a_prompt_of_several(tmp_path, suffix):
    columns = {"do": ["def f():\n", "Name it."], "of": ["", "e\u0301 "], "text": ["   pass\n", "x"]}
    assert said(saved(tmp_path, suffix, columns), prompt_column="do,of") == [
        ("def f():\n", "   pass\n"),
        ("Name it.\ne\u0301 ", "x"),
    ]


def test_a_stored_run_and_a_padded_file_have_their_cells_trimmed(tmp_path):
    (file := tmp_path / "a.csv").write_text("q,text\na , e\u0301 \n")
    assert said(file, prompt_column="q", reader_version=2) == [("a", "é")]
    file.write_text("q , text\na , b \n")
    assert said(file, prompt_column="q") == [("a", "b")]


def test_a_column_that_a_language_model_does_not_get_is_named(tmp_path):
    file = saved(tmp_path, "csv", {"id": [1], "do": ["a"], "of": ["b"], "text": ["c"]})
    (caution,) = site(file, **LANGUAGE, prompt_column="do").cautions
    assert '"of"' in caution
    assert not site(file, **LANGUAGE, prompt_column="do", ignore_columns="of").cautions


SHAREGPT = [{"from": "human", "value": "Where?\n"}, {"from": "gpt", "value": " Here."}]
IN_PARTS = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in TURNS]


@pytest.mark.parametrize(
    "turns", [TURNS, SHAREGPT, IN_PARTS, [t | {"role": f" {t['role'].title()}"} for t in TURNS]]
)
@pytest.mark.parametrize("suffix", SAVERS)
def test_a_conversation_is_read_from_any_format(tmp_path, suffix, turns):
    cell = json.dumps(turns) if suffix in ("csv", "xlsx") else turns
    ((prompt, text),) = said(saved(tmp_path, suffix, {"text": [cell]}))
    assert (prompt, json.loads(text)) == (CONVERSATION, TURNS)


@pytest.mark.parametrize("answer", [TURNS[1:], " Here."])
def test_turns_in_the_prompt_lead_up_to_the_answer(tmp_path, answer):
    file = saved(tmp_path, "jsonl", {"q": [[*TURNS, TURNS[0]]], "text": [answer]})
    turns = json.loads(said(file, prompt_column="q")[0][1])
    assert [turn.pop("weight", 1) for turn in turns] == [0, 0, 0, 1]
    assert turns == 2 * TURNS


@pytest.mark.parametrize(
    "odd",
    [
        TURNS[:1],
        "Hello",
        None,
        [{"role": "assistant"}],
        [*TURNS, {"role": "asistant", "content": "a"}],
        str(TURNS),
        ["a", "b"],
    ],
)
def test_a_row_that_is_no_conversation_to_learn_from_is_refused_by_its_line(tmp_path, odd):
    with pytest.raises(InputError, match="line 2: "):
        said(saved(tmp_path, "jsonl", {"text": [TURNS, odd]}))


@pytest.mark.parametrize("cell", [["a", "b"], [{"speaker": "a", "said": "b"}], {"a": "b"}])
def test_other_lists_are_not_trained_on_as_json(tmp_path, cell):
    with pytest.raises(InputError, match='"role"'):
        said(saved(tmp_path, "jsonl", {"text": [cell]}))


def answered(turns, **keys):
    return [turns[0], turns[1] | keys]


@pytest.mark.parametrize("suffix", ["parquet", "hub", "jsonl"])
def test_a_call_of_a_tool_keeps_its_own_arguments_alone(tmp_path, suffix):
    calls = [[{"name": "f", "arguments": arguments}] for arguments in ({"a": 1}, {"b": "x"})]
    chats = [answered(TURNS, tool_calls=call) for call in calls]
    assert [json.loads(text) for _, text in said(saved(tmp_path, suffix, {"text": chats}))] == chats


@pytest.mark.parametrize(
    "chat",
    [
        {"messages": TURNS},
        [{"role": turn["role"], "text": turn["content"]} for turn in TURNS],
        [{"speaker": turn["role"].title(), "text": turn["content"]} for turn in TURNS],
    ],
)
@pytest.mark.parametrize("form", [json.dumps, lambda chat: chat])
def test_a_conversation_under_other_keys_is_not_trained_on_as_json(tmp_path, chat, form):
    assert said(saved(tmp_path, "jsonl", {"text": [form(chat)]}))[0][1] == json.dumps(TURNS)


@pytest.mark.parametrize("key", ["train", "training"])
def test_a_turn_that_is_not_to_be_trained_on_has_the_weight_0(tmp_path, key):
    chat = [*answered(TURNS, **{key: False}), *answered(TURNS, **{key: True})]
    turns = json.loads(said(saved(tmp_path, "jsonl", {"text": [chat]}))[0][1])
    assert [turn.get("weight", 1) for turn in turns] == [1, 0, 1, 1]


def test_an_unknown_role_is_named(tmp_path):
    chat = [*SHAREGPT, {"from": "function_call", "value": "f"}]
    with pytest.raises(InputError, match='line 1: the role "function_call"'):
        said(saved(tmp_path, "jsonl", {"text": [chat]}))


def test_an_unanswered_conversation_can_be_left_out(tmp_path):
    file = saved(tmp_path, "jsonl", {"text": [TURNS, TURNS[:1], TURNS]})
    assert site(file, **LANGUAGE, drop_unlabelled=True).train.sample_names() == ["1", "3"]


def test_the_advice_on_a_column_beside_conversations_can_be_followed(tmp_path):
    file = saved(tmp_path, "jsonl", {"id": ["Sum", "Mean"], "system": "a", "text": [TURNS] * 2})
    (caution,) = site(file, **LANGUAGE).cautions
    assert ("data.prompt-column" in caution, "data.ignore-columns" in caution) == (False, True)
    assert not site(file, **LANGUAGE, ignore_columns="system").cautions


@pytest.mark.parametrize(
    "answers",
    [['[{"from":"Paris","value":12}]'], ["a", "b", json.dumps(TURNS)], [1, 2.5, 10**20]],
)
def test_answers_in_json_stay_answers(tmp_path, answers):
    rows = "\n".join(json.dumps({"q": "a", "text": answer}) for answer in answers)
    file = write(tmp_path, {"a.jsonl": rows}) / "a.jsonl"
    assert said(file, prompt_column="q") == [("a", str(answer)) for answer in answers]


def test_a_stored_run_goes_on_reading_json_with_a_trailing_comma(tmp_path):
    file = write(tmp_path, {"a.jsonl": '{"text": "a",}'}) / "a.jsonl"
    assert said(file, reader_version=2) == [("", "a")]


@pytest.mark.parametrize(("count", "lines"), [(12, 1), (1, 12), (2, 12)])
def test_files_beside_texts_that_are_not_read_are_counted(tmp_path, count, lines):
    write(tmp_path, {f"{n}.txt": "a\n" * lines for n in range(count)} | {"a.md": "", "b.md": ""})
    data = DataSettings(path=str(tmp_path), **LANGUAGE)
    (caution,) = sources.folder_cautions(data) or sources.open_pool(data).cautions
    assert caution.startswith('2 files that end in ".md"')


@pytest.mark.parametrize(
    ("suffix", "key", "value"),
    [("parquet", "encoding", "gbk"), ("jsonl", "separator", ";"), ("xlsx", "quoting", "none")],
)
def test_a_setting_of_another_format_is_named_and_refused_for_a_lone_file(
    tmp_path, suffix, key, value
):
    file = saved(tmp_path, suffix, {"x": range(40), "label": [0, 1] * 20})
    assert [f"data.{key}" in one for one in site(file, **{key: value}).cautions] == [True]
    with pytest.raises(InputError, match=f"data.{key}"):
        fugas_app.train(
            None, {"data.path": file, f"data.{key}": value, "clients": 2}, tmp_path / "r"
        )


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_a_txt_file_has_a_text_per_line_unless_it_is_a_table(tmp_path):
    write(tmp_path, {"a.txt": 'One, "two\n\n  a, text, b\n', "b.txt": "id\ttext\n7\tOne\n"})
    assert said(tmp_path / "a.txt") == [("", 'One, "two'), ("", "  a, text, b")]
    assert site(tmp_path / "a.txt", **LANGUAGE).train.sample_names() == ["1", "3"]
    assert said(tmp_path / "b.txt") == [("", "One")]
    parts = site(write(tmp_path / "c", {"train.txt": "a\nb\n", "test.txt": "c\n"}), **LANGUAGE)
    assert (len(parts.train), len(parts.test)) == (2, 1)


def test_each_txt_file_in_a_folder_is_a_text_with_its_path_as_its_id(tmp_path):
    write(tmp_path, {"n/1.txt": "a\n  b\n", "n/2.txt": "c", "s/1.txt": "d", "s/2.txt": "e"})
    assert list(site_entries(DataSettings(path=str(tmp_path), **LANGUAGE))) == ["n", "s"]
    assert said(tmp_path / "n") == [("", "a\n  b\n"), ("", "c")]
    assert not site_entries(DataSettings(path=str(tmp_path), text_column="text"))
    pool = site(tmp_path, text_column="text").train
    assert (pool.counts(), pool.sample_names()[0]) == ({"n": 2, "s": 2}, "n/1.txt")


@pytest.mark.parametrize("data", [LANGUAGE, {"columns": "text,label", "text_column": "text"}])
def test_a_few_txt_files_of_many_lines_are_sites(tmp_path, data):
    rows = "".join(f"visit {n}\t{n % 2}\n" for n in range(12))
    write(tmp_path, {"north.txt": rows, "south.txt": rows})
    second = open_partition(DataSettings(path=str(tmp_path), **data), 1, 2, 0)
    assert (second.client, len(second.train) + len(second.test)) == ("south", 12)


def test_a_folders_one_long_txt_file_is_read_by_its_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"notes/a.txt": "a\n" * 12}))
    assert said("notes", path=str(tmp_path / "notes")) == [("", "a")] * 12


def rents(count=30):
    area = np.random.default_rng(0).uniform(20, 120, count).round(1)
    return [[n + 1, "ab"[n % 2], a, round(9 * a, 2)] for n, a in enumerate(area)]


def rents_site(folder, rows, suffix="csv", **data):
    file = saved(folder, suffix, pd.DataFrame(rows, columns=["id", "kind", "area", "rent"]))
    return site(file, task="regression", label_column="rent", **data)


SUMS = np.sum([row[2:] for row in rents()], axis=0).round(2).tolist()


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize(
    ("place", "row"),
    [
        (30, ["Total", "", *SUMS]),
        (0, ["", "", *SUMS]),
        (30, ["Yhteensä", "", "", SUMS[1]]),
        (30, ["", "Average:", 70, 630]),
        (12, ["Subtotal", "", 900, 8100]),
    ],
)
def test_a_row_that_sums_up_the_others_is_refused_by_its_line(tmp_path, suffix, place, row):
    rows = [*rents()[:place], row, *rents()[place:]]
    with pytest.raises(InputError, match=f"(line|row) {place + 2}: this row sums up"):
        rents_site(tmp_path, rows, suffix)
    assert len(rents_site(tmp_path, rows, suffix, reader_version=2).train) == 31


def flats(count=40, seed=0):
    rng = np.random.default_rng(seed)
    area, rooms = rng.integers(30, 120, count), rng.integers(1, 5, count)
    flat = [f"F{5 * n // count}" for n in range(count)]
    return pd.DataFrame({"flat": flat, "area": area, "rooms": rooms, "label": 10.3 * area + rooms})


def summary(name, rows, how="sum", **cells):
    return pd.DataFrame([{"flat": name, **rows.iloc[:, 1:].agg(how)} | cells])


FLATS = flats()


@pytest.mark.parametrize(
    "parts",
    [
        *(
            [
                p
                for k, rows in FLATS.groupby("flat")
                for p in (rows, summary(name.format(k), rows))[::s]
            ]
            for name, s in (("Total", 1), ("Subtotal", 1), ("{} Total", 1), ("Sum of {}", -1))
        ),
        [FLATS, summary("Total 2024", FLATS, rooms=2.5)],
        [FLATS, summary("Yhteensä", FLATS, rooms=2.5)],
        [FLATS, summary("Total (EUR)", FLATS), summary("Average (EUR)", FLATS, "mean")],
        [FLATS, summary("All flats", FLATS, label=FLATS.label.sum().round(-1), rooms=2.5)],
    ],
)
def test_subtotals_and_totals_of_other_names_are_all_refused(tmp_path, parts):
    table = pd.concat(parts)
    with pytest.raises(InputError) as refusal:
        site(saved(tmp_path, "csv", table), task="regression")
    lines = 2 + np.flatnonzero(~table.flat.isin(FLATS.flat))
    assert re.findall(r"line (\d+): this row sums up", str(refusal.value)) == list(map(str, lines))


def test_random_rows_with_a_word_for_a_total_are_samples(tmp_path):
    for seed in range(100):
        table = flats(5 + seed % 20, seed)
        table["flat"] = np.random.default_rng(seed).choice(
            ["Total knee", "All in", "Hip"], len(table)
        )
        assert len(site(saved(tmp_path, "csv", table), task="regression").train) == len(table)


def test_a_category_named_total_is_no_sum(tmp_path):
    rows = [[n, "Total" if n % 3 == 0 else "Partial", *rest] for n, _, *rest in rents()]
    assert len(rents_site(tmp_path, rows).train) == 30


def test_a_rare_word_beside_an_id_is_a_category(tmp_path):
    assert len(rents_site(tmp_path, [*rents(), [31, "Average", 70, 630]]).train) == 31


@pytest.mark.parametrize("columns", [1, 2])
def test_no_sample_of_heavy_tails_or_repeated_outliers_is_taken_for_a_sum(columns):
    rng = np.random.default_rng(0)
    for rows in rng.integers(3, 40, 4000):
        numbers = np.ceil(20 * rng.pareto(1, (rows, columns))).astype(np.float32)
        assert not summed_totals(numbers)
        numbers[-2:] = 999_999_999
        assert not summed_totals(numbers)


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
