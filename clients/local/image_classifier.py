"""A pretrained image model as a classifier that is fine-tuned."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn

from clients.common.errors import InputError, quoted
from clients.local.image_models import ImageNetwork, load_image_network
from clients.local.pretrained import lora_targets, with_lora
from clients.protocol.data_settings import FinetuneSettings


def _head_of(network: Any) -> nn.Module:
    """Find the layers that give the logits."""
    head = network.get_classifier() if hasattr(network, "get_classifier") else network.classifier
    return nn.ModuleList(head) if isinstance(head, tuple) else head


class ImageClassifier(nn.Module):
    """Takes pictures as a run normalises them, and prepares them as the pretrained model wants."""

    def __init__(
        self,
        loaded: ImageNetwork,
        mean: Sequence[float],
        std: Sequence[float],
        frozen_body: bool,
        squash: bool,
    ) -> None:
        super().__init__()
        self.network, self.preprocessing = loaded.network, loaded.preprocessing
        self._mean, self._std = tuple(mean), tuple(std)
        self._frozen_body, self._squash = frozen_body, squash

    def train(self, mode: bool = True) -> Self:
        """A frozen BatchNorm keeps its statistics, or it would learn from the data all the same."""
        super().train(mode)
        for layer in self.network.modules() if self._frozen_body else ():
            if getattr(layer, "track_running_stats", False):
                layer.eval()
        return self

    def forward(self, pictures: Tensor) -> Tensor:
        mean, std = (
            pictures.new_tensor(values)[:, None, None] for values in (self._mean, self._std)
        )
        outputs = self.network(self.preprocessing(pictures * std + mean, self._squash))
        return getattr(outputs, "logits", outputs)

    def save_folders(self, folder: Path, classes: Sequence[str]) -> list[Path]:
        """Write the model for timm or `transformers` to load, with its preprocessing."""
        network, steps, place = self.network, self.preprocessing, folder / "model"
        for name, layer in list(network.named_modules()):
            if hasattr(layer, "get_base_layer"):
                layer.merge()
                network.set_submodule(name, layer.get_base_layer())
        vars(network).pop("peft_config", None)
        place.mkdir(parents=True, exist_ok=True)
        if hasattr(network, "pretrained_cfg"):
            self._save_for_timm(place, classes)
            return [place]
        from transformers import BitImageProcessor

        network.config.id2label = dict(enumerate(classes))
        network.config.label2id = {name: number for number, name in enumerate(classes)}
        network.save_pretrained(place)
        # This class can take exactly our steps. Some models' own can only crop, or only squash.
        BitImageProcessor(
            size=dict.fromkeys(
                ("height", "width") if self._squash else ("shortest_edge",), steps.resize
            ),
            crop_size=dict.fromkeys(("height", "width"), steps.crop),
            resample=Image.Resampling[steps.interpolation.upper()],
            image_mean=list(steps.mean),
            image_std=list(steps.std),
        ).save_pretrained(place)
        return [place]

    def _save_for_timm(self, place: Path, classes: Sequence[str]) -> None:
        from timm.models import save_for_hf

        network, steps = self.network, self.preprocessing
        size = (len(steps.mean), steps.crop, steps.crop)
        resized = size != tuple(network.pretrained_cfg["input_size"])
        is_fixed = network.pretrained_cfg.get("fixed_input_size")
        network.pretrained_cfg = network.pretrained_cfg | {
            "input_size": size,
            "num_classes": len(classes),
            # timm rounds the resized side down.
            "crop_pct": steps.crop / (steps.resize + 0.5) if steps.resize > steps.crop else 1.0,
            "crop_mode": "squash" if self._squash else "center",
        }
        arguments = {"img_size": size[1:]} if resized and is_fixed else {}
        save_for_hf(network, str(place), {"label_names": list(classes)}, arguments, True)


def _lora_layers(network: Any, finetune: FinetuneSettings) -> str | list[str]:
    head = set(_head_of(network).modules())
    linear = [n for n, m in network.named_modules() if isinstance(m, nn.Linear) and m not in head]
    is_default = finetune.targets in ((), ("all-linear",))
    if not (targets := linear if is_default else lora_targets(finetune)):
        raise InputError(
            "it has no linear layer for LoRA. Name convolutions in finetune.targets, or set "
            "finetune.mode to full or head."
        )
    return targets


def image_classifier(
    model: str,
    classes: int,
    finetune: FinetuneSettings,
    mean: Sequence[float],
    std: Sequence[float],
    squash: bool = True,
) -> ImageClassifier:
    """Load a pretrained image model with a new head, and freeze what `finetune.mode` says.

    `mean` and `std` are those that its pictures come normalised with.
    """
    loaded = load_image_network(model, classes, finetune.image_size)
    network = loaded.network
    try:
        if finetune.head_gain != 1:
            raise InputError("finetune.head-gain is for text. Set it to 1.")
        if finetune.mode != "full":
            network.requires_grad_(False)
            if finetune.mode != "head":
                with_lora(network, finetune, _lora_layers(network, finetune))
            _head_of(network).requires_grad_(True)
    except InputError as error:
        raise InputError(f"cannot use the model {quoted(model)}: {error}") from None
    with torch.no_grad():  # The checkpoint's own last layer is for other classes, even if as many.
        for layer in _head_of(network).modules():
            if isinstance(layer, nn.Linear) and layer.out_features == classes:
                layer.reset_parameters()
    return ImageClassifier(loaded, mean, std, finetune.mode != "full", squash)
