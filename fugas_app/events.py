"""The ServerApp's messages. Flower's log stream carries them to the command or to the user."""

import json
from typing import Any

PREFIX = "fugas-event "


def printable(text: str) -> str:
    """Keep users' text from sending escape sequences to a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def parse_event(line: str) -> dict[str, Any] | None:
    _, found, content = line.partition(PREFIX)
    try:
        return dict(json.JSONDecoder().raw_decode(content)[0]) if found else None
    except (ValueError, TypeError):
        return None


class Reporter:
    def __init__(self, as_json: bool = False) -> None:
        self.as_json = as_json
        self._done = self._total = 0

    def _emit(self, kind: str, text: str, **details: int) -> None:
        if self.as_json:
            line = PREFIX + json.dumps({"kind": kind, "text": text, **details})
        else:
            lead = {"progress": f"[{self._done}/{self._total}] ", "note": ""}
            line = lead.get(kind, f"{kind}: ") + printable(text)
        print(line + "\n", end="", flush=True)

    def expect(self, rounds: int) -> None:
        self._total += rounds

    def advance(self, text: str, rounds: int = 1) -> None:
        self._done += rounds
        self._emit("progress", text, done=self._done, total=self._total)

    def say(self, text: str) -> None:
        self._emit("note", text)

    def warn(self, text: str) -> None:
        self._emit("warning", text)

    def finish(self, status: int, text: str) -> None:
        self._emit("error" if status else "done", text, status=status)
