"""The model before any training: drawn from the seed, or read from a user's file."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from torch.nn.parameter import is_lazy

from clients.common.errors import InputError, quoted, quoted_list
from clients.common.references import is_reference
from clients.local.model_adapter import find_call_style
from clients.local.model_setup import seeded_model
from clients.local.models import Standardise
from clients.local.state_dict import (
    as_array,
    changing_layers,
    digest_of,
    get_arrays,
    send_only,
    sent_tensors,
    sketch_of,
    tensors_of,
    trainable_flags,
    transposed_layers,
    unsent_tensors,
)
from clients.protocol.run_setup import KeyFingerprint, SentLayers
from clients.protocol.schema import Schema
from fugas_app.federation.pretrained_classes import head_warnings
from fugas_app.settings.keys import Settings
from fugas_app.store.files import DamageError
from fugas_app.store.tensors import ModelCard, read_arrays, read_facts
from strategies.core.updates import Vector, Weights

_WRAPPERS = r"^(module\.|_orig_mod\.)+"


class InitialModel(NamedTuple):
    """A run's starting model, split into the arrays that are sent and those that stay frozen."""

    card: ModelCard
    weights: Weights
    frozen: dict[str, Vector]
    """The arrays that are not sent in messages."""
    from_file: bool
    """Whether sites must read the frozen arrays from the run, as the model's code gives others."""
    cautions: list[str]
    """What the user should be warned of, if the model is new."""

    def sent_layers(self, frozen_file: Path) -> SentLayers | None:
        """Describe to clients which layers messages carry, or return None if they carry all."""
        if (digest := self.card.facts.get("frozen")) is None:
            return None
        if self.from_file:
            return SentLayers(layers=self.card.layers, digest=digest, file=str(frozen_file))
        # A run that goes on uses its stored copy, since it may have begun on another processor.
        frozen = self.frozen
        with suppress(DamageError):  # Sites whose digest is right can do without the sketch.
            frozen = frozen or read_arrays(frozen_file)[0]
        sketch = sketch_of(frozen.items()) if frozen else ()
        return SentLayers(layers=self.card.layers, digest=digest, sketch=sketch)


def _facts(
    settings: Settings, schema: Schema, fingerprints: Sequence[KeyFingerprint]
) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "model": settings.model,
        **schema.model_dump(exclude=set() if schema.features else {"features"}),
        "mean": settings.data.mean,
        "std": settings.data.std,
    }
    reading = {"missing", "not_missing", "date_format", "decimal"}
    if table := settings.data.model_dump(include=reading, exclude_defaults=True):
        facts["table"] = table  # For `prepare_rows`.
    if settings.is_pretrained:
        facts["finetune"] = settings.finetune.model_dump(exclude_none=True)
    if settings.tracer.strength:  # What a site needs to check the file, with no server.
        facts["tracer"] = {
            "settings": settings.tracer.model_dump(),
            "data": settings.data.model_dump(mode="json", exclude={"name", "path"}),
            "seals": [fingerprint.model_dump() for fingerprint in fingerprints],
        }
    if settings.canaries.count:  # Only the keys' public names, by which a site knows its own.
        keys = [fingerprint.key for fingerprint in fingerprints]
        facts["canaries"] = {"count": settings.canaries.count, "keys": keys}
    return facts


def _built(settings: Settings, schema: Schema, seed: int) -> nn.Module:
    model = seeded_model(settings.model, schema, settings.finetune, settings.data, seed)
    name = quoted(settings.model)
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError(
            f"the model {name} is TorchScript, which takes no hooks. Return the plain module."
        )
    if any(p.dtype != torch.float32 for p in model.parameters()):
        raise InputError(f"the model {name} must have float32 parameters.")
    if any(map(is_lazy, tensors_of(model).values())):
        try:
            find_call_style(model, torch.zeros(2, *schema.shape))
        except InputError as error:
            raise InputError(f"the model {name} {error}") from None
    if not any(p.requires_grad for p in model.parameters()):
        raise InputError(f"the model {name} has no trainable parameter.")
    return model


def parameter_shapes(settings: Settings, schema: Schema) -> list[torch.Size]:
    """List the shapes of the parameters that the model has for this schema."""
    return [parameter.shape for parameter in _built(settings, schema, 0).parameters()]


