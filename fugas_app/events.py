"""The ServerApp's messages. Flower's log stream carries them to the command or to the user."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

PREFIX = "fugas-event "


def printable(text: str) -> str:
    """Keep users' text from sending escape sequences to a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def append_to_log(file: Path, kind: str, text: str) -> None:
    """Add a line to a run's log. If that fails, it must not stop the run or hide why it ended."""
    private = partial(os.open, mode=0o600)
    with suppress(OSError), open(file, "a", encoding="utf-8", opener=private) as log:
        log.write(f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} {kind}: {printable(text)}\n")


def parse_event(line: str) -> dict[str, Any] | None:
    """Find the event in a line of Flower's log stream. Returns None if the line has none."""
    _, found, content = line.partition(PREFIX)
    try:
        return dict(json.JSONDecoder().raw_decode(content)[0]) if found else None
    except (ValueError, TypeError):
        return None


class Reporter:
    """Prints a job's progress, notes and warnings, as text or as JSON events, and logs them."""

    def __init__(self, as_json: bool = False) -> None:
        self.as_json = as_json
        self.log_file: Path | None = None
        self._done = self._total = 0

    def log(self, kind: str, text: str) -> None:
        """Write a line to the run's log file only."""
        if self.log_file:
            append_to_log(self.log_file, kind, text)

    def _tell(self, kind: str, text: str, **details: int) -> None:
        self.log(kind, text)
        self._emit(kind, text, **details)

    def _emit(self, kind: str, text: str, **details: int) -> None:
        if self.as_json:
            line = PREFIX + json.dumps({"kind": kind, "text": text, **details})
        else:
            lead = {"progress": f"[{self._done}/{self._total}] ", "note": ""}
            line = lead.get(kind, f"{kind}: ") + printable(text)
        print(line + "\n", end="", flush=True)

    def expect(self, rounds: int) -> None:
        """Add rounds to the total that the progress bar counts toward."""
        self._total += rounds

    def advance(self, text: str, rounds: int = 1) -> None:
        """Report that `rounds` more rounds are done."""
        self._done += rounds
        self._tell("progress", text, done=self._done, total=self._total)

    def say(self, text: str) -> None:
        """Tell the user something worth knowing."""
        self._tell("note", text)

    def warn(self, text: str) -> None:
        """Tell the user of a problem that does not stop the job."""
        self._tell("warning", text)

    def finish(self, status: int, text: str) -> None:
        """Report the job's end, with its exit status and its closing message or error."""
        self._emit("error" if status else "done", text, status=status)


class Relay(Reporter):
    """A reporter that hands each event to a function, for a job in the command's own process."""

    def __init__(self, on_event: Callable[[dict[str, Any]], None]) -> None:
        super().__init__()
        self._on_event = on_event

    def _emit(self, kind: str, text: str, **details: int) -> None:
        self._on_event({"kind": kind, "text": text, **details})
