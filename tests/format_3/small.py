"""The model of the stored runs that must stay small. They name it as small.py:small."""

from torch import nn


def small(input_shape, num_classes):
    return nn.Sequential(nn.Linear(input_shape[0], 16), nn.ReLU(), nn.Linear(16, num_classes))
