"""Build a site's model as the server has it, on its device."""

from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.numpy import load_file
from torch import nn

from clients.common.errors import InputError, quoted
from clients.common.references import PRETRAINED, is_reference
from clients.data.seeding import seed_everything
from clients.local.image_classifier import ImageClassifier, image_classifier
from clients.local.language_model import LanguageModel, language_model
from clients.local.model_adapter import adapt, as_ids, find_call_style
from clients.local.models import build_model, build_regressor
from clients.local.state_dict import (
    as_array,
    digest_of,
    load_named,
    send_only,
    sketch_of,
    sketches_agree,
    unsent_tensors,
)
from clients.local.text import TextClassifier, text_classifier
from clients.protocol.data_settings import DataSettings, FinetuneSettings
from clients.protocol.instructions import derive_seed
from clients.protocol.problems import LANGUAGE, REGRESSION
from clients.protocol.run_setup import SentLayers, Setup
from clients.protocol.schema import Schema


def is_built_in(model: str) -> bool:
    """Tell whether the `model` setting names one of the simple models that take any batch."""
    return not is_reference(model) and model.startswith(("auto", "cnn", "mlp", "resnet"))


def runs_channels_last(model: str) -> bool:
    """Tell whether the model is known to work, and be faster, on channels-last images."""
    return is_built_in(model) and model != "mlp"


def pretrained_model(
    name: str, schema: Schema, finetune: FinetuneSettings, data: DataSettings
) -> TextClassifier | ImageClassifier | LanguageModel:
    """Load ``hf:name`` or ``timm:name`` as a language model, or to classify texts or pictures."""
    if schema.task == LANGUAGE:
        return language_model(name.removeprefix("hf:"), finetune, schema.rules, schema.tokenizer)
    classes = len(schema.classes)
    if len(schema.shape) == 3:
        squash = schema.rules.squashes_pictures or schema.shape[1] == schema.shape[2]
        return image_classifier(name, classes, finetune, data.mean, data.std, squash)
    if not name.startswith("hf:"):
        raise InputError(f"the model {quoted(name)} is for pictures, and the samples are none.")
    if not schema.is_text:
        raise InputError(f"the model {quoted(name)} is for text or pictures. Set data.text-column.")
    name = name.removeprefix("hf:")
    return text_classifier(name, classes, finetune, schema.rules, schema.tokenizer)


def seeded_model(
    name: str, schema: Schema, finetune: FinetuneSettings, data: DataSettings, seed: int
) -> nn.Module:
    """Build the model with initial weights that are the same in every process."""
    seed_everything(derive_seed(seed, "initial"))
    if name.startswith(PRETRAINED):
        return pretrained_model(name, schema, finetune, data)
    if schema.task == REGRESSION:
        return build_regressor(name, schema.shape, schema.target_centre, schema.target_scale)
    return build_model(name, schema.shape, schema.outputs)


def _are_the_servers(frozen: dict[str, torch.Tensor], sent: SentLayers) -> bool:
    if digest_of(frozen) == sent.digest:
        return True
    arrays = ((name, as_array(value)) for name, value in frozen.items())
    return bool(sent.sketch) and sketches_agree(sketch_of(arrays), sent.sketch)


def _keep_frozen_layers_here(model: nn.Module, sent: SentLayers) -> None:
    """Leave the frozen layers out of messages, and check that they equal the server's."""
    send_only(model, sent.layers)
    try:
        if sent.file:
            load_named(model, load_file(sent.file))
        same = _are_the_servers(unsent_tensors(model), sent)
    except (KeyError, OSError, SafetensorError):
        same = False
    if not same:
        raise InputError(
            "the model's frozen weights here are not the run's. Give this site the same files and "
            "libraries, or begin a run with send-frozen=true."
        )


def site_model(setup: Setup, device: torch.device, seed: int | None = None) -> nn.Module:
    """Build the run's model on a device. Another `seed` gives a copy for `try_out` alone."""
    assert setup.agreed is not None
    model = seeded_model(
        setup.model, setup.agreed, setup.finetune, setup.data, setup.seed if seed is None else seed
    )
    if setup.residence and seed is None:
        _keep_frozen_layers_here(model, setup.residence)
    model.to(device)
    return model.to(memory_format=torch.channels_last) if runs_channels_last(setup.model) else model


def adapt_to_inputs(model: nn.Module, inputs: Any, setup: Setup) -> None:
    """Adapt a model to the form of its inputs, unless that has been done."""
    takes_them = is_built_in(setup.model) and isinstance(inputs, torch.Tensor)
    if takes_them or "_fugas_hooks" in vars(model) or isinstance(model, LanguageModel):
        return
    try:
        style = find_call_style(model, inputs)
    except InputError as error:
        raise InputError(f"the model {quoted(setup.model)} {error}") from None
    if style is as_ids and setup.tracer.strength:
        raise InputError("no noise can be added to token ids. Set tracer.strength=0.")
    if style is as_ids and setup.canaries.count:
        raise InputError("no canaries can be made of token ids. Set canaries.count=0.")
    adapt(model, style, setup.data.has_classes)
    vars(model)["_fugas_hooks"] = True
