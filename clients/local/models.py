"""Build a model from its name: a built-in one, torchvision's, Hugging Face's or a user's own."""

import inspect
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clients.common.errors import InputError, own_frames, quoted, suggestion
from clients.common.references import PRETRAINED, is_reference, load_reference
from clients.local.image_classifier import image_classifier
from clients.local.memory import memory_problem
from clients.local.text import text_classifier
from clients.protocol.data_settings import DataSettings, FinetuneSettings

CONVOLUTIONAL = {"cnn-small": (16, 32, 128), "cnn4": (32, 64, 512)}


class Standardise(nn.Module):
    """Centres and scales a table's columns, so that the exported model takes raw values."""

    centre: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self.centre) / self.scale


class Rescale(nn.Module):
    """A regression's last layer, which brings outputs of about ±1 to the target's units."""

    centre: Tensor
    scale: Tensor

    def __init__(self, centre: float = 0, scale: float = 1) -> None:
        super().__init__()
        self.register_buffer("centre", torch.tensor([centre], dtype=torch.float32))
        self.register_buffer("scale", torch.tensor([scale], dtype=torch.float32))

    def forward(self, outputs: Tensor) -> Tensor:
        return self.centre + self.scale * outputs


def build_regressor(
    name: str, input_shape: Sequence[int], centre: float = 0, scale: float = 1
) -> nn.Module:
    """Build a model that predicts one number, in the target's units.

    A user's own model must see to that itself. Any other gets a `Rescale` at its end.
    """
    model = build_model(name, input_shape, 1)
    if is_reference(name):
        return model
    if not isinstance(model, nn.Sequential):
        model = nn.Sequential(OrderedDict(network=model))
    model.add_module("rescale", Rescale(centre, scale))
    return model


def _cnn(name: str, shape: Sequence[int], classes: int) -> nn.Module:
    sides = [((side - 4) // 2 - 4) // 2 for side in shape[1:]]
    if len(shape) != 3 or min(sides) < 1:
        raise InputError(
            f"the model {quoted(name)} needs images of 16×16 or more, but samples have the "
            f'shape {tuple(shape)}. Set model to "mlp", or to your own.'
        )
    first, second, hidden = CONVOLUTIONAL[name]
    # Pooling before ReLU gives the same values as after it, for a quarter of the work.
    layers = OrderedDict(
        conv1=nn.Conv2d(shape[0], first, 5),
        pool1=nn.MaxPool2d(2),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(first, second, 5),
        pool2=nn.MaxPool2d(2),
        relu2=nn.ReLU(),
        flatten=nn.Flatten(),
        hidden=nn.Linear(second * sides[0] * sides[1], hidden),
        relu3=nn.ReLU(),
        head=nn.Linear(hidden, classes),
    )
    return nn.Sequential(layers)


def _mlp(shape: Sequence[int], classes: int) -> nn.Module:
    width = int(np.prod(shape))
    layers = OrderedDict(
        flatten=nn.Flatten(),
        standardise=Standardise(width),
        hidden1=nn.Linear(width, 128),
        relu1=nn.ReLU(),
        hidden2=nn.Linear(128, 64),
        relu2=nn.ReLU(),
        head=nn.Linear(64, classes),
    )
    return nn.Sequential(layers)


def _resnet18_cifar(shape: Sequence[int], classes: int) -> nn.Module:
    """ResNet-18 with a stem for small images, and GroupNorm, which keeps no statistics of data."""
    from torchvision.models import resnet18

    if len(shape) != 3:
        raise InputError(
            f'the model "resnet18-cifar" needs images, but samples have the shape {tuple(shape)}. '
            'Set model to "mlp", or to your own.'
        )
    model = resnet18(num_classes=classes, norm_layer=partial(nn.GroupNorm, 2))
    model.conv1 = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False)
    nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
    model.maxpool = nn.Identity()
    return model


_BUILT_IN = {name: partial(_cnn, name) for name in CONVOLUTIONAL} | {
    "mlp": _mlp,
    "resnet18-cifar": _resnet18_cifar,
}


def build_model(
    name: str,
    input_shape: Sequence[int],
    num_classes: int,
    finetune: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Build a built-in model, a torchvision classifier, a pretrained one or ``module:function``.

    A pretrained image model takes pictures that are normalised with the default mean and std.
    """
    if name.startswith(PRETRAINED) and (len(input_shape) == 3 or name.startswith("timm:")):
        how = FinetuneSettings(**{"mode": "full", **(finetune or {})})
        return image_classifier(name, num_classes, how, DataSettings().mean, DataSettings().std)
    if name.startswith("hf:"):
        return text_classifier(
            name.removeprefix("hf:"), num_classes, FinetuneSettings(**finetune or {})
        )
    if 0 in input_shape and not is_reference(name):
        raise InputError(
            f"the model {quoted(name)} needs samples of one size, and these are text or differ in "
            "length. Set model to hf:NAME for text, or to your own."
        )
    if name == "auto":
        name = "cnn-small" if len(input_shape) == 3 else "mlp"
    if name in _BUILT_IN:
        return _BUILT_IN[name](input_shape, num_classes)
    if is_reference(name):
        return _own_model(name, {"input_shape": tuple(input_shape), "num_classes": num_classes})
    import torchvision

    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        choices = [*_BUILT_IN, *known]
        raise InputError(f"there is no model {quoted(name)}. {suggestion(name, choices)}")
    return torchvision.models.get_model(name, num_classes=num_classes)


def _own_model(reference: str, offered: dict[str, object]) -> nn.Module:
    function = load_reference(reference)
    try:
        wanted = inspect.signature(function).parameters
        model = function(**{key: value for key, value in offered.items() if key in wanted})
    except Exception as error:
        if memory_problem(error):
            raise
        problem = f"{type(error).__name__}: {error}{own_frames(error)}"
        raise InputError(f"{quoted(reference)} raised {problem}") from error
    if not isinstance(model, nn.Module):
        raise InputError(
            f"{quoted(reference)} returned {type(model).__name__}, not a torch Module."
        )
    return model
