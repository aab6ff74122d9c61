"""A digest of the source of a user's own class or function, by which an edit is noticed."""

import hashlib
import inspect
import re
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

from clients.common.errors import is_own

_SCHEME = "source"


@cache  # What is loaded goes on running as it was, even if its file is edited later.
def _file_of(definition: Any) -> str:
    with suppress(OSError, TypeError):  # Some have no file.
        if is_own(file := inspect.getfile(definition)):
            return Path(file).read_text(errors="replace")
    return ""


def _sources(thing: Any, seen: set[Any]) -> Iterator[str]:
    """Yield a definition's whole file, or without a module of its own, its text and what it names.

    A cell has no file, and a script also holds the experiment, whose edits must not count.
    """
    if isinstance(thing, int | float | str):
        yield repr(thing)
    if not (inspect.isclass(thing) or inspect.isfunction(thing)) or thing in seen:
        return
    seen.add(thing)
    yield thing.__name__
    named = list(getattr(thing, "__bases__", ()))
    if thing.__module__ != "__main__" and "<locals>" not in thing.__qualname__:
        yield _file_of(cast(Hashable, thing))
    elif inspect.isclass(thing):
        members = vars(thing).items()
        named += [v for k, v in members if callable(v) or not k.startswith("_")]
    else:
        with suppress(OSError):  # Python's own prompt keeps no source.
            yield (text := inspect.getsource(thing := inspect.unwrap(thing)))
            used = inspect.getclosurevars(thing)
            named += [value for _, value in sorted({**used.globals, **used.nonlocals}.items())]
            # An objective may be named in a string, such as f"{__name__}:Unsure".
            named += filter(callable, map(thing.__globals__.get, re.findall(r":(\w+)", text)))
    for other in named:
        yield from _sources(other, seen)


def source_digest(thing: Any) -> str:
    """Digest the source of a class or function, and of the user's own base classes."""
    text = "\n".join(_sources(getattr(thing, "func", thing), set()))  # Of a partial, its function.
    return f"{_SCHEME} {hashlib.sha256(text.encode(errors='replace')).hexdigest()[:16]}"


def differ(first: str | None, second: str | None) -> bool:
    """Tell whether two digests show different code. One of an earlier release shows nothing."""
    return first != second and all(str(digest).startswith(_SCHEME) for digest in (first, second))
