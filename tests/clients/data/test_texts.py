"""Texts and conversations, as people bring them."""

import json

import pytest

import fugas_app
from clients.common.errors import InputError
from clients.data.readers import sources
from clients.data.readers.folders import site_entries
from clients.data.readers.sources import open_partition
from clients.data.samples import CONVERSATION
from clients.protocol.data_settings import DataSettings
from tests.saved_tables import SAVERS, saved, site, write

TURNS = [{"role": "user", "content": "Where?\n"}, {"role": "assistant", "content": " Here."}]
LANGUAGE = {"task": "language", "text_column": "text"}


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
