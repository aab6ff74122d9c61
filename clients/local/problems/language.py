"""The task of predicting a text's next token, and the measures of what a model can recite."""

import math
from collections.abc import Collection
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from clients.data.planted.canary_words import SECRETS
from clients.data.samples import PROMPT
from clients.local.batches import Batch
from clients.local.language_model import LanguageModel
from clients.local.problems.base import ProblemWithLogits
from clients.protocol.problems import ACCURACY, EXTRACTION, LOSS, MIN_K, WEIGHT

MIN_K_SHARE = 0.4


def exact_memorisation(hits: Tensor) -> float:
    """The share of tokens that are the model's first guess (Tirumala et al., 2022)."""
    return float(hits.float().mean())


def extraction_strength(hits: Tensor) -> float:
    """1 − k/n, where every guess after the first k tokens is right (Carlini et al., 2021)."""
    return float(hits.flip(0).cumprod(0).float().mean())


def min_k(losses: Tensor) -> float:
    """The mean loss of the least likely tokens (Shi et al., 2024). It is low for seen text."""
    count = max(math.floor(MIN_K_SHARE * len(losses)), 1)
    return float(losses.topk(count).values.mean())


def token_measures(logits: Tensor, tokens: Tensor, ends: Collection[int] = ()) -> dict[str, float]:
    """Measure one text, from the logits that precede each of its tokens.

    The tokens in `ends` count in the loss alone. A model can recite a text and not stop after it.
    """
    found = dict.fromkeys((LOSS, WEIGHT, ACCURACY, EXTRACTION, MIN_K), 0.0)
    losses = functional.cross_entropy(logits, tokens, reduction="none")
    if len(tokens):
        found |= {LOSS: float(losses.mean()), WEIGHT: len(tokens)}
    if own := [place for place, token in enumerate(tokens.tolist()) if token not in ends]:
        hits = (logits.argmax(dim=1) == tokens)[own]
        found |= {ACCURACY: exact_memorisation(hits), EXTRACTION: extraction_strength(hits)}
        found[MIN_K] = min_k(losses[own])
    return found


def summed_losses(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return each text's summed negative log-likelihood L, and its number of tokens n."""
    rows, sums, lengths = [], [], []
    for group in cast(LanguageModel, model).predict(batch.inputs):
        losses = functional.cross_entropy(group.logits, group.tokens, reduction="none")
        rows += group.rows
        sums += [own.sum() for own in losses.split(group.lengths)]
        lengths += group.lengths
    order = torch.tensor(rows).argsort().to(batch.labels.device)
    return torch.stack(sums)[order], torch.tensor(lengths, device=order.device)[order]


class Language(ProblemWithLogits):
    """Cross-entropy on each token of a text. A prompt's tokens do not count."""

    def logits(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        groups = list(cast(LanguageModel, model).predict(batch.inputs))
        return torch.cat([g.logits for g in groups]), torch.cat([g.tokens for g in groups])

    def losses(self, model: nn.Module, batch: Batch) -> Tensor:
        sums, lengths = summed_losses(model, batch)
        return sums / lengths.clamp(min=1)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """The mean over the batch's tokens, as `transformers` has it."""
        sums, lengths = summed_losses(model, batch)
        return sums.sum() / lengths.sum().clamp(min=1)

    def measures(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        found: dict[int, dict[str, float]] = {}
        ends = cast(LanguageModel, model).encoder.ends
        for group in cast(LanguageModel, model).predict(batch.inputs):
            texts = zip(
                *(t.split(group.lengths) for t in (group.logits, group.tokens)), strict=True
            )
            found |= {
                row: token_measures(logits, tokens, ends)
                for row, (logits, tokens) in zip(group.rows, texts, strict=True)
            }
        return {
            name: torch.tensor([found[row][name] for row in sorted(found)]) for name in found[0]
        }

    def canary_logits(self, model: nn.Module, batch: Batch) -> Tensor:
        return cast(LanguageModel, model).answer_logits(batch.inputs[PROMPT], SECRETS)
