"""How a command can fail, and the exit status for each way."""

from collections.abc import Mapping

from clients.common.errors import InputError, describe_bug, quoted
from strategies.core.errors import RoundError

FAILED, BAD_INPUT, TRACE_FOUND = 1, 2, 3


class RunError(RuntimeError):
    """The input was fine, but the run could not be completed."""


class NewRequestError(Exception):
    """A request now covers data that the running job uses, so the job must shake hands anew."""


class RejectedError(RunError):
    """A request's model was too damaged to be adopted."""


class MistakenRequestError(InputError):
    """A request names what cannot be meant, so it is not kept on record."""


def absence_error(reasons: Mapping[str, str], way: str = "--without and its id") -> RunError:
    """The error of a retraining that lacks these retained clients, given with the reasons."""
    details = "; ".join(f"client {quoted(c)}: {why}" for c, why in list(reasons.items())[:5])
    return RunError(
        f"a retraining needs every retained client ({details.rstrip('.')}). Bring it back, or to "
        f"go on without it, add {way}."
    )


def explain(error: BaseException) -> tuple[int, str] | None:
    """Return the exit status and message for an expected error, or None for a bug."""
    if isinstance(error, InputError):
        return BAD_INPUT, str(error)
    if isinstance(error, RunError | RoundError):
        return FAILED, str(error)
    if isinstance(error, OSError) and error.strerror:
        place = f"{error.filename}: " if error.filename else ""
        return FAILED, f"{place}{error.strerror}. Mend that, and the same command resumes."
    return None


def explain_any(error: BaseException) -> tuple[int, str]:
    """Return the exit status and message for any error. A bug's message shows where it arose."""
    return explain(error) or (FAILED, describe_bug(error))
