"""Round a language model's weights to 4 bits for a while, which can bring forgotten text back.

The attack is that of Zhang et al., "Catastrophic Failure of LLM Unlearning via Quantization".
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from clients.local.language_model import LanguageModel, is_linear

LEVELS = 16
GROUP = 64
"""So many of an output's weights share one range."""


class QuantisedLinear:
    """A linear map whose weights are rounded to the nearest of 16 even levels in their group."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._bias, self._width = bias, weight.shape[1]
        padded = functional.pad(weight, (0, -self._width % GROUP), mode="replicate")
        groups = padded.reshape(len(weight), -1, GROUP)
        self._low = groups.amin(dim=2, keepdim=True)
        self._step = (groups.amax(dim=2, keepdim=True) - self._low) / (LEVELS - 1)
        # As bytes, so that this is not a second copy of the model.
        self._codes = ((groups - self._low) / self._step).nan_to_num(0).round().to(torch.uint8)

    @property
    def weight(self) -> Tensor:
        """The rounded weights: outputs × inputs."""
        return torch.addcmul(self._low, self._codes.float(), self._step).flatten(1)[
            :, : self._width
        ]

    def __call__(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight, self._bias)


def _quantised(layer: Any) -> QuantisedLinear:
    """LoRA's product is added first, as it is in an exported model."""
    base = getattr(layer, "base_layer", layer)
    weight = base.weight if base is layer else base.weight + layer.get_delta_weight("default")
    return QuantisedLinear(weight if isinstance(base, nn.Linear) else weight.T, base.bias)


@contextmanager
def four_bits(model: LanguageModel) -> Iterator[None]:
    """Within the block, every linear layer but the output layer computes with 4-bit weights."""
    layers = [
        layer
        for name, layer in model.named_modules()
        if is_linear(getattr(layer, "base_layer", layer))
        and layer is not model.network.get_output_embeddings()
        and not name.endswith(".base_layer")
        and ".lora_" not in name
    ]
    try:
        with torch.no_grad():
            for layer in layers:
                vars(layer)["forward"] = _quantised(layer)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
