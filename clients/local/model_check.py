"""Try a model on a site's own samples, so that what cannot work is refused before training."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from clients.common.errors import InputError
from clients.common.tracebacks import own_frames
from clients.data.samples import TEXT
from clients.data.seeding import seed_everything
from clients.local.evaluator import Evaluator
from clients.local.memory import memory_problem
from clients.local.state_dict import copy_of, tensors_of
from clients.local.text import TextClassifier

_TEXTS_TRIED = 64


def _outputs(model: nn.Module, inputs: Any, count: int, classes: int, training: bool) -> Tensor:
    case = "in training mode" if training else f"on a batch of {count}"
    seed_everything(0)
    try:
        outputs = model.train(training)(inputs)
    except Exception as error:
        if memory_problem(error):
            raise
        problem = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise InputError(f"fails {case}: {problem}{own_frames(error)}") from None
    if not isinstance(outputs, Tensor):
        raise InputError(f"must return logits, not {type(outputs).__name__}.")
    if len(outputs) != count:
        raise InputError(f"loses the batch's axis {case}. Does it call squeeze() with no argument?")
    if outputs.shape[1:] != (classes,):
        raise InputError(
            f"must return {classes} logits per sample, not {tuple(outputs.shape[1:])}."
        )
    return outputs


@torch.no_grad()
def try_out(evaluator: Evaluator, reseeded: nn.Module | None) -> Iterator[str]:
    """Raise if the model cannot work on the site's data, and yield warnings if it may not.

    `reseeded` is the same model built from another seed. It shows random values that are missing
    from the state dict.
    """
    model = copy_of(evaluator.model)
    classes = len(evaluator.site.train.classes)
    count = 2
    inputs = evaluator.first_inputs(count, planted=True)
    outputs = _outputs(model, inputs, count, classes, training=False)
    _outputs(model, evaluator.first_inputs(1), 1, classes, training=False)
    if reseeded is not None:
        reseeded.load_state_dict(tensors_of(model), strict=False)
        if not _outputs(reseeded, inputs, count, classes, training=False).allclose(
            outputs, 1e-4, 1e-5, True
        ):
            raise InputError(
                "draws values that are not in its state dict, so each process, and the export, "
                "would get another model. Make them a persistent buffer, or give them a seed."
            )
    _outputs(model, inputs, count, classes, training=True)
    if isinstance(model, TextClassifier):
        texts = evaluator.first_inputs(_TEXTS_TRIED)[TEXT]
        if (share := model.unknown_share(texts)) > 0.5:
            yield (
                f"The model's tokenizer does not know {share:.0%} of the texts' tokens. Is it for "
                "another language, or were the texts read in the wrong encoding?"
            )
    elif (outputs >= 0).all() and outputs.float().sum(dim=1).allclose(
        torch.ones((), device=outputs.device), atol=1e-3
    ):
        yield (
            "The model seems to return probabilities. The loss applies a softmax itself, so it "
            "will train badly. Remove the model's last softmax."
        )
