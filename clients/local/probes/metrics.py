"""Run a user's own metrics on the site's data."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clients.common.errors import InputError, own_frames, quoted, quoted_list
from clients.common.references import load_reference
from clients.data.seeding import seed_everything
from clients.data.site import Site
from clients.local.batches import Batch, Shard
from clients.local.evaluator import EVALUATION_BATCH, Evaluation, SiteProbe

OFFERED = ("model", "forgotten", "retained", "test")


@dataclass(frozen=True)
class Batches:
    """Samples that can be iterated in batches, any number of times. `len` counts the samples."""

    shard: Shard

    def __iter__(self) -> Iterator[Batch]:
        return self.shard.in_order(EVALUATION_BATCH)

    def __len__(self) -> int:
        return len(self.shard)


def parameters_of(reference: str) -> list[str]:
    """Name the arguments, of those in `OFFERED`, that a user's metric takes."""
    function = load_reference(reference)
    try:
        signature = inspect.signature(function)
        open_ended = any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values())
        wanted = [name for name in OFFERED if open_ended or name in signature.parameters]
        signature.bind(**dict.fromkeys(wanted))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the metric {quoted(reference)} must be a function whose parameters are among "
            f"{quoted_list(OFFERED)}: {error}."
        ) from None
    return wanted


class OwnMetrics(SiteProbe):
    """Calls the user's metric functions at the end of a phase, and reports their failures."""

    def __init__(self, site: Site, references: Sequence[str]) -> None:
        super().__init__(site)
        self._references = references

    def measure(self, evaluation: Evaluation) -> dict[str, Any]:
        if not evaluation.order.final:
            return {}
        evaluator = evaluation.evaluator
        offered = {
            "model": evaluator.model,
            "forgotten": Batches(Shard.of(evaluator.as_trained, evaluation.members.forget)),
            "retained": Batches(Shard.of(evaluator.as_trained, evaluation.members.keep)),
            "test": Batches(Shard.of(evaluator.test, evaluation.held_out.mask("all"))),
        }
        values: dict[str, tuple[float, float]] = {}
        problems = []
        for reference in self._references:
            seed_everything(0)
            evaluator.model.eval()
            try:
                result = load_reference(reference)(
                    **{n: offered[n] for n in parameters_of(reference)}
                )
                values |= _weighted(result, reference.rpartition(":")[2])
            except Exception as error:
                problem = f"{type(error).__name__}: {error}"[:400] + own_frames(error)
                problems.append(f"{quoted(reference)} failed: {problem}")
        return {"own": values, "own_problems": problems}


def _weighted(result: Any, name: str) -> dict[str, tuple[float, float]]:
    """None, NaN and a weight of 0 mean that this client has no value."""
    named = result if isinstance(result, Mapping) else {name: result}
    pairs = {k: v if isinstance(v, tuple) else (v, 1) for k, v in named.items() if v is not None}
    numbers = {str(key): (float(value), float(weight)) for key, (value, weight) in pairs.items()}
    return {key: (v, w) for key, (v, w) in numbers.items() if math.isfinite(v * w) and w > 0}
