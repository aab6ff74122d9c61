"""Show where a user's own code failed."""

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
    return not file.startswith(_LIBRARIES)


def _frames(error: BaseException) -> list[traceback.FrameSummary]:
    """From the user's first, or all if the error arose elsewhere."""
    frames = traceback.extract_tb(error.__traceback__)
    return frames[next((n for n, frame in enumerate(frames) if is_own(frame.filename)), 0) :]


def own_frames(error: BaseException) -> str:
    """To end a message with. It is empty unless the error passed through the user's code."""
    frames = _frames(error)
    if not frames or not is_own(frames[0].filename):
        return ""
    return "\n" + "".join(traceback.format_list(frames)).rstrip()


def describe_bug(error: BaseException) -> str:
    """The error and its place, and then its traceback."""
    frames = _frames(error)
    last = next((frame for frame in reversed(frames) if is_own(frame.filename)), frames[-1])
    lead = f"{type(error).__name__} at {last.filename}, line {last.lineno}: {error}"
    return f"{lead}\nTraceback:\n{''.join(traceback.format_list(frames)).rstrip()}"
