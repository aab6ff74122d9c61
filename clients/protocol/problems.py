"""The values of the `task` setting, and the names of what is measured for each sample."""

from typing import Annotated

from pydantic import AfterValidator

from clients.common.references import is_reference

CLASSIFICATION = "classification"
REGRESSION = "regression"
LANGUAGE = "language"
BUILT_IN_TASKS = (CLASSIFICATION, REGRESSION, LANGUAGE)

NO_CLASS = "all"
"""Where a task has no classes, every sample is counted under this name."""

LOSS = "loss"
WEIGHT = "weight"
"""How much a sample counts in a mean, such as its number of tokens. By default 1."""
ACCURACY = "accuracy"
SQUARED_ERROR = "squared_error"
EXTRACTION = "extraction_strength"
MIN_K = "min_k"
BUILT_IN_MEASURES = (LOSS, WEIGHT, ACCURACY, SQUARED_ERROR, EXTRACTION, MIN_K)


def _known_task(name: str) -> str:
    if name not in BUILT_IN_TASKS and not is_reference(name):
        raise ValueError(f"give one of {', '.join(BUILT_IN_TASKS)}, or your own as module:Class")
    return name


TaskName = Annotated[str, AfterValidator(_known_task)]
