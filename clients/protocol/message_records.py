"""Carry a NumPyClient's arguments and results in the records of Flower's Message API."""

from collections.abc import Mapping
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from flwr.common import NDArrays, Parameters, Scalar, bytes_to_ndarray

ACTION = "fugas"
"""Messages have the types "train.fugas" and so on, so an app's own handlers stay as they are."""
_REFERENCES = "references"


def packed(
    values: Mapping[str, Scalar], arrays: NDArrays | None = None, **numbers: float
) -> RecordDict:
    """Build a message's content from a config or metrics, weights, and counts or losses."""
    return RecordDict(
        {
            "arrays": ArrayRecord(list(arrays or ())),
            "values": ConfigRecord(dict(values)),
            "numbers": ConfigRecord(dict(numbers)),
        }
    )


def with_references(values: Mapping[str, Scalar], models: Parameters, count: int) -> RecordDict:
    """Like `packed`, for a model of `count` arrays that further models follow.

    Those travel apart, since a mod such as LocalDpMod compares the "arrays" that go in and out.
    """
    content = packed(values, list(map(bytes_to_ndarray, models.tensors[:count])))
    if references := models.tensors[count:]:
        content[_REFERENCES] = ConfigRecord({"tensors": references})
    return content


def values_in(content: RecordDict, record: str = "values") -> dict[str, Any]:
    """Read back the "values" or the "numbers" that `packed` stored."""
    return dict(content.config_records[record])


def arrays_in(content: RecordDict) -> NDArrays:
    """Read back the arrays that `packed` stored, in their order, and then any references."""
    record = content.array_records["arrays"]
    arrays = [record[str(place)].numpy() for place in range(len(record))]
    if _REFERENCES in content:
        arrays += map(bytes_to_ndarray, values_in(content, _REFERENCES)["tensors"])
    return arrays
