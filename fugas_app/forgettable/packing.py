"""Store nested values that hold arrays, with no pickle: as arrays, and a JSON tree around them."""

import json
import zlib
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.common import Parameters, ndarrays_to_parameters

from fugas_app.forgettable.arrays import as_numpy, as_record
from strategies.core.replies import views
from strategies.core.updates import Vector

SCALARS = (bool, int, float, str, type(None))
_TREE = "tree"
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, ConfigRecord, MetricRecord)}
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set)}


def _tree(value: Any, arrays: dict[str, Vector]) -> Any:
    kind = type(value).__name__
    if type(value) in SCALARS:
        return value
    if isinstance(value, np.ndarray | np.generic | bytes):
        array = np.frombuffer(value, np.uint8) if kind == "bytes" else np.asarray(value, order="C")
        if array.dtype.kind not in "biuf":
            raise TypeError(f"an array of {array.dtype}")
        arrays[name := str(len(arrays))] = array
        return ["number" if isinstance(value, np.generic) else kind, name]
    if isinstance(value, ArrayRecord):
        return ["ArrayRecord", _tree(as_numpy(value), arrays)]
    if isinstance(value, Parameters) and value.tensor_type == "numpy.ndarray":
        return ["Parameters", _tree(views(value), arrays)]
    if type(value) in _MAPPINGS.values():
        return [kind, [[_tree(k, arrays), _tree(v, arrays)] for k, v in value.items()]]
    if type(value) in _SEQUENCES.values():
        return [kind, [_tree(item, arrays) for item in value]]
    raise TypeError(kind)


def _value(tree: Any, arrays: Mapping[str, Vector]) -> Any:
    if not isinstance(tree, list):
        return tree
    kind, content = tree
    if kind == "ArrayRecord":
        return as_record(_value(content, arrays))
    if kind == "Parameters":
        return ndarrays_to_parameters(_value(content, arrays))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({_value(k, arrays): _value(v, arrays) for k, v in content})
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](_value(item, arrays) for item in content)
    array = np.array(arrays[content])
    if kind == "bytes":
        return array.tobytes()
    return array[()] if kind == "number" else array


def packed(value: Any) -> dict[str, Vector]:
    """Turn a value into named arrays. Raises a `TypeError` at an object of any other kind."""
    arrays: dict[str, Vector] = {}
    text = json.dumps(_tree(value, arrays))
    return arrays | {_TREE: np.frombuffer(text.encode(), np.uint8)}


def unpacked(arrays: Mapping[str, Vector]) -> Any:
    """Undo `packed`."""
    return _value(json.loads(arrays[_TREE].tobytes()), arrays)


def arrays_in(value: Any) -> list[Vector]:
    """List the arrays of a value that can be packed, in their order."""
    return list(packed(value).values())[:-1]


def with_arrays(value: Any, new: Iterable[Vector]) -> Any:
    """Copy a value, with these in place of its `arrays_in`."""
    return unpacked(packed(value) | {str(place): array for place, array in enumerate(new)})


def checksum(value: Any) -> list[int] | None:
    """Sum up a value, to notice when it changes. None if it cannot be packed."""
    try:
        return [zlib.crc32(array.data) for array in packed(value).values()]
    except (TypeError, RecursionError):
        return None
