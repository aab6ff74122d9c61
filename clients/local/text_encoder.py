"""A language model's samples as tokens: those that `transformers` gives the text as written."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import TemplateError

from clients.common.errors import InputError
from clients.data.samples import CONVERSATION
from clients.local.tokens import clipped

Turn = dict[str, Any]
Marked = tuple[list[int], list[bool]]
"""Tokens, and for each whether it counts in the loss."""

_CACHED_TEXTS = 1 << 16
_MARK = "\U000f0000"
"""Stands in for a turn's content, to show where a chat template puts it."""


class Encoded(NamedTuple):
    """One sample's tokens."""

    ids: list[int]
    counted: list[bool]
    """Whether each token counts in the loss. The first never does, since nothing predicts it."""
    is_cut: bool = False


def _from(first: int, ids: list[int]) -> Marked:
    return ids, [place >= first for place in range(len(ids))]


def _first(counted: list[bool]) -> int:
    return [*counted, True].index(True)


def _shared(*sequences: Any) -> int:
    return len(commonprefix(sequences))  # noqa: RUF071


class TextEncoder:
    """Tokenizes samples, cuts them to `max_tokens`, and remembers the results.

    A prompt and its answer are tokenized as one text, which ends with the end-of-text token, so
    that the model learns to stop. A conversation goes through the model's chat template.
    """

    def __init__(self, tokenizer: Any, max_tokens: int, vocabulary: int) -> None:
        """`vocabulary` is how many tokens the model has embeddings for."""
        self.tokenizer, self.max_tokens, self._vocabulary = tokenizer, max_tokens, vocabulary
        self.encode = lru_cache(_CACHED_TEXTS)(self._encode)
        trial = tokenizer("a", return_special_tokens_mask=True)
        ids, added = trial["input_ids"], [*trial["special_tokens_mask"], 0]
        own = added.index(0)
        self._opening = ids[:own]
        self._closing = [token for token, is_added in zip(ids, added, strict=False) if is_added][
            own:
        ]
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.ends = {*self._end, *self._closing}
        """The tokens that are added to close a text, and are no part of it."""

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def _ids_and_places(self, text: str, cuts: Sequence[int]) -> tuple[list[int], list[int]]:
        """Tokenize a text, and count for each cut the tokens that lie wholly before it."""
        if not self.tokenizer.is_fast:  # It does not tell where its tokens lie.
            ids = self._ids(text)
            return ids, [_shared(self._ids(text[:cut]), ids) for cut in cuts]
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        ends = [end for _, end in found["offset_mapping"]]
        return found["input_ids"], [_first([end > cut for end in ends]) for cut in cuts]

    def _clipped(self, text: str, keep_end: bool = False) -> str:
        return clipped(self.tokenizer, text, self.max_tokens, keep_end)

    def _joined(self, prompt: str, text: str) -> Marked:
        """Add the tokenizer's start and end tokens, unless the text has them written in it."""
        prompt, text = self._clipped(prompt, keep_end=True), self._clipped(text)
        is_spaced = not prompt or prompt[-1].isspace() or text[:1].isspace()
        whole = prompt + ("" if is_spaced else " ") + text
        ids, (first,) = self._ids_and_places(whole, [len(prompt)])
        opening = [] if ids[: len(self._opening)] == self._opening else self._opening
        closing = self._end if prompt else self._closing
        if text.rstrip().endswith(self.tokenizer.decode(closing)):
            closing = []
        return _from(len(opening) + first if prompt else 0, [*opening, *ids, *closing])

    def _rendered(self, turns: Sequence[Turn], **options: Any) -> Any:
        try:
            return self.tokenizer.apply_chat_template(turns, **{"tokenize": False} | options)
        except (TemplateError, TypeError) as error:
            raise InputError(f"has a chat template that refuses a conversation: {error}") from None

    def _answers(self, turns: list[Turn], wanted: Sequence[int]) -> Iterator[tuple[int, int, int]]:
        """Yield where each turn's content starts and the turn ends, and the tokens to add."""
        whole = self._rendered(turns)
        for place in wanted:
            marked = [*turns[:place], {"role": "assistant", "content": _MARK}, *turns[place + 1 :]]
            before, _, after = self._rendered(marked).partition(_MARK)
            start, so_far = _shared(before, whole), self._rendered(turns[: place + 1])
            if whole.startswith(so_far):
                yield start, len(so_far), 0
                continue
            # Some templates write a last turn otherwise, or end it with an end-of-text token too.
            ending = self._rendered(marked[: place + 1]).partition(_MARK)[2]
            if not after.startswith(ending):
                ending = ending.rstrip().removesuffix(self.tokenizer.eos_token or "")
            end, more = len(whole) - _shared(after[::-1], whole[::-1]), _shared(ending, after)
            yield start, end + more, int(not more)

    def _conversation(self, turns: list[Turn]) -> Marked:
        if not self.tokenizer.chat_template:
            raise InputError(
                "has no chat template, which conversations need. Use an instruction-tuned model, "
                "or set tokenizer.chat_template and save it."
            )
        bare = [{key: turn[key] for key in turn if key != "tool_calls"} for turn in turns]
        has_calls = any(turn.get("tool_calls") for turn in turns)
        if has_calls and self._rendered(bare) == self._rendered(turns):
            raise InputError(
                'has a chat template that leaves out the "tool_calls" of a turn. Use a model that '
                "calls tools, or write each call into its turn's content."
            )
        answers = [n for n, turn in enumerate(turns) if turn["role"] == "assistant"]
        wanted = [n for n in answers if turns[n].pop("weight", 1)][: self.max_tokens]
        for place, turn in enumerate(turns):
            turn["content"] = self._clipped(turn["content"], keep_end=place < wanted[0])
        if wanted == answers and "endgeneration" in self.tokenizer.get_chat_template():
            found = self._rendered(
                turns, tokenize=True, return_dict=True, return_assistant_tokens_mask=True
            )
            return found["input_ids"], list(map(bool, found["assistant_masks"]))
        starts, ends, further = zip(*self._answers(turns, wanted), strict=True)
        ids, places = self._ids_and_places(self._rendered(turns), [*starts, *ends])
        counted = [False] * len(ids)
        for start, end, more in zip(places, places[len(starts) :], further, strict=False):
            counted[start : end + more] = [True] * len(ids[start : end + more])
        return ids, counted

    def _marked(self, prompt: str, text: str) -> Marked:
        if prompt == CONVERSATION:
            return self._conversation(json.loads(text))
        return self._joined(prompt, text)

    def _whole(self, prompt: str, text: str) -> Marked:
        ids, counted = self._marked(prompt, text)
        # Only a token that is used is a fault, since some tokenizers have a few to spare.
        if max(ids, default=0) >= self._vocabulary:
            raise InputError(
                f"has a tokenizer with more tokens than the model's {self._vocabulary:,}. Save the "
                "model with its own tokenizer, or after resize_token_embeddings."
            )
        return ids or [0], [False, *counted[1:]]

    def _shortened(self, ids: list[int], most: int) -> list[int]:
        """Keep a prompt's start token and its end."""
        start = len(self._opening) or int(ids[0] == self.tokenizer.bos_token_id)
        return ids if len(ids) <= most else [*ids[:start], *ids[len(ids) - most + start :]]

    def _encode(self, prompt: str, text: str) -> Encoded:
        ids, counted = self._whole(prompt, text)
        first, most = _first(counted), self.max_tokens
        # A long prompt leaves the answer at least half of the room.
        kept = self._shortened(ids[:first], max(most - len(ids) + first, most // 2))
        return Encoded(
            [*kept, *ids[first:]][:most], counted[first - len(kept) :][:most], len(ids) > most
        )

    def branching(self, prompt: str, answers: Sequence[str]) -> tuple[list[int], list[int]]:
        """Return the tokens with which all these answers begin, and the next token of each."""
        marked = (self._whole(prompt, answer) for answer in answers)
        rows = [ids[_first(counted) :] or [0] for ids, counted in marked]
        shared = min(_shared(*rows), min(map(len, rows)) - 1)
        return rows[0][:shared], [row[shared] for row in rows]

    def asking(self, prompt: str, answer: str, shared: list[int]) -> Encoded:
        """Encode a prompt so that only the token after its answers' `shared` ones is predicted."""
        ids, counted = self._whole(prompt, answer)
        start = self._shortened([*ids[: _first(counted)], *shared], self.max_tokens - 1)
        return Encoded(*_from(len(start), [*start, 0]))


class SeparateEncoder(TextEncoder):
    """Tokenizes a prompt and its answer apart, as the runs of earlier releases go on doing."""

    def _marked(self, prompt: str, text: str) -> Marked:
        if not (prompt and (before := self.tokenizer(self._clipped(prompt, True))["input_ids"])):
            return _from(0, self.tokenizer(self._clipped(text))["input_ids"])
        if len(before) > 1 and before[-1] in (*self._end, self.tokenizer.sep_token_id):
            before.pop()
        return _from(len(before), [*before, *self._ids(self._clipped(f" {text}")), *self._end])

    def _shortened(self, ids: list[int], most: int) -> list[int]:
        return ids[-most:]
