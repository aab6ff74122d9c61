"""Pretrained image models from timm and Hugging Face, each with its own preprocessing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from clients.common.errors import InputError, quoted
from clients.local.pretrained import load_from_hub, network_at


@dataclass(frozen=True)
class Preprocessing:
    """Resize a picture, cut out its centre, and normalise it. Gradients pass through."""

    resize: int
    """The length that the shorter side gets."""
    crop: int
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def at_size(self, side: int | None) -> "Preprocessing":
        """Return the same steps for a model that is fed pictures of another size."""
        if side is None:
            return self
        return replace(self, resize=round(self.resize * side / self.crop), crop=side)

    def __call__(self, pictures: Tensor, squash: bool = False) -> Tensor:
        """Turn N × C × H × W pictures with values from 0 to 1 into the model's input.

        With `squash`, both sides get the length `resize`, as an image file's do when it is read.
        """
        if pictures.shape[1] != len(self.mean):
            pictures = pictures.mean(dim=1, keepdim=True).expand(-1, len(self.mean), -1, -1)
        sides = [side * self.resize // min(pictures.shape[2:]) for side in pictures.shape[2:]]
        sides = [self.resize] * 2 if squash else sides
        pictures = functional.interpolate(pictures, sides, mode=self.interpolation, antialias=True)
        top, left = (round((side - self.crop) / 2) for side in sides)
        centre = pictures[:, :, top : top + self.crop, left : left + self.crop].clamp(0, 1)
        mean, std = (pictures.new_tensor(values)[:, None, None] for values in (self.mean, self.std))
        return (centre - mean) / std


class ImageNetwork(nn.Module):
    """A pretrained network that takes pictures with values from 0 to 1, of any size."""

    def __init__(self, network: Any, preprocessing: Preprocessing, new: Sequence[str] = ()) -> None:
        super().__init__()
        self.network, self.preprocessing = network, preprocessing
        self.new_weights = tuple(new)
        """The weights that the checkpoint lacks, which were drawn at random."""

    def forward(self, pictures: Tensor) -> Any:
        return self.network(self.preprocessing(pictures))


def _from_timm(name: str, classes: int, side: int | None) -> ImageNetwork:
    try:
        import timm
    except ImportError:
        raise InputError(
            'timm\'s models need the "images" extra: run pip install ".[images]" in the checkout.'
        ) from None

    def load(place: str) -> ImageNetwork:
        if not (Path(place) / "config.json").exists():
            from huggingface_hub import snapshot_download

            place = snapshot_download(place, allow_patterns=["config.json", "model.safetensors"])
        if not (Path(place) / "model.safetensors").exists():
            raise ValueError("it has no model.safetensors, and pickled weights are never opened.")
        source = f"local-dir:{place}"
        network: Any = timm.create_model(source, pretrained=True, num_classes=classes)
        if side and network.pretrained_cfg.get("fixed_input_size"):
            network = timm.create_model(source, pretrained=True, num_classes=classes, img_size=side)
        own = timm.data.resolve_model_data_config(network)
        crop = min(own["input_size"][1:])
        interpolation = "bilinear" if own["interpolation"] == "bilinear" else "bicubic"
        steps = Preprocessing(
            int(crop / own["crop_pct"]), crop, interpolation, tuple(own["mean"]), tuple(own["std"])
        )
        return ImageNetwork(network, steps.at_size(side))

    return load_from_hub(name if "/" in name else f"timm/{name}", load)


def _steps_of(processor: Any, side: int | None) -> Preprocessing:
    """Read the steps off an image processor of `transformers`."""
    size = dict(processor.size)
    resize = crop = size.get("shortest_edge") or size["height"]
    share = getattr(processor, "crop_pct", None)  # ConvNeXt's and ResNet's rule.
    if getattr(processor, "do_center_crop", False):
        crop, share = dict(processor.crop_size)["height"], None
    elif share and crop < 384:
        resize = int(crop / share)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    mean, std = (
        tuple(torch.tensor(v, dtype=torch.float64).expand(3).tolist()) for v in (mean, std)
    )
    interpolation = "bilinear" if processor.resample == 2 else "bicubic"
    steps = Preprocessing(resize, crop, interpolation, mean, std)
    ramp = torch.linspace(0, 1, 64)
    picture = (
        255 * torch.stack([ramp.outer(ramp), ramp.expand(64, 64), 1 - ramp.outer(ramp)])
    ).byte()
    theirs = processor(picture.permute(1, 2, 0).numpy(), return_tensors="pt")["pixel_values"]
    ours = steps(picture[None] / 255)
    if ours.shape != theirs.shape or (ours - theirs).abs().mean() > 0.01 * theirs.abs().max():
        raise ValueError(
            "its image processor does more than resize, crop and normalise. Wrap it in a model "
            "of your own."
        )
    if side and share:
        return replace(steps, resize=int(side / share) if side < 384 else side, crop=side)
    return steps.at_size(side)


def _from_transformers(name: str, classes: int, side: int | None) -> ImageNetwork:
    def load(place: str) -> ImageNetwork:
        from transformers import AutoImageProcessor

        try:
            processor = AutoImageProcessor.from_pretrained(place, trust_remote_code=False)
        except OSError as error:
            hint = "no image processor was found. Set data.text-column if the model is for text."
            raise ValueError(f"{hint} {error}") from None
        steps = _steps_of(processor, side)
        kind = "AutoModelForImageClassification" if classes else "AutoModel"
        network, new = network_at(place, kind, classes)
        if not classes:  # Of CLIP and its like, only the half that sees pictures.
            network = getattr(network, "vision_model", network)
        return ImageNetwork(network, steps, new)

    return load_from_hub(name, load)


def load_image_network(model: str, classes: int, side: int | None) -> ImageNetwork:
    """Load ``timm:name`` or ``hf:name`` with this many outputs, or with no head if that is 0.

    `side` replaces the size of picture that the model was trained on.
    """
    library, _, name = model.partition(":")
    is_timm = library == "timm" or name.startswith("timm/")
    loaded = (_from_timm if is_timm else _from_transformers)(name, classes, side).eval()
    try:
        with torch.no_grad():
            loaded(torch.zeros(1, 3, 8, 8))
    except (RuntimeError, ValueError, AssertionError) as error:
        way = " Unset finetune.image-size." if side else ""
        problem = str(error).partition("\n")[0]
        raise InputError(
            f"the model {quoted(model)} cannot take pictures: {problem}{way}"
        ) from None
    return loaded
