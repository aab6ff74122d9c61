"""Tests which layers compute in bfloat16."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from clients.local.state_dict import copy_of
from clients.local.training import bfloat16


class Reader(nn.Module):
    def __init__(self, packed):
        super().__init__()
        self.packed = packed
        self.first, self.lstm, self.head = nn.Linear(3, 8), nn.LSTM(8, 8), nn.Linear(8, 2)

    def forward(self, inputs):
        steps = self.first(inputs)
        steps = pack_padded_sequence(steps, [5, 4, 2, 2]) if self.packed else steps
        state = self.lstm(steps)[1][0][0]
        return state, self.head(state)


@pytest.mark.parametrize("packed", [False, True])
def test_on_a_cpu_an_lstm_stays_in_float32_while_the_layers_around_it_do_not(packed):
    torch.manual_seed(0)
    model, inputs = Reader(packed), torch.randn(5, 4, 3)
    reference = copy_of(model)
    with bfloat16(model, torch.device("cpu")):
        state, logits = model(inputs)
        assert reference(inputs)[0].dtype == torch.float32
    assert (state.dtype, logits.dtype) == (torch.float32, torch.bfloat16)
    logits.sum().backward()
    reference(inputs)[1].sum().backward()
    for ours, exact in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, exact.grad, rtol=0.05, atol=0.02)
