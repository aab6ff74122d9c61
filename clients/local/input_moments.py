"""What a model's layers are fed: the second moments of their inputs, summed over samples."""

from collections.abc import Iterable
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from clients.local.batches import Batch
from clients.local.problems.base import Problem
from clients.local.problems.classification import CLASSIFYING
from clients.local.state_dict import sent_tensors
from clients.protocol.work import moment_blocks

Layer = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d


def _weight(layer: Layer) -> Tensor:
    """Return the layer's weight parameter, which pruning moves aside to `weight_orig`."""
    return getattr(layer, "weight_orig", layer.weight)


def _patches(layer: Layer, inputs: Tensor) -> Tensor:
    """Groups × rows × width: every vector that the layer multiplies with a row of its weight."""
    if isinstance(layer, nn.Linear):
        return inputs.reshape(1, -1, inputs.shape[-1])
    reaches = [d * (k - 1) for d, k in zip(layer.dilation, layer.kernel_size, strict=True)]
    if isinstance(layer.padding, str):
        totals = reaches if layer.padding == "same" else [0] * len(reaches)
    else:
        totals = [2 * side for side in layer.padding]
    sides = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    windows = functional.pad(inputs, sides, mode)
    for axis, reach in enumerate(reaches):
        windows = windows.unfold(2 + axis, reach + 1, layer.stride[axis])
        windows = windows[..., :: layer.dilation[axis]]
    by_place = windows.movedim(1, 1 + len(reaches))
    return by_place.reshape(-1, layer.groups, layer.weight[0].numel()).transpose(0, 1)


def _moment(patches: Tensor) -> Tensor:
    """Groups × blocks × side × side: the diagonal blocks of Σ xxᵀ."""
    groups, rows, width = patches.shape
    blocks, side = moment_blocks(width)
    if spare := blocks * side - width:
        patches = functional.pad(patches, (0, spare))
    parts = patches.reshape(groups, rows, blocks, side).transpose(1, 2)
    return parts.mT @ parts


@torch.no_grad()
def input_moments(
    model: nn.Module, batches: Iterable[Batch], problem: Problem = CLASSIFYING
) -> tuple[list[np.ndarray], float]:
    """Return each layer's mean input moments, and the mean loss.

    There is one array for each of the model's arrays. It is empty unless the model's array is the
    trainable weight of a linear or convolutional layer.
    """
    sums: dict[int, Tensor] = {}

    def record(layer: Layer, inputs: tuple[Tensor, ...]) -> None:
        if inputs:
            key = id(_weight(layer))
            sums[key] = sums.get(key, 0) + _moment(_patches(layer, inputs[0])).double()

    model.eval()
    losses = []
    count = 0
    with ExitStack() as hooks:
        # Torch's fast path for transformers passes nested tensors between the layers.
        hooks.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        for module in model.modules():
            if isinstance(module, Layer) and _weight(module).requires_grad:
                hooks.enter_context(module.register_forward_pre_hook(record))
        for batch in batches:
            losses.append(problem.losses(model, batch).sum())
            count += len(batch.labels)
    arrays = sent_tensors(model).values()
    moments = [sums.get(id(array), torch.zeros(0)) / count for array in arrays]
    return [m.float().cpu().numpy() for m in moments], float(torch.stack(losses).sum()) / count
