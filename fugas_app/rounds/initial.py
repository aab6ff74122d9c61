"""The model before any training: drawn from the seed, or read from a user's file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from clients.common.errors import InputError, listing, quoted
from clients.local.models import Standardise, build_model, get_arrays, trainable_flags
from clients.protocol.instructions import derive_seed
from clients.protocol.setup import Schema, Seal
from fugas_app.settings.keys import Settings
from fugas_app.store.tensors import ModelCard
from strategies.core.updates import Weights


def initial_model(
    settings: Settings,
    schema: Schema,
    seed: int,
    scaling: Sequence[tuple[float, float]] = (),
    load: bool = True,
    seals: Sequence[Seal] = (),
) -> tuple[ModelCard, Weights]:
    torch.manual_seed(derive_seed(seed, "initial"))
    model = build_model(settings.model, schema.shape, len(schema.classes))
    _try_out(model, settings, schema)
    for module in model.modules():
        if isinstance(module, Standardise) and scaling:
            module.centre, module.scale = torch.tensor(scaling).T.contiguous().unbind()
    if settings.weights and load:
        _load(model, Path(settings.weights))
    facts: dict[str, Any] = {
        "model": settings.model,
        **schema.model_dump(),
        "mean": settings.data.mean,
        "std": settings.data.std,
    }
    if settings.tracer.strength:  # What a site needs to check the file, with no server.
        reading = settings.data.model_dump(mode="json", exclude={"name", "path"})
        marks = [seal.model_dump() for seal in seals]
        facts["tracer"] = {
            "settings": settings.tracer.model_dump(),
            "data": reading,
            "seals": marks,
        }
    return ModelCard(tuple(model.state_dict()), trainable_flags(model), facts), get_arrays(model)


def _try_out(model: nn.Module, settings: Settings, schema: Schema) -> None:
    name, classes = quoted(settings.model), len(schema.classes)
    outputs, problems = None, []
    for dtype in (torch.float32, torch.int64):  # The second is for models that take token ids.
        try:
            with torch.no_grad():
                outputs = model.eval()(torch.zeros(2, *schema.shape, dtype=dtype))
            break
        except Exception as error:
            problems.append(str(error).split("\n")[0])
    if outputs is None:
        raise InputError(
            f"the model {name} cannot take samples of the shape {schema.shape}: {problems[0]}"
        )
    if not isinstance(outputs, torch.Tensor) or outputs.shape != (2, classes):
        got = tuple(outputs.shape[1:]) if isinstance(outputs, torch.Tensor) else "no tensor"
        raise InputError(f"the model {name} must return {classes} logits per sample, not {got}.")
    if not any(trainable_flags(model)):
        raise InputError(f"the model {name} has no trainable parameter.")
    if any(p.dtype != torch.float32 for p in model.parameters()):
        raise InputError(f"the model {name} must have float32 parameters.")


def _load(model: nn.Module, file: Path) -> None:
    try:
        stored = load_file(file)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"cannot read {file} as safetensors ({error}). Pickled checkpoints are never opened: "
            "save the state dict with safetensors.torch.save_file."
        ) from None
    own = model.state_dict()
    # Safetensors holds tied weights once, and converters often drop BatchNorm's counters.
    loaded = {own[name].data_ptr() for name in own.keys() & stored.keys()}
    missing = [n for n, v in own.items() if v.is_floating_point() and v.data_ptr() not in loaded]
    if missing or stored.keys() - own.keys():
        raise InputError(
            f"{file} does not fit the model. Missing: {listing(missing, 3)}. "
            f"Left over: {listing(stored.keys() - own.keys(), 3)}. Check the model setting."
        )
    for name, value in stored.items():
        if value.shape != own[name].shape:
            raise InputError(
                f"{file}: {quoted(name)} has the shape {tuple(value.shape)}, and the model needs "
                f"{tuple(own[name].shape)}. Check the model setting and data.classes."
            )
        if value.isnan().any():
            raise InputError(f"{file}: {quoted(name)} holds NaN.")
    model.load_state_dict(stored, strict=False)
