"""Predict with an exported exact head."""

import json
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from safetensors import safe_open

from clients.common.errors import InputError, quoted
from clients.data.samples import Array
from clients.exact.features import from_0_to_1
from clients.protocol.data_settings import FinetuneSettings
from clients.protocol.problems import REGRESSION
from clients.protocol.random_features import column_features, probabilities, scores, vector_features


def _vectors(facts: dict[str, Any], samples: list[Any], model: str | None) -> Array:
    from clients.exact.backbones import load_backbone  # Late, since it imports torch.

    about = facts["backbone"]
    is_text = "max-tokens" in about
    sizes = {"max_tokens": about["max-tokens"]} if is_text else {"image_size": about["crop"]}
    backbone = load_backbone(model or facts["model"], is_text, FinetuneSettings(**sizes), "auto")
    if backbone.facts["weights-sha256"] != about["weights-sha256"]:
        raise InputError(
            f"{quoted(model or facts['model'])} has other weights than the head's had."
        )
    if not is_text:  # A picture of PIL's may have a palette, or a channel for transparency.
        pictures = (each.convert("RGB") if hasattr(each, "convert") else each for each in samples)
        samples = [from_0_to_1(np.atleast_3d(picture)) for picture in pictures]
    return np.stack(backbone.vectors(samples))


def predict_exact(
    head_file: str | os.PathLike[str], samples: Iterable[Any], model: str | None = None
) -> list[dict[str, float]]:
    """Return each sample's probabilities by class, from the exact head in `head_file`.

    A sample is a table's row as a dict, a text, a picture (PIL's, or height × width × channels), or
    an array. `model` says where the pretrained model is, if it has moved since the training. In
    a regression, each sample's dict has the one key "prediction".
    """
    with safe_open(os.fspath(head_file), framework="numpy") as file:
        facts = json.loads((file.metadata() or {}).get("fugas", "{}"))
        if facts.get("mode") != "exact":
            raise InputError(f"{head_file} is not an exact head that fugas export wrote.")
        head = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if not (given := list(samples)):
        return []
    if facts["backbone"]:
        features = vector_features(_vectors(facts, given, model), head)
    elif facts["kinds"]:
        from clients.data.tables.inference import read_rows  # Late, since it imports Arrow.

        kinds = dict(zip(facts["columns"], facts["kinds"], strict=True))
        values, found = read_rows(given, facts["columns"], kinds, facts["table"])
        for (name, kind), column in zip(kinds.items(), found, strict=True):
            if column.kind not in (kind, "truth", "empty") and kind != "empty":
                raise InputError(f"the column {quoted(name)} is a {kind}, not a {column.kind}.")
        categories = np.array([column.kind == "category" for column in found])
        features = column_features(values, categories, head["inputs"], head)
    else:
        values = np.array([np.ravel(sample) for sample in given], np.float32)
        if values.shape[1] != (width := len(head["projection"])):
            raise InputError(
                f"a sample needs {width:,} values, and these have {values.shape[1]:,}."
            )
        if facts["columns"]:
            features = column_features(values, np.zeros(width, bool), head["inputs"], head)
        else:
            features = vector_features(values, head)
    if facts.get("task") == REGRESSION:
        return [{"prediction": value} for value in scores(features, head)[:, 0].tolist()]
    rows = probabilities(features, head).tolist()
    return [dict(zip(facts["classes"], row, strict=True)) for row in rows]
