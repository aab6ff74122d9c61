"""Tests the second moments of each layer's inputs, which a client sends for a rewind."""

import numpy as np
import pytest
import torch
from torch import nn

from clients.local.batches import Batch
from clients.local.input_moments import input_moments


def moments_of(layer, inputs):
    model = nn.Sequential(layer, nn.Flatten())
    labels = torch.zeros(len(inputs), dtype=torch.int64)
    return input_moments(model, map(Batch, inputs.split(3), labels.split(3)))[0]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(6, 4), (6,)),
        (lambda: nn.Linear(6, 4), (5, 6)),
        (lambda: nn.Conv1d(2, 4, 3, stride=2, padding=1), (2, 9)),
        (
            lambda: nn.Conv2d(3, 4, (2, 3), stride=(2, 1), dilation=(1, 2), padding=(0, 2)),
            (3, 7, 8),
        ),
        (lambda: nn.Conv2d(4, 6, 3, groups=2, padding=1, padding_mode="reflect"), (4, 5, 5)),
        (lambda: nn.Conv2d(2, 2, (2, 3), padding="same"), (2, 5, 5)),
    ],
)
def test_the_moments_give_the_power_of_each_output(make, shape):
    torch.manual_seed(0)
    layer, inputs = make(), torch.randn(7, *shape) + 1
    nn.init.zeros_(layer.bias)
    moment, of_bias = moments_of(layer, inputs)
    outputs = layer(inputs).detach().movedim(-1 if isinstance(layer, nn.Linear) else 1, 0)
    rows = layer.weight.detach().numpy().reshape(len(moment), -1, moment.shape[-1])
    power = np.einsum("goi,gij,goj->go", rows, moment[:, 0], rows).ravel()
    np.testing.assert_allclose(power, outputs.flatten(1).square().sum(dim=1) / 7, rtol=1e-4)
    assert of_bias.size == 0


def test_a_wide_layer_sends_only_diagonal_blocks():
    torch.manual_seed(0)
    inputs = torch.randn(5, 301)
    moment, _ = moments_of(nn.Linear(301, 2), inputs)
    whole = np.pad((inputs.T @ inputs).numpy() / 5, (0, 2))
    expected = [whole[low : low + 101, low : low + 101] for low in (0, 101, 202)]
    np.testing.assert_allclose(moment, [expected], atol=1e-5)


def test_a_frozen_layer_sends_nothing():
    frozen = nn.Linear(3, 2).requires_grad_(False)
    assert [moment.size for moment in moments_of(frozen, torch.ones(4, 3))] == [0, 0]
