"""Read clients' replies without copying them, and reject those that cannot be used."""

import io
from dataclasses import dataclass

import numpy as np
from flwr.common import FitRes, Parameters
from pydantic import ValidationError

from clients.protocol.instructions import FIT, MOST_SAMPLES, FitReport
from strategies.core.updates import Vector, Weights

NOT_FINITE = "its update holds NaN or infinity"


class RejectedError(ValueError):
    """A reply is unusable. The message says why, as a clause about its client."""


@dataclass(frozen=True)
class Reply:
    """One client's answer to one task, after it has passed every check."""

    client: str
    arrays: Weights
    count: int
    report: FitReport


def _view(tensor: bytes) -> Vector:
    stream = io.BytesIO(tensor)
    if np.lib.format.read_magic(stream) != (1, 0):
        return np.asarray(np.load(io.BytesIO(tensor), allow_pickle=False))
    shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    values = np.frombuffer(tensor, dtype, offset=stream.tell())
    return values.reshape(shape, order="F" if fortran else "C")


def views(parameters: Parameters) -> Weights:
    """Return read-only arrays over the bytes of Flower's parameters, without copying."""
    return [_view(tensor) for tensor in parameters.tensors]


def is_finite(array: Vector) -> bool:
    """Tell whether an array is free of NaN and infinity, with one dot product as a rule."""
    if array.dtype.kind != "f":
        return True
    flat = array.reshape(-1)
    with np.errstate(over="ignore", invalid="ignore"):
        return bool(np.isfinite(flat @ flat) or np.isfinite(flat).all())


def all_finite(weights: Weights, before: Weights) -> bool:
    """Tell whether every array is finite or unchanged since `before`.

    A buffer such as an attention mask may hold infinities, if it held them before.
    """
    pairs = zip(weights, before, strict=True)
    return all(is_finite(now) or np.array_equal(now, old) for now, old in pairs)


def report_of(result: FitRes) -> FitReport:
    """Read the report that a client attaches to its result, or reject the reply."""
    try:
        return FitReport.model_validate_json(str(result.metrics.get(FIT, "")))
    except ValidationError:
        raise RejectedError("its reply has no report; is it an UnlearningClient?") from None


def read_reply(result: FitRes, client: str, current: Weights, count: int) -> Reply:
    """Check a result against the `current` model, and reject it if it cannot be used.

    `count` is the number of samples that the client gave in the handshake.
    """
    report = report_of(result)
    try:
        arrays = views(result.parameters)
    except (ValueError, EOFError):
        raise RejectedError("its update is not made of arrays") from None
    if not len(arrays) == len(current) == len(report.trainable):
        raise RejectedError(f"its update has {len(arrays)} arrays, not {len(current)}")
    for index, (theirs, ours) in enumerate(zip(arrays, current, strict=True)):
        if (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
            raise RejectedError(
                f"array {index} of its reply is {theirs.dtype} {theirs.shape}, "
                f"not {ours.dtype} {ours.shape}"
            )
    if not 0 < result.num_examples <= MOST_SAMPLES:
        raise RejectedError(
            f"it claims {result.num_examples:,} samples, after {count:,} in the handshake"
        )
    if not all_finite(arrays, current):
        raise RejectedError(NOT_FINITE)
    # A site's data may grow at any time, but only a handshake can raise its weight.
    return Reply(client, arrays, min(count, result.num_examples), report)
