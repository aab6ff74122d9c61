"""The error for bad input, and the wording that its messages share."""

import difflib
import json
import re
from collections.abc import Iterable, Sequence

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
