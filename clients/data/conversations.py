"""Make a language model's samples of columns: texts, prompts with answers, or conversations."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from clients.common.errors import InputError, raise_all
from clients.data.samples import CONVERSATION

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "function": "tool"} | dict.fromkeys(
    ("gpt", "bot", "model"), "assistant"
)
_SHAREGPT = {"from": "role", "value": "content"}
_KEYS = (r"^\s*\[\s*\{", r"""["'](role|from)["']\s*:""", r"""["'](content|value)["']\s*:""")
_FORM = (
    'a list of turns in JSON, each with a "content" that is text, and the "role" system, user, '
    "assistant or tool"
)


def as_written(value: Any) -> str:
    """Write a cell as text, with a list or an object as JSON."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def is_conversation(cell: str) -> bool:
    """Tell whether a cell is meant as a list of turns, each with a role and a content."""
    return all(re.search(pattern, cell) for pattern in _KEYS)


def _turn(given: dict[str, Any], counts: bool) -> dict[str, Any]:
    # Parquet gives every turn the keys of all.
    turn = {_SHAREGPT.get(key, key): value for key, value in given.items() if value is not None}
    role = _ROLES[unicodedata.normalize("NFKC", turn.pop("role")).lower().strip(" .")]
    content = turn.pop("content", "") if "tool_calls" in turn else turn.pop("content")
    if not isinstance(content, str):
        content = "".join(part["text"] for part in content)
    turn = {"role": role, "content": content} | turn
    return turn if counts else turn | {"weight": 0}


def _conversation(prompts: Sequence[str], text: str) -> str:
    """Turns in a prompt column lead up to the text's, and do not count in the loss."""
    try:
        said = [{"role": "assistant", "content": text}]
        if is_conversation(text) or not prompts:
            said = json.loads(text)
        turns = [_turn(turn, False) for prompt in prompts for turn in json.loads(prompt)]
        turns += [_turn(turn, True) for turn in said]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        each = "its prompt and its text must each be" if prompts else "its text must be"
        raise InputError(f"the table holds conversations, so {each} {_FORM}.") from None
    if not any(turn["role"] == "assistant" and turn.get("weight", 1) for turn in turns):
        raise InputError('the conversation has no turn of the role "assistant" to learn from.')
    return json.dumps(turns)


def language_samples(
    texts: list[str], prompt_columns: Sequence[list[str]], place: Callable[[int], str]
) -> tuple[list[str], list[str]]:
    """Return each row's text and prompt. A prompt's parts stand on lines of their own."""
    rows = zip(texts, *prompt_columns, strict=True)
    parts = [[part for part in row[1:] if part.strip()] for row in rows]
    if not any(is_conversation(cell) for column in (texts, *prompt_columns) for cell in column):
        return texts, ["\n".join(own) for own in parts]
    found, faults = [], []
    for row, (prompts, text) in enumerate(zip(parts, texts, strict=True)):
        try:
            found.append(_conversation(prompts, text))
        except InputError as error:
            faults.append(f"{place(row)}: {error}")
    raise_all(faults)
    return found, [CONVERSATION] * len(found)
