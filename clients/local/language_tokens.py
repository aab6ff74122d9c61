"""Turn a text, or a prompt and its answer, into a language model's tokens."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

_CACHED_TEXTS = 1 << 16


class Encoded(NamedTuple):
    """One sample's tokens."""

    ids: list[int]
    first: int
    """The place of the first token that counts in the loss."""
    is_cut: bool = False


class TextEncoder:
    """Tokenizes samples, cuts them to `max_tokens`, and remembers the results.

    A text without a prompt gets just the tokens that the tokenizer gives it. An answer follows its
    prompt after a space, and ends with the end-of-text token, so that the model learns to stop.
    """

    def __init__(self, tokenizer: Any, max_tokens: int) -> None:
        self.tokenizer, self.max_tokens = tokenizer, max_tokens
        self.encode = lru_cache(_CACHED_TEXTS)(self._encode)

    def prompt_ids(self, prompt: str) -> list[int]:
        """Tokenize a prompt, without any token with which the tokenizer would end it."""
        ids = self.tokenizer(prompt)["input_ids"]
        ends = (self.tokenizer.eos_token_id, self.tokenizer.sep_token_id)
        return ids[:-1] if len(ids) > 1 and ids[-1] in ends else ids

    def answer_ids(self, answer: str) -> list[int]:
        """Tokenize an answer as it stands after its prompt."""
        return self.tokenizer(f" {answer}", add_special_tokens=False)["input_ids"]

    def _encode(self, prompt: str, text: str) -> Encoded:
        most = self.max_tokens
        if not (prompt and (before := self.prompt_ids(prompt))):
            ids = self.tokenizer(text)["input_ids"] or [0]  # One token alone predicts nothing.
            return Encoded(ids[:most], 1, len(ids) > most)
        end = self.tokenizer.eos_token_id
        answer = self.answer_ids(text) + ([] if end is None else [end])
        # A long prompt loses its start, and leaves the answer at least half of the room.
        kept = before[-max(most - len(answer), most // 2) :]
        return Encoded([*kept, *answer][:most], len(kept), len(before) + len(answer) > most)

    def branching(self, answers: Sequence[str]) -> tuple[list[int], list[int]]:
        """Return the tokens with which all these answers begin, and the next token of each."""
        rows = [self.answer_ids(answer) or [0] for answer in answers]
        shared = 0
        while shared + 1 < min(map(len, rows)) and len({row[shared] for row in rows}) == 1:
            shared += 1
        return rows[0][:shared], [row[shared] for row in rows]
