"""Cut and pad texts so that a text's logits do not depend on the others in its batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from clients.common.errors import InputError

Tokens = dict[str, list[int]]
"""One text, as its tokenizer gives it: `input_ids`, and fields such as `attention_mask`."""


def clipped(tokenizer: Any, text: str, tokens: int, keep_end: bool = False) -> str:
    """Return a long text's start, or its end, with `tokens` and enough to spare.

    A tokenizer takes seconds and gigabytes for a book, even if it is told to truncate.
    """
    size = 64 * tokens
    while size < len(text):
        part = text[-size:] if keep_end else text[:size]
        if len(tokenizer(part)["input_ids"]) > 2 * tokens + 16:
            return part
        size *= 4
    return text


@dataclass(frozen=True)
class TextBatcher:
    """Turns texts into the padded tensors that one model takes."""

    tokenizer: Any
    max_tokens: int
    pads: bool = True
    """False for a model that sees padding, whose texts are batched only with those as long."""
    end_token: int | None = None
    """Set for T5 and BART, which refuse a batch whose texts differ in how often they hold it."""
    ids_only: bool = False
    """Whether to leave out the tokenizer's other fields, such as `token_type_ids`."""

    def tokenize(self, texts: Sequence[str]) -> list[Tokens]:
        """Tokenize each text. One that gives no token gets the padding token."""
        keep_end = self.tokenizer.truncation_side == "left"
        texts = [clipped(self.tokenizer, text, self.max_tokens, keep_end) for text in texts]
        fields = self.tokenizer(texts, truncation=True, max_length=self.max_tokens)
        names = ["input_ids"] if self.ids_only else list(fields)
        blank = {"input_ids": [self.tokenizer.pad_token_id], "attention_mask": [1]}
        return [
            {name: fields[name][row] or blank.get(name, [0]) for name in names}
            for row in range(len(texts))
        ]

    def batches(self, texts: Sequence[str], size: int) -> Iterator[tuple[list[int], Any]]:
        """Yield at most `size` texts of like length at a time: their rows, and their tensors."""
        tokens = self.tokenize(texts)
        ids = [own["input_ids"] for own in tokens]

        def must_share(row: int) -> tuple[int, int]:
            ends = 0 if self.end_token is None else ids[row].count(self.end_token)
            return ends, 0 if self.pads else len(ids[row])

        order = sorted(range(len(texts)), key=lambda row: (must_share(row), len(ids[row])))
        for _, group in groupby(order, must_share):
            alike = list(group)
            for start in range(0, len(alike), size):
                rows = alike[start : start + size]
                yield rows, self.tokenizer.pad([tokens[row] for row in rows], return_tensors="pt")


def _choose_padding_token(network: Any, tokenizer: Any) -> None:
    """Decoders often have none. Any token with an embedding serves, since it is masked."""
    rows = min(network.config.get_text_config().vocab_size, len(tokenizer))
    candidates = (
        tokenizer.pad_token_id,
        getattr(network.config, "pad_token_id", None),
        tokenizer.eos_token_id,
        tokenizer.unk_token_id,
    )
    usable = [token for token in candidates if token is not None and 0 <= token < rows]
    if not usable:
        raise InputError("its tokenizer has no token to pad with. Set its pad_token, and save it.")
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(usable[0])
    network.config.pad_token_id = network.config.get_text_config().pad_token_id = usable[0]


def _most_positions(network: Any) -> int | None:
    """Count the tokens that the model has positions for. RoBERTa's begin after the padding's."""
    positions = getattr(network.config, "max_position_embeddings", None)
    if positions is None or positions < 1:
        return None
    table = getattr(getattr(network.base_model, "embeddings", None), "position_embeddings", None)
    reserved = getattr(table, "padding_idx", None)
    return int(positions if reserved is None else positions - reserved - 1)


def most_tokens(network: Any, tokenizer: Any, wanted: int) -> int:
    """Return the length at which texts are cut: the wanted one, if the model can take it."""
    return int(min(wanted, tokenizer.model_max_length, _most_positions(network) or wanted))


@torch.no_grad()
def _harmless_side(network: Any, tokenizer: Any, max_tokens: int) -> str | None:
    """Find the side on which padding leaves the logits as they are, if there is one.

    A tokenizer's own side is no guide: decoders pad on the left for generating, which moves every
    token's position. Nor is the right always safe: XLNet reads the last position.
    """
    length = min(max_tokens // 2, 12)
    tokens = dict(tokenizer("the day was so very good " * 2, truncation=True, max_length=length))
    alone = network(**tokenizer.pad([tokens], return_tensors="pt")).logits
    for side in ("right", "left"):
        padded = tokenizer.pad(
            [tokens], "max_length", 2 * length, padding_side=side, return_tensors="pt"
        )
        if (network(**padded).logits - alone).abs().max() <= 1e-4 * alone.abs().max():
            return side
    return None


def batcher_for(network: Any, tokenizer: Any, max_tokens: int) -> TextBatcher:
    """Set up the padding of a model that was just loaded, and of its tokenizer."""
    _choose_padding_token(network, tokenizer)
    most = most_tokens(network, tokenizer, max_tokens)
    side = _harmless_side(network, tokenizer, most)
    tokenizer.padding_side = side or tokenizer.padding_side
    end_token = network.config.eos_token_id if network.config.is_encoder_decoder else None
    return TextBatcher(tokenizer, most, pads=side is not None, end_token=end_token)


def plain_batcher_for(network: Any, tokenizer: Any, max_tokens: int) -> TextBatcher:
    """Pad on the tokenizer's own side, whether or not that changes the logits."""
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    network.config.pad_token_id = tokenizer.pad_token_id
    return TextBatcher(tokenizer, min(max_tokens, tokenizer.model_max_length), ids_only=True)
