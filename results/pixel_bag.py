"""The model of the regime that has an embedding."""

import torch
from torch import nn


class PixelBag(nn.Module):
    """The built-in MLP, with an embedding of each pixel's place as its first layer."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.places = nn.Embedding(28 * 28, 128)
        nn.init.uniform_(self.places.weight, -1 / 28, 1 / 28)
        self.rest = nn.Sequential(
            nn.ReLU(),
            nn.Linear(128, 64),
            nn.ReLU(),
            nn.Linear(64, num_classes),
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Add up the places' embeddings, each weighted by its pixel."""
        return self.rest(images.flatten(1) @ self.places.weight)
