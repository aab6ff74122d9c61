"""Carry a NumPyClient's arguments and results in the records of Flower's Message API."""

from collections.abc import Mapping
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from flwr.common import NDArrays, Scalar

ACTION = "fugas"
"""Messages have the types "train.fugas" and so on, so an app's own handlers stay as they are."""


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


def values_in(content: RecordDict, record: str = "values") -> dict[str, Any]:
    """Read back the "values" or the "numbers" that `packed` stored."""
    return dict(content.config_records[record])


def arrays_in(content: RecordDict) -> NDArrays:
    """Read back the arrays that `packed` stored, in their order."""
    record = content.array_records["arrays"]
    return [record[str(place)].numpy() for place in range(len(record))]
