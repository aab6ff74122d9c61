"""Make sense of the metrics that a user's handlers report, of which only the names are known."""

import math
import re
from collections.abc import Mapping
from typing import Any

from flwr.app import Message, MetricRecord

_ACCURACY = re.compile(r"(?<![a-z])acc(uracy)?(?![a-z])", re.IGNORECASE)
_LOSS = re.compile(r"loss|error|perplexity|(?<![a-z])(r?mse|mae|nll|ppl)(?![a-z])", re.IGNORECASE)
_NEGATED = re.compile(r"(?<![a-z])neg", re.IGNORECASE)


def numbers_in(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """The metrics that are single numbers."""
    return {n: float(v) for n, v in (metrics or {}).items() if isinstance(v, int | float)}


def reported(reply: Message, weight_key: str) -> tuple[dict[str, float], float]:
    """A reply's metrics, and its number of samples. That is 1 if it gives none."""
    records = reply.content.metric_records.values()
    numbers = {name: value for record in records for name, value in numbers_in(record).items()}
    weight = numbers.pop(weight_key, 1)
    return numbers, weight if 0 < weight < math.inf else 1


def accuracy_in(metrics: Mapping[str, float], *others: Mapping[str, float]) -> float | None:
    """The first metric with a name such as "eval_acc", as a fraction even if given in percent.

    The metrics of `others` are in the same unit, and show whether 0.9 means 0.9%.
    """
    if (name := next(filter(_ACCURACY.search, metrics), None)) is None:
        return None
    in_percent = any(each.get(name, 0) > 1 + 1e-6 for each in (metrics, *others))
    return metrics[name] / 100 if in_percent else metrics[name]


def loss_name(metrics: Mapping[str, float]) -> str | None:
    """The name of the first metric of which less is better, such as "eval_loss" or "mse"."""
    return next((name for name in metrics if _LOSS.search(name)), None)


def loss_in(metrics: Mapping[str, float], name: str | None = None) -> float:
    """That metric's value, or NaN. One that scikit-learn has negated gets its sign back."""
    value = metrics.get(name := name or loss_name(metrics) or "", math.nan)
    return abs(value) if _NEGATED.search(name) else value


def as_metric_record(stored: Mapping[str, Any] | None) -> MetricRecord | None:
    """Read back metrics from JSON, which has null in place of NaN."""

    def number(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(number, value))
        return math.nan if value is None else value

    return None if stored is None else MetricRecord({n: number(v) for n, v in stored.items()})
