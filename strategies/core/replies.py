"""Read clients' replies without copying them, and reject those that cannot be used."""

import io
from dataclasses import dataclass, field

import numpy as np
from flwr.common import FitRes, Parameters
from pydantic import ValidationError

from clients.protocol.instructions import FIT, FitReport, moment_blocks
from strategies.core.updates import Vector, Weights

NOT_FINITE = "its update holds NaN or infinity"


class RejectedError(ValueError):
    """A reply is unusable. The message says why, as a clause about its client."""


@dataclass(frozen=True)
class Reply:
    weights: Weights
    count: int
    report: FitReport
    moments: Weights = field(default_factory=list)
    """The answer to a survey, which leaves the weights as they were."""


def _view(tensor: bytes) -> Vector:
    stream = io.BytesIO(tensor)
    if np.lib.format.read_magic(stream) != (1, 0):
        return np.asarray(np.load(io.BytesIO(tensor), allow_pickle=False))
    shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    values = np.frombuffer(tensor, dtype, offset=stream.tell())
    return values.reshape(shape, order="F" if fortran else "C")


def views(parameters: Parameters) -> Weights:
    """Read-only arrays over the bytes of Flower's parameters."""
    return [_view(tensor) for tensor in parameters.tensors]


def is_finite(array: Vector) -> bool:
    if array.dtype.kind != "f":
        return True
    flat = array.reshape(-1)
    with np.errstate(over="ignore", invalid="ignore"):
        return bool(np.isfinite(flat @ flat) or np.isfinite(flat).all())


def all_finite(weights: Weights, before: Weights) -> bool:
    """A buffer such as an attention mask may hold infinities, if it held them before."""
    pairs = zip(weights, before, strict=True)
    return all(is_finite(now) or np.array_equal(now, old) for now, old in pairs)


def report_of(result: FitRes) -> FitReport:
    try:
        return FitReport.model_validate_json(str(result.metrics.get(FIT, "")))
    except ValidationError:
        raise RejectedError("its reply has no report; is it an UnlearningClient?") from None


def _fits_as_moment(moment: Vector, array: Vector) -> bool:
    if moment.dtype != np.float32 or not moment.size:
        return moment.dtype == np.float32
    if array.ndim < 2 or moment.ndim != 4 or len(array) % len(moment):
        return False
    blocks, side = moment_blocks(array[0].size)
    return moment.shape[1:] == (blocks, side, side) and not (moment.diagonal(0, 2, 3) < 0).any()


def read_reply(result: FitRes, current: Weights, count: int, survey: bool) -> Reply:
    report = report_of(result)
    try:
        arrays = views(result.parameters)
    except (ValueError, EOFError):
        raise RejectedError("its update is not made of arrays") from None
    if not len(arrays) == len(current) == len(report.trainable):
        raise RejectedError(f"its update has {len(arrays)} arrays, not {len(current)}")
    for index, (theirs, ours) in enumerate(zip(arrays, current, strict=True)):
        if survey and not _fits_as_moment(theirs, ours):
            raise RejectedError(f"array {index} of its reply is not that layer's input moments")
        if not survey and (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
            raise RejectedError(
                f"array {index} of its update is {theirs.dtype} {theirs.shape}, "
                f"not {ours.dtype} {ours.shape}"
            )
    if result.num_examples != count:
        raise RejectedError(
            f"it claims {result.num_examples:,} samples, after {count:,} in the handshake"
        )
    if not all_finite(arrays, current):
        raise RejectedError(NOT_FINITE)
    return Reply(current, count, report, arrays) if survey else Reply(arrays, count, report)
