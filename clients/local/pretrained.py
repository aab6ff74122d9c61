"""Load a Hugging Face model, add LoRA to it, and save it."""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from clients.common.errors import InputError, quoted
from clients.local.memory import memory_problem
from clients.protocol.data_settings import FinetuneSettings

T = TypeVar("T")
_TRIAL = "The  quick Fox,\n\tjumped 1234 times. Ça va? 你好"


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
    # Or a model without safetensors is named to a conversion service, whose draft is then loaded.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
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


def network_at(place: str, auto_class: str, classes: int = 0) -> tuple[Any, list[str]]:
    """Load a network of `transformers`, and name the weights that had to be drawn at random.

    With `classes`, its head gets that many outputs. Nothing is unpickled, and no script is run.
    """
    import transformers

    network, loading = getattr(transformers, auto_class).from_pretrained(
        place,
        dtype=torch.float32,
        use_safetensors=True,
        output_loading_info=True,
        trust_remote_code=False,
        **({"num_labels": classes, "ignore_mismatched_sizes": True} if classes else {}),
    )
    return network, [*loading["missing_keys"], *(entry[0] for entry in loading["mismatched_keys"])]


def _digest(tokenizer: Any) -> str:
    facts = [tokenizer.get_vocab(), tokenizer(_TRIAL)["input_ids"], tokenizer.eos_token_id]
    content = json.dumps([*facts, tokenizer.chat_template], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def load_pretrained(
    name: str, auto_class: str, classes: int = 0, whole: bool = True, digest: str = ""
) -> Pretrained:
    """Load a model of text with its tokenizer. If `whole`, refuse one that lacks a part.

    `digest` is that of the tokenizer with which the run began.
    """

    def load(place: str) -> Pretrained:
        from transformers import AutoTokenizer

        network, new = network_at(place, auto_class, classes)
        network.name_or_path = network.config.name_or_path = name
        tokenizer = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
        model = Pretrained(network, tokenizer, {key.rpartition(".")[0] for key in new})
        if whole:
            _require_whole(model)
        if digest and digest != _digest(tokenizer):
            raise ValueError(
                "its tokenizer or chat template here is not the one with which the run began. Use "
                "the same files and libraries."
            )
        return model

    return load_from_hub(name, load)


def first_look(name: str, is_text: bool, is_causal: bool) -> str:
    """Refuse a model of the wrong kind for a new run, and digest any tokenizer."""

    def look(place: str) -> str:
        from transformers import AutoConfig, AutoTokenizer
        from transformers.utils import find_adapter_config_file

        if find_adapter_config_file(place):
            raise ValueError(
                "it is a peft adapter, and no whole model. Merge it into its base model with "
                "merge_and_unload, and save that with its tokenizer."
            )
        if not is_text:
            return ""
        config = AutoConfig.from_pretrained(place, trust_remote_code=False)
        if is_causal and config.is_encoder_decoder:
            raise ValueError("it is an encoder-decoder, not a causal language model as GPT-2 is.")
        return _digest(AutoTokenizer.from_pretrained(place, trust_remote_code=False))

    return load_from_hub(name, look)


def output_names(name: str) -> tuple[str, ...]:
    """Return a finished classifier's labels, in the order of its outputs. Others have none."""

    def config_at(place: str) -> Any:
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(place, trust_remote_code=False)

    config = load_from_hub(name, config_at)
    if not any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ()):
        return ()
    return tuple(str(label) for _, label in sorted(config.id2label.items()))


def lora_targets(finetune: FinetuneSettings) -> str | list[str]:
    """Return `finetune.targets` for peft, which takes "all-linear" or a pattern as a string."""
    targets = list(finetune.targets)
    return targets[0] if len(targets) == 1 and not re.fullmatch(r"[\w.]+", targets[0]) else targets


def with_lora(
    network: Any,
    finetune: FinetuneSettings,
    targets: str | list[str],
    task: str | None = None,
    heads: list[str] | None = None,
) -> Any:
    """Add LoRA's factors to the layers in `targets`, or with none to those that peft picks.

    With one of peft's tasks, the result is peft's wrapper, which also trains the `heads` and can be
    saved as an adapter. With none, it is the network itself.
    """
    import peft

    config = peft.LoraConfig(
        task_type=task,
        r=finetune.rank,
        lora_alpha=2 * finetune.rank,
        target_modules=targets or None,
        modules_to_save=heads,
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself.
            if task:
                network = peft.get_peft_model(network, config)
            else:
                peft.inject_adapter_in_model(config, network)
    except (ValueError, re.error) as error:
        raise InputError(f"LoRA does not fit it: {error} Set finetune.targets.") from None
    for name, parameter in network.named_parameters():
        if "lora_A" in name and finetune.mode == "lora-b":
            parameter.requires_grad_(False)
    return network


def require_targets(model: torch.nn.Module, finetune: FinetuneSettings) -> None:
    """Refuse a name in `finetune.targets` that got no LoRA, which peft passes over."""
    adapted = [f".{name}" for name, layer in model.named_modules() if hasattr(layer, "lora_A")]
    wanted = lora_targets(finetune)
    for ending in () if isinstance(wanted, str) else wanted:
        if not any(name.endswith(f".{ending}") for name in adapted):
            raise InputError(
                f"finetune.targets names {quoted(ending)}, which is no layer that can get LoRA "
                "here. Take it out, or set finetune.mode=full."
            )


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
