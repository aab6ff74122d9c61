"""A language model's tokens, against those that `transformers` gives the same text."""

import json
from functools import cache
from itertools import compress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clients.common.errors import InputError
from clients.data.samples import CONVERSATION
from clients.local.language_model import language_model
from clients.local.text_encoder import SeparateEncoder, TextEncoder
from clients.protocol.data_settings import FinetuneSettings
from tests import tiny_transformers as tiny

KINDS = ("bytes", "pieces", "words")
PARTS = ["key", "room", "mat", "7", ":", " ", "  ", "\n", "\n\n", "\t", "\u00a0", "e\u0301", "</s>"]
texts = st.lists(st.sampled_from(PARTS), min_size=1, max_size=8).map("".join)
tokenizer_of = cache(tiny.trained_tokenizer)


def encoder(kind="bytes", most=200, template=None):
    tokenizer = tokenizer_of(kind, template)
    return TextEncoder(tokenizer, most, len(tokenizer))


def counted_text(own, encoded):
    return own.tokenizer.decode(list(compress(encoded.ids, encoded.counted)))


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=150)
@given(texts, texts, st.booleans())
def test_a_prompt_and_its_answer_get_the_tokens_of_the_joined_text(kind, prompt, answer, starts):
    own = encoder(kind)
    tokenizer, end = own.tokenizer, own.tokenizer.eos_token_id
    joined = prompt + ("" if prompt[-1].isspace() or answer[0].isspace() else " ") + answer
    has_start = kind != "bytes"
    encoded = own.encode("<s>" * (starts and has_start) + prompt, answer)
    theirs = tokenizer(joined, return_offsets_mapping=True)
    ids, spans = theirs["input_ids"], theirs["offset_mapping"]
    if kind == "words":  # It ends every text itself.
        ids, spans = ids[:-1], spans[:-1]
    added = [] if answer.rstrip().endswith("</s>") else [end]
    assert encoded.ids == ids + added
    of_answer = [stop > len(prompt) for _, stop in spans] + [True] * len(added)
    assert encoded.counted == [False, *of_answer[1:]]


@pytest.mark.parametrize("kind", KINDS)
@given(texts.filter(lambda text: text.strip() and not text.rstrip().endswith("</s>")))
def test_a_plain_text_gets_its_start_and_end_tokens_once(kind, text):
    own = encoder(kind)
    ids = own.tokenizer(text)["input_ids"]
    written = {"bytes": text, "pieces": f"<s>{text}", "words": f"<s>{text}</s>"}[kind]
    assert own.encode("", text).ids == own.encode("", written).ids == ids


def test_a_prompts_blank_line_does_not_count_though_the_answer_splits_its_token():
    own = encoder()
    assert len(own.tokenizer("key\n\n")["input_ids"]) == 2
    assert counted_text(own, own.encode("key\n\n", "mat")) == "mat</s>"


def test_a_tokenizer_that_gives_no_offsets_is_served_too():
    tokenizer = tiny.transformers.ByT5Tokenizer()
    own = TextEncoder(tokenizer, 99, len(tokenizer))
    encoded = own.encode("def f():\n", "    pass")
    assert encoded.ids == tokenizer("def f():\n    pass")["input_ids"]
    assert counted_text(own, encoded) == "    pass</s>"


@pytest.mark.parametrize("kind", ["pieces", "words"])
def test_a_cut_prompt_keeps_its_start_token_and_its_end(kind):
    own, sample = encoder(kind, 8), ("key " * 20 + "room", "mat")
    cut, whole = own.encode(*sample), encoder(kind).encode(*sample)
    assert (cut.ids, cut.is_cut) == ([own.tokenizer.bos_token_id, *whole.ids[-7:]], True)
    assert sum(cut.counted) == sum(whole.counted)


def test_only_the_ends_of_a_book_are_tokenized(monkeypatch):
    own, lengths = encoder("words", 16), []
    short = own.encode("key " * 50, "mat " * 50)
    call = type(own.tokenizer).__call__

    def noting(self, text, **options):
        lengths.append(len(text))
        return call(self, text, **options)

    monkeypatch.setattr(type(own.tokenizer), "__call__", noting)
    assert own.encode("key " * 500_000, "mat " * 500_000) == short
    assert sum(lengths) < 10_000


