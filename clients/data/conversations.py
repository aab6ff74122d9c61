"""Make a language model's samples of columns: texts, prompts with answers, or conversations."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from clients.common.errors import InputError, quoted_data, raise_all
from clients.data.samples import CONVERSATION

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "function": "tool"} | dict.fromkeys(
    ("gpt", "bot", "model"), "assistant"
)
_SPEAKERS, _CONTENTS = ("role", "from", "speaker", "author"), ("content", "value", "text")
_KEY = r"""["'](?:{})["']\s*:\s*"""
_LIST = re.compile(r"(?s)\s*(\{.*?)?\[\s*\{")
_SIGNS = (
    (_KEY.format("role"), _KEY.format("content")),
    (_KEY.format("|".join(_SPEAKERS)) + rf"\W+({'|'.join(_ROLES)})\b", "|".join(_CONTENTS)),
)
_FORM = (
    'a list of turns in JSON, each with a "content" that is text, and the "role" system, user, '
    "assistant or tool"
)
Turn = dict[str, Any]


def as_written(value: Any) -> str:
    """Write a cell as text, with a list or an object as JSON."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all others in its column, as nulls. Drop those."""
    if isinstance(value, dict):
        return {key: without_nulls(part) for key, part in value.items() if part is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def is_conversation(cell: str) -> bool:
    """Tell whether a cell is meant as a list of turns, each with a role and a content."""
    signs = _SIGNS if _LIST.match(cell) else ()
    return any(all(re.search(pattern, cell, re.IGNORECASE) for pattern in both) for both in signs)


def _turn(given: Turn) -> Turn:
    turn = {key: value for key, value in given.items() if value is not None}
    if "tool_calls" in turn and turn.keys().isdisjoint(_CONTENTS):
        turn["content"] = ""
    name, content = (
        turn.pop([*filter(turn.__contains__, k), ""][0]) for k in (_SPEAKERS, _CONTENTS)
    )
    if not (role := _ROLES.get(unicodedata.normalize("NFKC", name).lower().strip(" ."))):
        raise InputError(
            f"the role {quoted_data(name, 'of a turn')} is none of system, user, assistant and "
            'tool. A call of a function is an assistant\'s turn with "tool_calls".'
        )
    if not isinstance(content, str):
        content = "".join(part["text"] for part in content)
    if not (turn.get("train", True) and turn.get("training", True)):
        turn["weight"] = 0
    return {"role": role, "content": content} | turn


def _turns(cell: str) -> list[Turn]:
    try:
        if isinstance(said := json.loads(cell), dict):
            (said,) = said.values()  # As in {"messages": [...]}.
        return list(map(_turn, said))
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(
            f"the table holds conversations, so its text and any prompt must be {_FORM}."
        ) from None


def _has_answer(turns: list[Turn]) -> bool:
    return any(turn["role"] == "assistant" and turn.get("weight", 1) for turn in turns)


def is_unanswered(cell: str) -> bool:
    """Tell whether a cell is a sound conversation with no turn to learn from."""
    with suppress(InputError):
        return is_conversation(cell) and not _has_answer(_turns(cell))
    return False


def _conversation(prompts: Sequence[str], text: str) -> str:
    """Turns in a prompt column lead up to the text's, and do not count in the loss."""
    turns = [turn | {"weight": 0} for prompt in prompts for turn in _turns(prompt)]
    is_plain = prompts and not is_conversation(text)
    turns += [{"role": "assistant", "content": text}] if is_plain else _turns(text)
    if not _has_answer(turns):
        raise InputError(
            'the conversation has no turn of the role "assistant" to learn from. Drop it, or for '
            "a table set data.drop-unlabelled=true."
        )
    return json.dumps(turns)


def language_samples(
    texts: list[str], prompt_columns: Sequence[list[str]], place: Callable[[int], str]
) -> tuple[list[str], list[str]]:
    """Return each row's text and prompt. A prompt's parts stand on lines of their own."""
    rows = zip(texts, *prompt_columns, strict=True)
    parts = [[part for part in row[1:] if part.strip()] for row in rows]
    # A few answers to plain prompts may be JSON that only looks like turns.
    firsts = (cell for own, text in zip(parts, texts, strict=True) for cell in own or [text])
    if not any(map(is_conversation, firsts)) and 2 * sum(map(is_conversation, texts)) <= len(texts):
        return texts, ["\n".join(own) for own in parts]
    found, faults = [], []
    for row, (prompts, text) in enumerate(zip(parts, texts, strict=True)):
        try:
            found.append(_conversation(prompts, text))
        except InputError as error:
            faults.append(f"{place(row)}: {error}")
    raise_all(faults)
    return found, [CONVERSATION] * len(found)
