"""Show where and why a user's own code failed."""

import re
import sysconfig
import traceback
from pathlib import Path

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
