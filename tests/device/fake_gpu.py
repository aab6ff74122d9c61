"""A device that computes on the CPU, but is as strict as a GPU.

It can be registered only once in a process. Usage: fake_gpu.py FOLDER
"""

import sys
from collections import Counter
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from clients.local import batches
from tests.support import TINY, compare

_setup_privateuseone_for_python_backend("pretend")
DEVICE, CPU, aten = torch.device("pretend", 0), torch.device("cpu"), torch.ops.aten
waits = Counter()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        outer = cls._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=DEVICE, **layout
        )
        outer.on_cpu = inner
        return outer

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return dispatch(operation, args, kwargs or {})


def dispatch(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    there = any(isinstance(tensor, OnDevice) for tensor in tensors)
    target = kwargs.get("device") or (DEVICE if there else CPU)
    if not there and target.type == "cpu":
        return operation(*args, **kwargs)
    crossing = operation in (aten.copy_.default, aten._to_copy.default, aten.index.Tensor)
    if there and not crossing and any(t.ndim and not isinstance(t, OnDevice) for t in tensors):
        raise RuntimeError(f"{operation} mixes devices")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{operation} on the device was given the CPU's generator")
    waits["host"] += operation is aten._local_scalar_dense.default or target.type == "cpu"
    waits["operations"] += 1
    inner = tree_map(lambda value: getattr(value, "on_cpu", value), (args, kwargs))
    result = operation(*inner[0], **inner[1] | ({"device": CPU} if "device" in kwargs else {}))
    if target.type == "cpu" or (
        operation is aten.copy_.default and not isinstance(args[0], OnDevice)
    ):
        return result
    given = {id(tensor.on_cpu): tensor for tensor in tensors if isinstance(tensor, OnDevice)}

    def outer(value):
        if not isinstance(value, torch.Tensor):
            return value
        return given[id(value)] if id(value) in given else OnDevice(value)

    return tree_map(outer, result)


class Strict(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return dispatch(operation, args, kwargs or {})


def main(folder):
    torch.set_num_threads(1)
    torch.autograd.set_multithreading_enabled(False)
    made = torch.tensor  # It bypasses the dispatcher.
    torch.tensor = lambda data, device=CPU, **how: made(data, **how).to(device)
    batches.choose_device = lambda name="auto": DEVICE
    lean = TINY | {
        "data.train-size": 90,
        "data.test-size": 30,
        "train.rounds": 1,
        "unlearn.rounds": 1,
    }
    lean |= {"recover.rounds": 0, "audit.relapse-rounds": 0, "audit.second-retrain": False}
    with Strict():
        try:
            torch.ones(2, device=DEVICE) + torch.ones(2)
        except RuntimeError as error:
            print(error)
        rows = compare(folder / "all", lean | {"methods": "all", "data.augment": "crop,flip"})
        traced = {"tracer.strength": 1, "audit.landscape": 3, "train.optimizer": "adamw"}
        compare(folder / "traced", lean | traced | {"methods": "fugas@positive=augmented"})
        print(sum(row["status"] == "finished" for row in rows.values()))
        for epochs in (1, 5):
            waits.clear()
            compare(folder / str(epochs), lean | {"methods": "fugas", "train.epochs": epochs})
            print(waits["host"], waits["operations"])


main(Path(sys.argv[1]))
