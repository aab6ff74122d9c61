"""Try a model on a site's own samples, so that what cannot work is refused before training."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from clients.common.errors import InputError, own_frames, quoted
from clients.data.planted.canary_words import SECRETS
from clients.data.samples import PROMPT, TEXT, Samples
from clients.data.seeding import seed_everything
from clients.local.evaluator import Evaluator
from clients.local.language_model import LanguageModel
from clients.local.memory import memory_problem
from clients.local.problems.supervised import CLASSIFYING
from clients.local.state_dict import copy_of, tensors_of
from clients.local.text import TextClassifier
from clients.local.text_encoder import TextEncoder
from clients.protocol.problems import ACCURACY, LOSS, WEIGHT

_TEXTS_TRIED = 64
_MOST_TRIED = 1000
_FEWEST_CHOICES = 8
"""A tokenizer of single letters still has 18 first tokens for the canaries' words."""


@contextmanager
def _trying(case: str) -> Iterator[None]:
    """Make what is drawn within the block repeatable, and refuse a model that fails there."""
    seed_everything(0)
    try:
        yield
    except Exception as error:
        if memory_problem(error) or isinstance(error, InputError):
            raise
        problem = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise InputError(f"fails {case}: {problem}{own_frames(error)}") from None


def _outputs(model: nn.Module, inputs: Any, count: int, classes: int, training: bool) -> Tensor:
    case = "in training mode" if training else f"on a batch of {count}"
    with _trying(case):
        outputs = model.train(training)(inputs)
    if not isinstance(outputs, Tensor):
        raise InputError(f"must return logits, not {type(outputs).__name__}.")
    if len(outputs) != count:
        raise InputError(f"loses the batch's axis {case}. Does it call squeeze() with no argument?")
    if outputs.shape[1:] != (classes,):
        raise InputError(
            f"must return {classes} logits per sample, not {tuple(outputs.shape[1:])}."
        )
    return outputs


def _are_probabilities(outputs: Tensor) -> bool:
    sums = outputs.float().sum(dim=1)
    return bool((outputs >= 0).all()) and sums.allclose(torch.ones_like(sums), atol=1e-3)


def _losses(evaluator: Evaluator, model: nn.Module, count: int, training: bool) -> Tensor:
    with _trying("in its task"):
        found = evaluator.problem.measures(
            model.train(training), evaluator.first_batch(count, True)
        )
    for name in {LOSS, *found}:
        if getattr(found.get(name), "shape", None) != (count,):
            raise InputError(
                f"has a task that must give one {quoted(name)} for each sample, in a tensor of the "
                f'shape ({count},). Does it lack reduction="none"?'
            )
    if ACCURACY in found and not all(0 <= share <= 1 for share in found[ACCURACY]):
        raise InputError(f"has a task whose {quoted(ACCURACY)} must lie between 0 and 1.")
    if WEIGHT in found and not all(weight >= 0 for weight in found[WEIGHT]):
        raise InputError(
            f"has a task whose {quoted(WEIGHT)} is negative. That says how much a sample counts "
            "in a mean, so give any other figure another name."
        )
    return found[LOSS]


def _how_many(found: list[bool]) -> str:
    return "Most" if 2 * sum(found) > len(found) else "Some"


def _text_cautions(encoder: TextEncoder, samples: Samples) -> Iterator[str]:
    """Warn of texts that are cut, have nothing to predict, or are mostly unknown tokens.

    The warnings hold no text and no count, so the server may have them, and can merge the sites'.
    """
    tried = samples[:: 1 + len(samples) // _MOST_TRIED].inputs()
    encoded = [encoder.encode(sample[PROMPT], sample[TEXT]) for sample in tried]
    if any(cut := [sample.is_cut for sample in encoded]):
        yield (
            f"{_how_many(cut)} texts are cut to {encoder.max_tokens} tokens, and the rest is "
            "neither trained on nor audited. Raise finetune.max-tokens, if the model takes more, "
            "or split the texts."
        )
    if any(idle := [not any(sample.counted) for sample in encoded]):
        yield (
            f"{_how_many(idle)} texts have fewer than two tokens. They leave nothing to predict, "
            "so they teach nothing and are not audited."
        )
    ids = [token for sample in encoded for token in compress(sample.ids, sample.counted)]
    tokenizer = encoder.tokenizer
    # GPT-2 knows every byte, and only has its end token for the unknown one too.
    is_distinct = tokenizer.unk_token_id != tokenizer.eos_token_id
    if is_distinct and 2 * ids.count(tokenizer.unk_token_id) > len(ids):
        yield (
            "The model's tokenizer does not know most of the texts' tokens. Is it for another "
            "language, or were the texts read in the wrong encoding?"
        )


def _canary_cautions(encoder: TextEncoder) -> Iterator[str]:
    """Warn if the canaries could prove little or nothing with this tokenizer."""
    if len(set(encoder.branching("Password:", SECRETS)[1])) < _FEWEST_CHOICES:
        yield (
            "The model's tokenizer can hardly tell the canaries' English words apart, so they may "
            "never prove a request. Use another model, or set canaries.count=0."
        )


@torch.no_grad()
def try_out(evaluator: Evaluator, reseeded: nn.Module | None, has_canaries: bool) -> Iterator[str]:
    """Raise if the model cannot work on the site's data, and yield warnings if it may not.

    `reseeded` is the same model built from another seed. It shows random values that are missing
    from the state dict.
    """
    model = copy_of(evaluator.model)
    classes = evaluator.site.outputs
    inputs = evaluator.first_inputs(2, planted=True)

    def run(model: nn.Module, count: int, training: bool) -> Tensor:
        if evaluator.problem is not CLASSIFYING:
            return _losses(evaluator, model, count, training)
        batch = inputs if count == 2 else evaluator.first_inputs(count)
        return _outputs(model, batch, count, classes, training)

    outputs = run(model, 2, training=False)
    run(model, 1, training=False)
    if reseeded is not None:
        reseeded.load_state_dict(tensors_of(model), strict=False)
        if not run(reseeded, 2, training=False).allclose(outputs, 1e-4, 1e-5, True):
            raise InputError(
                "draws values that are not in its state dict, so each process, and the export, "
                "would get another model. Make them a persistent buffer, or give them a seed."
            )
    run(model, 2, training=True)
    if isinstance(model, LanguageModel):
        yield from _text_cautions(model.encoder, evaluator.site.train)
        if has_canaries:
            yield from _canary_cautions(model.encoder)
    elif isinstance(model, TextClassifier):
        texts = evaluator.first_inputs(_TEXTS_TRIED)[TEXT]
        if (share := model.unknown_share(texts)) > 0.5:
            yield (
                f"The model's tokenizer does not know {share:.0%} of the texts' tokens. Is it for "
                "another language, or were the texts read in the wrong encoding?"
            )
    elif evaluator.problem is CLASSIFYING and _are_probabilities(outputs):
        yield (
            "The model seems to return probabilities. The loss applies a softmax itself, so it "
            "will train badly. Remove the model's last softmax."
        )
