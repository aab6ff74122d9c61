"""What a model learns: one class for each value of the `task` setting."""

from clients.common.errors import InputError, own_frames, quoted
from clients.common.references import load_reference
from clients.local.problems.base import Problem
from clients.local.problems.language import Language
from clients.local.problems.supervised import CLASSIFYING, Regression
from clients.protocol.problems import CLASSIFICATION, LANGUAGE, REGRESSION
from clients.protocol.schema import Schema

__all__ = ["Problem", "build_problem"]


def build_problem(schema: Schema) -> Problem:
    """Create the problem of the run that has agreed on this schema."""
    if schema.task == CLASSIFICATION:
        return CLASSIFYING
    if schema.task == REGRESSION:
        return Regression(schema.target_scale)
    if schema.task == LANGUAGE:
        return Language()
    kind = load_reference(schema.task)
    if not (isinstance(kind, type) and issubclass(kind, Problem)):
        raise InputError(f"{quoted(schema.task)} is not a task. Subclass clients.Problem.")
    try:
        return kind()
    except Exception as error:
        raise InputError(
            f"the task {quoted(schema.task)} is created with no arguments, which raised "
            f"{type(error).__name__}: {error}{own_frames(error)}"
        ) from error
