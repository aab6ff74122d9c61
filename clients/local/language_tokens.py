"""Turn a text, or a prompt and its answer, into a language model's tokens."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from clients.common.errors import InputError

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

    def __init__(self, tokenizer: Any, max_tokens: int, vocabulary: int) -> None:
        """`vocabulary` is how many tokens the model has embeddings for."""
        self.tokenizer, self.max_tokens, self._vocabulary = tokenizer, max_tokens, vocabulary
        self.encode = lru_cache(_CACHED_TEXTS)(self._encode)

    def _ids(self, text: str, special: bool = True) -> list[int]:
        ids = self.tokenizer(text, add_special_tokens=special)["input_ids"]
        # Only a token that is used is a fault, since some tokenizers have a few to spare.
        if max(ids, default=0) >= self._vocabulary:
            raise InputError(
                f"has a tokenizer with more tokens than the model's {self._vocabulary:,}. Save the "
                "model with its own tokenizer, or after resize_token_embeddings."
            )
        return ids

    def prompt_ids(self, prompt: str) -> list[int]:
        """Tokenize a prompt, without any token with which the tokenizer would end it."""
        ids = self._ids(prompt)
        ends = (self.tokenizer.eos_token_id, self.tokenizer.sep_token_id)
        return ids[:-1] if len(ids) > 1 and ids[-1] in ends else ids

    def answer_ids(self, answer: str) -> list[int]:
        """Tokenize an answer as it stands after its prompt."""
        return self._ids(f" {answer}", special=False)

    def _encode(self, prompt: str, text: str) -> Encoded:
        most = self.max_tokens
        if not (prompt and (before := self.prompt_ids(prompt))):
            ids = self._ids(text) or [0]  # One token alone predicts nothing.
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
