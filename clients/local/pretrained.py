"""Load a Hugging Face model, its tokenizer and the names of its outputs."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from clients.common.errors import InputError, quoted, quoted_list
from clients.local.memory import memory_problem

T = TypeVar("T")


class Pretrained(NamedTuple):
    """A model, as `transformers` loaded it."""

    network: Any
    tokenizer: Any
    new_layers: set[str]
    """The layers that the checkpoint lacks, or has in another size. Their weights are random."""


def load_from_hub(name: str, load_from: Callable[[str], T]) -> T:
    """Load from the cache if the model is there, which needs no network, and else by its name."""
    try:
        import peft  # noqa: F401
        import transformers
        from huggingface_hub import constants, try_to_load_from_cache
    except ImportError:
        raise InputError(
            'Hugging Face models need the "text" or the "images" extra: run pip install ".[text]" '
            "in the checkout."
        ) from None
    constants.HF_HUB_DISABLE_TELEMETRY = True
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    places = [name]
    with suppress(ValueError):  # A folder's path is no name on the hub.
        if isinstance(stored := try_to_load_from_cache(name, "config.json"), str):
            places.insert(0, str(Path(stored).parent))
    for place in places:
        try:
            return load_from(place)
        except Exception as error:
            if memory_problem(error):
                raise
            problem = " ".join(str(error).split())[:300]
    raise InputError(f"cannot load the Hugging Face model {quoted(name)}: {problem}")


def _require_whole(model: Pretrained) -> None:
    """`transformers` makes up a tokenizer, or weights, where a folder lacks them."""
    network, tokenizer, new_layers = model
    words = tokenizer.get_vocab().keys() - {*tokenizer.all_special_tokens}
    if len(words - tokenizer.get_added_vocab().keys()) < 2 and len(words) < 100:
        raise ValueError(
            "it has no tokenizer, so every word would be unknown. Save the tokenizer beside the "
            "model, with tokenizer.save_pretrained."
        )
    layers = dict(network.named_modules())
    if any(layers.get(name) is network.get_input_embeddings() for name in new_layers):
        raise ValueError(
            "its weights do not fit its config.json: not even the embeddings were found. Save it "
            "again, with save_pretrained."
        )


def _pretrained_at(place: str, classes: int, checked: bool) -> Pretrained:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    network, loading = AutoModelForSequenceClassification.from_pretrained(
        place,
        num_labels=classes,
        ignore_mismatched_sizes=True,
        dtype=torch.float32,
        use_safetensors=True,
        output_loading_info=True,
        trust_remote_code=False,
    )
    tokenizer = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
    new = [*loading["missing_keys"], *(entry[0] for entry in loading["mismatched_keys"])]
    model = Pretrained(network, tokenizer, {key.rpartition(".")[0] for key in new})
    if checked:
        _require_whole(model)
    return model


def load_pretrained(name: str, classes: int, checked: bool) -> Pretrained:
    """Load a model with this many outputs. If `checked`, refuse one that lacks a part."""
    model = load_from_hub(name, partial(_pretrained_at, classes=classes, checked=checked))
    model.network.name_or_path = model.network.config.name_or_path = name
    return model


def _whole_at(place: str, auto_class: str) -> Pretrained:
    import transformers

    network, loading = getattr(transformers, auto_class).from_pretrained(
        place,
        dtype=torch.float32,
        use_safetensors=True,
        output_loading_info=True,
        trust_remote_code=False,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(place, trust_remote_code=False)
    new = {key.rpartition(".")[0] for key in loading["missing_keys"]}
    _require_whole(model := Pretrained(network, tokenizer, new))
    return model


def load_encoder(name: str) -> Pretrained:
    """Load a model without any head, and refuse one that lacks a part."""
    return load_from_hub(name, partial(_whole_at, auto_class="AutoModel"))


def load_causal_model(name: str) -> Pretrained:
    """Load a model that predicts the next token, and refuse one that lacks a part."""
    model = load_from_hub(name, partial(_whole_at, auto_class="AutoModelForCausalLM"))
    if model.new_layers:
        raise InputError(
            f"the Hugging Face model {quoted(name)} is not a causal language model: it has no "
            f"weights for {quoted_list(model.new_layers, 3)}."
        )
    model.network.name_or_path = model.network.config.name_or_path = name
    return model


def output_names(name: str) -> tuple[str, ...]:
    """Return a finished classifier's labels, in the order of its outputs. Others have none."""

    def config_at(place: str) -> Any:
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(place, trust_remote_code=False)

    config = load_from_hub(name, config_at)
    if not any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ()):
        return ()
    return tuple(str(label) for _, label in sorted(config.id2label.items()))


def freeze_lora_a(network: Any) -> None:
    """Keep each of LoRA's factors A as it was drawn."""
    for name, parameter in network.named_parameters():
        if "lora_A" in name:
            parameter.requires_grad_(False)


def save_pretrained(network: Any, tokenizer: Any, folder: Path) -> list[Path]:
    """Write `folder/model`, with any LoRA merged in, and then also `folder/adapter` for peft."""
    written = [folder / "model"]
    if hasattr(network, "merge_and_unload"):
        written.append(folder / "adapter")
        network.save_pretrained(folder / "adapter", save_embedding_layers=False)
        network = network.merge_and_unload()
    network.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return written