def _unlike_at_sites(model: nn.Module, settings: Settings, schema: Schema, seed: int) -> set[str]:
    """The frozen arrays that a site would not get from building the model itself."""
    if not (frozen := unsent_tensors(model)) or not (
        settings.weights or is_reference(settings.model)
    ):
        return set()
    theirs = tensors_of(_built(settings, schema, seed))
    return {name for name, value in frozen.items() if not torch.equal(value, theirs[name])}


def initial_model(
    settings: Settings,
    schema: Schema,
    seed: int,
    scaling: Sequence[tuple[float, float]] = (),
    load: bool = True,
    fingerprints: Sequence[KeyFingerprint] = (),
    like: Path | None = None,
    simulated: bool = True,
    redraw: int | None = None,
) -> InitialModel:
    """Build the starting model, and decide which of its arrays are sent in messages.

    `like` is a model file of the run, if it has one. The same arrays are then sent as before.
    `redraw` is another seed for the trainable weights. Sites build the frozen ones from `seed`.
    """
    model = _built(settings, schema, seed)
    facts = _facts(settings, schema, fingerprints)
    for module in model.modules():
        if isinstance(module, Standardise) and scaling:
            module.centre, module.scale = torch.tensor(scaling).T.contiguous().unbind()
    if redraw is not None:
        drawn = _built(settings, schema, redraw).parameters()
        for own, new in zip(model.parameters(), drawn, strict=True):
            own.data = new.data if own.requires_grad else own.data
    if settings.weights and load:
        _load(model, Path(settings.weights))
    if like is not None:
        stored = read_facts(like)
        if unknown := set(stored["layers"]) - tensors_of(model).keys():
            raise InputError(
                f"the model has changed since {like} was written: it lacks "
                f"{quoted_list(unknown, 3)}."
            )
        send_only(model, stored["layers"])
        facts |= {
            key: stored[key] for key in ("frozen", "frozen-from-file", "tied") if key in stored
        }
    else:
        send_only(model, changing := changing_layers(model))
        unlike = (
            set(unsent_tensors(model))
            if settings.send_frozen
            else _unlike_at_sites(model, settings, schema, seed)
        )
        from_file = bool(unlike) and simulated and not settings.send_frozen
        send_only(
            model,
            [n for n in tensors_of(model) if n in changing or (n in unlike and not from_file)],
        )
        owner = {id(value): name for name, value in reversed(sent_tensors(model).items())}
        if sent_tensors(model).keys() != tensors_of(model).keys():
            tied = {
                n: owner[id(v)] for n, v in tensors_of(model).items() if owner.get(id(v), n) != n
            }
            facts |= {
                "frozen": digest_of(unsent_tensors(model)),
                "frozen-from-file": from_file,
                "tied": tied,
            }
    card = ModelCard(
        tuple(sent_tensors(model)), trainable_flags(model), facts, transposed_layers(model)
    )
    frozen = (
        {name: as_array(value) for name, value in unsent_tensors(model).items()}
        if like is None
        else {}
    )
    cautions = head_warnings(schema.classes, settings) if like is None else []
    from_file = facts.get("frozen-from-file", False)
    return InitialModel(card, get_arrays(model), frozen, from_file, cautions)


def _load(model: nn.Module, file: Path) -> None:
    try:
        stored = load_file(file)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"cannot read {file} as safetensors ({error}). Pickled checkpoints are never opened: "
            "save the state dict with safetensors.torch.save_file."
        ) from None
    own = tensors_of(model)
    if not own.keys() & stored.keys():  # DataParallel and torch.compile add a prefix.
        bare = {re.sub(_WRAPPERS, "", name): name for name in own}
        stored = {bare.get(re.sub(_WRAPPERS, "", name), name): v for name, v in stored.items()}
    # Safetensors holds tied weights once, and converters often drop BatchNorm's counters.
    loaded = {own[name].data_ptr() for name in own.keys() & stored.keys()}
    missing = [n for n, v in own.items() if v.is_floating_point() and v.data_ptr() not in loaded]
    if missing or stored.keys() - own.keys():
        raise InputError(
            f"{file} does not fit the model. Missing: {quoted_list(missing, 3)}. "
            f"Left over: {quoted_list(stored.keys() - own.keys(), 3)}. Check the model setting."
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
