"""Warn of texts and tokenizers with which a language model would learn less than it seems to.

The warnings hold no text and no count, so the server may have them, and can merge the sites'.
"""

from collections.abc import Iterator

from clients.data.planted.canary_words import SECRETS
from clients.data.samples import PROMPT, TEXT, Samples
from clients.local.language_tokens import TextEncoder

_MOST_TRIED = 1000
_FEWEST_CHOICES = 8
"""A tokenizer of single letters still has 18 first tokens for the canaries' words."""


def _how_many(found: list[bool]) -> str:
    return "Most" if 2 * sum(found) > len(found) else "Some"


def text_cautions(encoder: TextEncoder, samples: Samples) -> Iterator[str]:
    """Warn of texts that are cut, have nothing to predict, or are mostly unknown tokens."""
    tried = samples[:: 1 + len(samples) // _MOST_TRIED].inputs()
    encoded = [encoder.encode(sample[PROMPT], sample[TEXT]) for sample in tried]
    if any(cut := [sample.is_cut for sample in encoded]):
        yield (
            f"{_how_many(cut)} texts are cut to {encoder.max_tokens} tokens, and the rest is "
            "neither trained on nor audited. Raise finetune.max-tokens, if the model takes more, "
            "or split the texts."
        )
    if any(idle := [len(sample.ids) <= sample.first for sample in encoded]):
        yield (
            f"{_how_many(idle)} texts have fewer than two tokens. They leave nothing to predict, "
            "so they teach nothing and are not audited."
        )
    ids = [token for sample in encoded for token in sample.ids[sample.first :]]
    tokenizer = encoder.tokenizer
    # GPT-2 knows every byte, and only has its end token for the unknown one too.
    is_distinct = tokenizer.unk_token_id != tokenizer.eos_token_id
    if is_distinct and 2 * ids.count(tokenizer.unk_token_id) > len(ids):
        yield (
            "The model's tokenizer does not know most of the texts' tokens. Is it for another "
            "language, or were the texts read in the wrong encoding?"
        )


def canary_cautions(encoder: TextEncoder) -> Iterator[str]:
    """Warn if the canaries could prove little or nothing with this tokenizer."""
    if len(set(encoder.branching(SECRETS)[1])) < _FEWEST_CHOICES:
        yield (
            "The model's tokenizer can hardly tell the canaries' English words apart, so they may "
            "never prove a request. Use another model, or set canaries.count=0."
        )
