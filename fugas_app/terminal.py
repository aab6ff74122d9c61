"""What the command shows in a terminal."""

import json
import re
import textwrap
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Span, Text

from fugas_app.events import printable

_LINE_EVERY = 15
_COLOURS = {
    "retrained": "green",
    "exact": "green",
    "forgotten": "green",
    "masked": "yellow",
    "not-forgotten": "red",
    "damaged": "magenta",
}

console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
errors = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


def _fitted(text: str, screen: Console) -> str:
    """Break lines between words. A line with a command stays whole, so that it can be copied."""
    lines = printable(text).split("\n")
    if not screen.is_terminal:
        return "\n".join(lines)
    fill = partial(
        textwrap.fill, width=screen.width, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(
        line if re.search(r"(^\s*|: )(fugas|flwr|export) ", line) else fill(line) for line in lines
    )


def say(text: str) -> None:
    """Print text to standard output, with control characters escaped."""
    console.print(_fitted(text, console))


def emit(facts: object) -> None:
    """Print a command's result as JSON, for `--json`."""
    print(json.dumps(facts, indent=1))


def _announce(lead: str, style: str, text: str) -> None:
    errors.print(Text(_fitted(f"{lead} {text}", errors), spans=[Span(0, len(lead), style)]))


def warn(text: str) -> None:
    """Print a warning to standard error."""
    _announce("warning:", "bold yellow", text)


def complain(text: str) -> None:
    """Print an error message to standard error."""
    _announce("error:", "bold red", text)


def show_table(cells: Sequence[Sequence[str]], optional: Sequence[str] = ()) -> list[str]:
    """Print rows of cells as a table, and return the headings, which are its first row.

    The `optional` columns are dropped, first to last, until the table fits the terminal.
    """
    columns = list(zip(*cells, strict=True))
    for dropped in optional:
        if sum(max(map(len, column)) + 2 for column in columns) > console.width:
            columns = [column for column in columns if column[0] != dropped]
    heading, *rows = zip(*columns, strict=True)
    table = Table(*heading, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(Text(printable(cell), style=_COLOURS.get(cell, "")) for cell in row))
    # A table cut to the terminal's width would hide digits, so let it overflow.
    Console(width=400, highlight=False).print(table)
    return list(heading)


class Watcher:
    """Shows the ServerApp's events: a bar in a terminal, else a line now and then."""

    def __init__(self, bar: Progress) -> None:
        self._bar, self._task = bar, bar.add_task("starting", total=None, left="")
        self._first: tuple[float, int] | None = None
        self._printed = 0.0

    def __call__(self, event: dict[str, Any]) -> None:
        if event["kind"] != "progress":
            (warn if event["kind"] == "warning" else say)(event["text"])
            return
        now, done, total = time.monotonic(), event["done"], event["total"]
        started, done_then = self._first = self._first or (now, done)
        left = ""
        if now - started > 2 and done > done_then:
            seconds = (now - started) / (done - done_then) * max(total - done, 0)
            left = f"{timedelta(seconds=round(seconds))} left"
        text = printable(event["text"])
        self._bar.update(self._task, description=text, completed=done, total=total, left=left)
        if not errors.is_terminal and now - self._printed > _LINE_EVERY:
            self._printed = now
            errors.print(f"[{done}/{total}] {text}  {left}".rstrip())


@contextmanager
def watching() -> Iterator[Watcher]:
    """Show a progress bar while the block runs, and yield the `Watcher` that feeds it."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[left]}"),
    )
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        yield Watcher(bar)
