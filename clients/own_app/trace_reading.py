"""Read the tracer from losses alone, so that it serves any task and any framework.

A model that trained on x + ξ has a lower loss there than at the mirror image x − ξ. For a model
that never saw ξ, the two are equally likely to be the lower one. docs/own-app.md has the equation.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import default_collate

from clients.common.errors import InputError
from clients.data.samples import Array
from clients.data.seeding import generators_restored, seed_everything
from clients.own_app.traced_dataset import TracedDataset
from clients.protocol.instructions import Trace
from clients.protocol.own_app import AuditReply

BATCH = 64


def _losses_of(items: Sequence[Any], dataset: TracedDataset, losses: Callable[[Any], Any]) -> Array:
    batch = default_collate(list(items))
    if isinstance(dataset.input_of(items[0]), np.ndarray):
        batch = tree_map_only(torch.Tensor, torch.Tensor.numpy, batch)
    found = losses(batch)
    found = found.cpu().double().numpy() if isinstance(found, torch.Tensor) else np.asarray(found)
    if found.shape[:1] != (len(items),):
        raise InputError(
            f"its audit hook gave losses of the shape {found.shape} for {len(items)} samples. It "
            'must give one per sample, as with reduction="none"'
        )
    return found.reshape(len(items), -1).mean(axis=1, dtype=float)


def _root(losses: Array) -> Array:
    """The root keeps a few large losses from drowning out the rest."""
    return np.sign(losses) * np.sqrt(np.abs(losses))


def _read_tracer(dataset: TracedDataset, losses: Callable[[Any], Any]) -> AuditReply:
    count = len(dataset.dataset)
    trained, mirrored = np.empty(count), np.empty(count)
    for low in range(0, count, BATCH):
        indices = range(low, min(low + BATCH, count))
        items = dataset.clean(indices)  # Once for both, since a transform may be random.
        trained[indices] = _losses_of(dataset.noisy(items, indices), dataset, losses)
        mirrored[indices] = _losses_of(dataset.noisy(items, indices, -1), dataset, losses)
    gaps = _root(mirrored) - _root(trained)
    if not np.isfinite(gaps).all():
        raise InputError("its audit hook gave a loss that is NaN or infinite")
    if not gaps.any():
        raise InputError("the losses of its audit hook do not depend on the batch's inputs")
    basis = dataset.key.bytes_for(f"basis {count}", 8).hex()
    trace = Trace(score=gaps.sum(), variance=gaps @ gaps, samples=count, basis=basis)
    return AuditReply(trace=trace, loss=trained.mean())


def _read(dataset: Any, losses: Callable[[Any], Any]) -> AuditReply:
    if not isinstance(dataset, TracedDataset):
        raise InputError("its audit hook returns a data set that is not a TracedDataset")
    reply = _read_tracer(dataset, losses) if dataset.has_tracer else AuditReply()
    if dataset.canaries is None:
        return reply
    canaries = dataset.canaries.read(lambda items: _losses_of(items, dataset, losses))
    return reply.model_copy(update={"canaries": canaries})


def read_trace(hook: Callable[[], tuple[Any, Callable[[Any], Any]]]) -> AuditReply:
    """Read the tracer and any canaries, with the data set and the loss that the hook returns."""
    try:
        returned = hook()
        if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
            raise InputError("its audit hook must return a TracedDataset and a function")
        with generators_restored(), torch.no_grad():
            seed_everything(0)  # Each model is read on the same random transforms.
            return _read(*returned)
    except InputError as error:
        return AuditReply(trace=Trace(problem=str(error).rstrip(".")))
