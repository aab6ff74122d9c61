"""A pretrained transformer as a classifier of texts."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from clients.common.errors import InputError, quoted
from clients.protocol.run_setup import FinetuneSettings

_GROUP = 8
"""On a CPU, so many texts of like length are padded together. That halves the work."""


class TextClassifier(nn.Module):
    """A tokenizer and a transformer as one module, which maps a list of texts to logits."""

    def __init__(self, network: Any, tokenizer: Any, max_tokens: int, gain: float) -> None:
        super().__init__()
        self.network, self.tokenizer, self.max_tokens = network, tokenizer, max_tokens
        # Small weights times a gain give the same logits, and learn that much faster under AdamW.
        self.gain = gain
        self._scale_last_layer(1 / gain)

    @torch.no_grad()
    def _scale_last_layer(self, factor: float) -> None:
        for name, layer in self.network.named_modules():
            in_head = "lora" not in name and ("classifier" in name or "score" in name)
            if (
                in_head
                and isinstance(layer, nn.Linear)
                and layer.out_features == self.network.config.num_labels
            ):
                for parameter in layer.parameters():
                    parameter.mul_(factor)

    def _logits(self, ids: list[list[int]], shift: Tensor | None) -> Tensor:
        words = self.network.get_input_embeddings()
        tokens = self.tokenizer.pad({"input_ids": ids}, return_tensors="pt").to(words.weight.device)
        if shift is None:
            return self.network(**tokens).logits

        def shifted(_: nn.Module, __: Any, vectors: Tensor) -> Tensor:
            columns = torch.arange(vectors.shape[2], device=shift.device) % shift.shape[1]
            size = vectors.detach().square().mean(dim=2, keepdim=True).sqrt()
            return vectors + size * shift[:, None, columns]

        with words.register_forward_hook(shifted):
            return self.network(**tokens).logits

    def forward(self, text: Sequence[str], shift: Tensor | None = None) -> Tensor:
        """`shift` is the tracer's noise: one vector per text, added to each token's embedding."""
        ids = self.tokenizer(list(text), truncation=True, max_length=self.max_tokens)["input_ids"]
        ids = [own or [self.tokenizer.pad_token_id] for own in ids]
        order = torch.tensor([len(own) for own in ids]).argsort(stable=True)
        groups = order.split(_GROUP if self.network.device.type == "cpu" else len(ids))
        parts = [
            self._logits(
                [ids[row] for row in rows], None if shift is None else shift[rows.tolist()]
            )
            for rows in groups
        ]
        return self.gain * torch.cat(parts)[order.argsort().tolist()]

    def save_folders(self, folder: Path, classes: Sequence[str]) -> list[Path]:
        """Write the model for `transformers` to load, and with LoRA the adapter for peft."""
        network, written = self.network, []
        self._scale_last_layer(self.gain)
        self.gain = 1
        network.config.id2label = dict(enumerate(classes))
        network.config.label2id = {name: number for number, name in enumerate(classes)}
        if hasattr(network, "merge_and_unload"):
            network.save_pretrained(folder / "adapter", save_embedding_layers=False)
            network, written = network.merge_and_unload(), [folder / "adapter"]
        network.save_pretrained(folder / "model")
        self.tokenizer.save_pretrained(folder / "model")
        return [folder / "model", *written]


def _pretrained(name: str, classes: int) -> tuple[Any, Any, set[str]]:
    """The network, its tokenizer, and the layers that are new."""
    try:
        import peft  # noqa: F401
        import transformers
        from huggingface_hub import constants, try_to_load_from_cache
    except ImportError:
        raise InputError(
            'Hugging Face models need the "text" extra: run pip install ".[text]" in the checkout.'
        ) from None
    constants.HF_HUB_DISABLE_TELEMETRY = True
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    how = {"num_labels": classes, "ignore_mismatched_sizes": True, "dtype": torch.float32}
    how |= {"use_safetensors": True, "output_loading_info": True, "trust_remote_code": False}
    places = [name]
    with suppress(ValueError):  # A folder's path is no name on the hub.
        if isinstance(stored := try_to_load_from_cache(name, "config.json"), str):
            places.insert(0, str(Path(stored).parent))  # What has been downloaded needs no network.
    for place in places:
        try:
            kind = transformers.AutoModelForSequenceClassification
            network, facts = kind.from_pretrained(place, **how)
            tokenizer = transformers.AutoTokenizer.from_pretrained(place, trust_remote_code=False)
        except Exception as error:
            problem = " ".join(str(error).split())[:300]
            continue
        network.name_or_path = network.config.name_or_path = name
        new = [*facts["missing_keys"], *(entry[0] for entry in facts["mismatched_keys"])]
        return network, tokenizer, {key.rpartition(".")[0] for key in new}
    raise InputError(f"cannot load the Hugging Face model {quoted(name)}: {problem}")


def text_classifier(name: str, classes: int, finetune: FinetuneSettings) -> TextClassifier:
    """Load a pretrained model, and freeze or add layers as `finetune.mode` says."""
    network, tokenizer, new = _pretrained(name, classes)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    network.config.pad_token_id = tokenizer.pad_token_id
    heads = [
        key
        for key, part in network.named_children()
        if part is not network.base_model and list(part.parameters())
    ]
    heads += sorted(key for key in new if key.partition(".")[0] not in heads)
    if finetune.mode == "head":
        for key, parameter in network.named_parameters():
            parameter.requires_grad_(key.startswith(tuple(heads)))
    elif finetune.mode != "full":
        import peft

        config = peft.LoraConfig(
            task_type="SEQ_CLS",
            r=finetune.rank,
            lora_alpha=2 * finetune.rank,
            target_modules=list(finetune.targets) or None,
            modules_to_save=heads,
        )
        try:
            network = peft.get_peft_model(network, config)
        except ValueError as error:
            raise InputError(
                f"LoRA does not fit {quoted(name)}: {error} Set finetune.targets."
            ) from None
        for key, parameter in network.named_parameters():
            parameter.requires_grad &= not (finetune.mode == "lora-b" and "lora_A" in key)
    most = min(finetune.max_tokens, tokenizer.model_max_length)
    return TextClassifier(network, tokenizer, most, finetune.head_gain)
