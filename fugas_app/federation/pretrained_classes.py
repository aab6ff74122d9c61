"""Give a new run the classes of the finished Hugging Face classifier that it starts from."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from clients.common.errors import InputError, quoted, quoted_list
from fugas_app.settings.keys import Settings
from fugas_app.store.tensors import read_facts


def _output_names(settings: Settings) -> tuple[str, ...]:
    """Name the starting model's outputs, in their order. A model with no head has none."""
    if (
        not settings.model.startswith("hf:")
        or settings.model.startswith("hf:timm/")
        or settings.is_exact
        or not settings.data.has_classes
    ):
        return ()
    if settings.weights:
        with suppress(InputError, KeyError, TypeError):  # Only our own exports name their classes.
            return tuple(read_facts(Path(settings.weights))["classes"])
    from clients.local.pretrained import output_names  # Late, since it imports torch.

    return output_names(settings.model.removeprefix("hf:"))


def _matched(classes: Sequence[str], outputs: Sequence[str]) -> tuple[str, ...] | None:
    """Return the outputs' names as the data spells them, or None if a class has no output."""
    folded = {name.casefold(): name for name in classes}
    spelt = tuple(n if n in classes else folded.get(n.casefold(), n) for n in outputs)
    return spelt if set(classes) <= set(spelt) and len(set(spelt)) == len(spelt) else None


def in_the_models_order(classes: tuple[str, ...], settings: Settings) -> tuple[str, ...]:
    """Return the model's own classes if they include the data's, so that its head stays right."""
    if settings.weights and settings.data.classes:
        return classes
    matched = _matched(classes, _output_names(settings))
    if not settings.data.classes:
        return matched or classes
    if matched and len(matched) == len(classes) and matched != classes:
        raise InputError(
            f"data.classes has another order than the outputs of {quoted(settings.model)}, which "
            f"would swap their meanings. Unset it, or set data.classes={','.join(matched)}."
        )
    return classes


def head_warnings(classes: tuple[str, ...], settings: Settings) -> list[str]:
    """Say so if a finished classifier's outputs do not have the names of the run's classes."""
    outputs = () if settings.weights else _output_names(settings)
    unnumbered = [re.sub(r"^LABEL_", "", name) for name in outputs]
    if not outputs or classes in (_matched(classes, outputs), tuple(unnumbered)):
        return []
    if len(outputs) != len(classes):
        return [
            f"The model has outputs for {quoted_list(outputs)}, and the run has {len(classes)} "
            "classes, so the model's last layer starts anew."
        ]
    pairs = [f"{quoted(a)} as {quoted(b)}" for a, b in zip(classes, outputs, strict=True)]
    return [
        "The data's labels are not the model's, so they are matched by their order: "
        f"{', '.join(pairs[:10])}. If that is wrong, rename them with data.label-map, or order "
        "them with data.classes."
    ]
