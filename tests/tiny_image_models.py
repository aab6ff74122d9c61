"""Tiny pretrained image models in folders, and pictures for them to tell apart."""

import numpy as np
import pytest
import torch
from PIL import Image

timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")

SIDE = 32
_NORMALISING = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}


def save_timm(folder):
    from timm.models import save_for_hf

    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=5)
    model.pretrained_cfg |= {"input_size": (3, SIDE, SIDE), "crop_pct": 0.8}
    save_for_hf(model, folder, safe_serialization=True)
    return f"timm:{folder}"


def save_transformers(folder, family):
    """The ViT is a classifier, whose checkpoint has no pooler."""
    torch.manual_seed(0)
    if family == "vit":
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.ViTConfig(
            **sizes, intermediate_size=16, image_size=SIDE, patch_size=8
        )
        model = transformers.ViTForImageClassification(config)
        processor = transformers.ViTImageProcessor(size=SIDE, **_NORMALISING)
    else:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
        model = transformers.ResNetModel(config)
        processor = transformers.ConvNextImageProcessor(
            size={"shortest_edge": SIDE}, **_NORMALISING
        )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return f"hf:{folder}"


def saved(folder, family):
    return save_timm(folder) if family == "timm" else save_transformers(folder, family)


def picture(number):
    """Red, green and blue in turn, under smooth noise."""
    pixels = np.random.default_rng(number).integers(0, 90, (3, 3, 3), np.uint8)
    pixels[..., number % 3] += 150
    return Image.fromarray(pixels).resize((24, 24), Image.Resampling.BILINEAR)


def write_pictures(folder, numbers):
    for number in numbers:
        (place := folder / ("red", "green", "blue")[number % 3]).mkdir(parents=True, exist_ok=True)
        picture(number).save(place / f"{number}.png")
