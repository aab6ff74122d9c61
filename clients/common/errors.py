"""The error for bad input, and how messages quote names and point to a user's own code."""

import difflib
import json
import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_MAY_QUOTE = ContextVar("may_quote_data", default=True)


@contextmanager
def data_unquoted() -> Iterator[None]:
    """Within this block, messages say where a cell or an id is, and not what it is."""
    token = _MAY_QUOTE.set(False)
    try:
        yield
    finally:
        _MAY_QUOTE.reset(token)


def may_quote_data() -> bool:
    """Tell whether messages go only to whoever gave the command at the site."""
    return _MAY_QUOTE.get()


def quoted_data(value: object, instead: str) -> str:
    """Quote a cell or an id, or return the words `instead` if the message will be kept."""
    return quoted(value) if may_quote_data() else instead


_FAULTS_SHOWN = 20


class InputError(ValueError):
    """A setting, file or request cannot be used. The message names the cause and the way out."""


def quoted(text: object) -> str:
    """Quote a user's text, with control characters escaped."""
    return json.dumps(str(text), ensure_ascii=False)


def natural_order(name: str) -> tuple[list[str | int], str]:
    """Return a sort key that puts "site-2" before "site-10"."""
    parts = re.split(r"([0-9]{1,30})", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def quoted_list(names: Iterable[str], most: int = 12) -> str:
    """Quote and sort names for a message, and show at most `most` of them."""
    shown = [quoted(name) for name in sorted(names, key=natural_order)]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return (", ".join(shown[:most]) or "none") + more


def suggestion(name: str, choices: Iterable[str]) -> str:
    """Suggest the nearest choice to a misspelt name, or list all choices if none is near."""
    known = list(choices)
    nearest = difflib.get_close_matches(name.lower(), known, n=1)
    return (
        f"Did you mean {quoted(nearest[0])}?" if nearest else f"Choose from {quoted_list(known)}."
    )


class FaultsError(InputError):
    """Several things are wrong with one input, and the message lists them together."""

    def __init__(self, faults: Sequence[str]) -> None:
        self.faults = list(faults)
        shown = self.faults[:_FAULTS_SHOWN]
        if len(faults) > _FAULTS_SHOWN:
            shown.append(f"... and {len(faults) - _FAULTS_SHOWN:,} more.")
        several = f"{len(faults):,} things are wrong:" + "".join(f"\n  {f}" for f in shown)
        super().__init__(several if len(faults) > 1 else faults[0])


def raise_all(faults: Sequence[str]) -> None:
    """Raise one error that lists all the faults, if there are any."""
    if faults:
        raise FaultsError(faults)


RESERVED = ("clients", "strategies", "fugas_app")
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(f"{Path(__file__).parents[2] / package}/" for package in RESERVED),
    "<frozen",
)


def is_own(file: str) -> bool:
    """Tell whether a source file is the user's own, and not part of a library or of FUGAS."""
    return not file.startswith(_LIBRARIES)


def _frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Return the frames from the first one in the user's code, or all if there is none."""
    frames = traceback.extract_tb(error.__traceback__)
    return frames[next((n for n, frame in enumerate(frames) if is_own(frame.filename)), 0) :]


def own_frames(error: BaseException) -> str:
    """Format the traceback to end a message with, if the error passed through the user's code."""
    frames = _frames(error)
    if not frames or not is_own(frames[0].filename):
        return ""
    return "\n" + "".join(traceback.format_list(frames)).rstrip()


def describe_bug(error: BaseException) -> str:
    """Describe an unexpected error: its type and place first, and then its traceback."""
    frames = _frames(error)
    last = next((frame for frame in reversed(frames) if is_own(frame.filename)), frames[-1])
    lead = f"{type(error).__name__} at {last.filename}, line {last.lineno}: {error}"
    return f"{lead}\nTraceback:\n{''.join(traceback.format_list(frames)).rstrip()}"


def cause_of(reason: str | None) -> str:
    """An error reply's own message, without the traceback that Flower and Ray put around it."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", reason or "").rpartition("occurred. Message: ")[2]
    text = re.sub(r"^<class '[\w.()]+'>:<'|'>$", "", text.strip())
    return " ".join(text.split())[:400] or "it raised an error"