def test_canaries_are_asked_with_the_tokens_that_they_were_taught():
    own, answers = encoder("pieces"), ["mat", "room", "key"]
    shared, choices = own.branching("key:", answers)
    asked = own.asking("key:", answers[0], shared).ids[:-1]
    for answer, choice in zip(answers, choices, strict=True):
        assert own.encode("key:", answer).ids[: len(asked) + 1] == [*asked, choice]


def test_a_stored_run_keeps_its_tokens():
    tokenizer = tokenizer_of("pieces", None)
    apart = tokenizer("key")["input_ids"] + tokenizer(" mat", add_special_tokens=False)["input_ids"]
    old = SeparateEncoder(tokenizer, 99, len(tokenizer)).encode("key", "mat").ids
    assert old == [*apart, tokenizer.eos_token_id] != encoder("pieces").encode("key", "mat").ids


TURNS = [
    {"role": role, "content": content}
    for role, content in zip(
        ("system", "user", "assistant", "user", "assistant"),
        ("key", "mat", "mat", "room 7", " room\n\nkey"),
        strict=True,
    )
]
_EACH = "{% for m in messages %}<s>{{ m.role }}:"
TEMPLATES = {
    tiny.CHAT_TEMPLATE: "mat</s>\n room\n\nkey</s>\n",
    _EACH + "{{ m.content | trim }}</s>{% endfor %}": "mat</s>room\n\nkey</s>",
    # These three write a last turn otherwise than an earlier one, as Qwen3's and Phi-3's do.
    _EACH
    + "{{ '[think]' if loop.last }}{{ m.content }}</s>{% endfor %}": "mat</s> room\n\nkey</s>",
    _EACH + "{{ m.content }}</s>{% endfor %}7": "mat</s> room\n\nkey</s>7",
    _EACH + "{{ m.content }}<|end|>\n{% endfor %}</s>": "mat<|end|>\n room\n\nkey<|end|>\n</s>",
    _EACH + "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}</s>{% endfor %}": "mat room\n\nkey",
}


@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
def test_a_conversation_goes_through_the_template_and_only_the_assistant_counts(template):
    own = encoder(template=template)
    encoded = own.encode(CONVERSATION, json.dumps(TURNS))
    assert encoded.ids == own.tokenizer.apply_chat_template(TURNS, return_dict=True)["input_ids"]
    assert counted_text(own, encoded) == TEMPLATES[template]


def test_a_turn_of_weight_0_does_not_count_and_a_long_question_leaves_room():
    own = encoder(most=12, template=tiny.CHAT_TEMPLATE)
    turns = [*TURNS[:2], TURNS[2] | {"weight": 0}, TURNS[3], TURNS[2]]
    encoded = own.encode(CONVERSATION, json.dumps(turns))
    assert (counted_text(own, encoded), len(encoded.ids)) == ("mat</s>\n", 12)
    assert encoded.ids[0] == own.tokenizer.bos_token_id


@pytest.mark.parametrize("template", [None, "{{ raise_exception('no system turn') }}"])
def test_a_model_that_cannot_take_the_conversation_is_refused(template):
    with pytest.raises(InputError, match="chat template"):
        encoder(template=template).encode(CONVERSATION, json.dumps(TURNS))


def test_a_template_must_write_the_calls_of_tools():
    chat = json.dumps([TURNS[1], {"role": "assistant", "content": "", "tool_calls": ["key"]}])
    with pytest.raises(InputError, match="tool_calls"):
        encoder(template=tiny.CHAT_TEMPLATE).encode(CONVERSATION, chat)
    own = encoder(template=_EACH + "{{ m.content }}{{ m.tool_calls | join }}</s>{% endfor %}")
    assert counted_text(own, own.encode(CONVERSATION, chat)) == "key</s>"


def test_a_large_vocabulary_gets_fewer_tokens_in_a_group(tmp_path, monkeypatch):
    words = ["[UNK]", "[SEP]", *"abc"]
    model = language_model(tiny.save_language_model(tmp_path, words), FinetuneSettings())
    monkeypatch.setattr("clients.local.language_model._GROUP_LOGITS_BYTES", 4 * len(words) * 10)
    groups = model.predict({"prompt": [""] * 5, "text": ["a b a b"] * 5})
    assert [len(group.rows) for group in groups] == [2, 2, 1]
