"""How a command can fail, and the exit status for each way."""

from clients.common.errors import InputError
from clients.common.tracebacks import describe_bug
from strategies.core.errors import RoundError

FAILED, BAD_INPUT = 1, 2


class RunError(RuntimeError):
    """The input was fine, but the run could not be completed."""


class MistakenRequestError(InputError):
    """A request names what cannot be meant, so it is not kept on record."""


def explain(error: BaseException) -> tuple[int, str] | None:
    """Return the exit status and message for an expected error, or None for a bug."""
    if isinstance(error, InputError):
        return BAD_INPUT, str(error)
    if isinstance(error, RunError | RoundError):
        return FAILED, str(error)
    if isinstance(error, OSError) and error.strerror:
        place = f"{error.filename}: " if error.filename else ""
        return FAILED, f"{place}{error.strerror}. Mend that, then give the same command to resume."
    return None


def explain_any(error: BaseException) -> tuple[int, str]:
    """Return the exit status and message for any error. A bug's message shows where it arose."""
    return explain(error) or (FAILED, describe_bug(error))
