"""A digest of the source of a user's own class or function, by which an edit is noticed."""

import ast
import hashlib
import inspect
import re
import sys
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


def _statements(file_text: str, name: str) -> str:
    """Return the statements that define `name`, and those of all the names that they mention."""
    defining: dict[str, str] = {}
    for node in ast.parse(file_text).body:
        targets = getattr(node, "targets", [getattr(node, "target", ast.Pass())])
        for inner in ast.walk(node):
            if isinstance(inner, ast.Expr) and isinstance(inner.value, ast.Constant):
                inner.value.value = None  # A docstring.
        for own in re.findall(r"\w+", getattr(node, "name", " ".join(map(ast.unparse, targets)))):
            defining[own] = defining.get(own, "") + ast.unparse(node) + "\n"
    text, waiting = "", [name]
    while waiting:
        text += (found := defining.pop(waiting.pop(), ""))
        waiting += re.findall(r"\w+", found)
    return text


def _imported(module: Any, words: list[str]) -> list[Any]:
    """Find the user's own definitions that these words name in a module, or in its imports."""
    names = vars(module) if module else {}
    homes = [names, *(vars(m) for m in map(names.get, words) if inspect.ismodule(m))]
    found = (home.get(word) for home in homes for word in dict.fromkeys(words))
    defined: list[Any] = [f for f in found if inspect.isclass(f) or inspect.isfunction(f)]
    return list(filter(_file_of, defined))


def _sources(thing: Any, seen: set[Any], whole_files: bool) -> Iterator[str]:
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
        text = _file_of(cast(Hashable, thing))
        if not whole_files:
            text = _statements(text, thing.__qualname__.partition(".")[0])
            named += _imported(sys.modules.get(thing.__module__), re.findall(r"\w+", text))
        yield text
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
        yield from _sources(other, seen, whole_files)


def source_digest(thing: Any, whole_files: bool = True) -> str:
    """Digest the source of a class or function, and of the user's own base classes.

    Without `whole_files`, only the code that it reaches counts, and no comment or layout.
    """
    function = getattr(thing, "func", thing)  # Of a partial.
    text = "\n".join(_sources(function, set(), whole_files))
    return f"{_SCHEME} {hashlib.sha256(text.encode(errors='replace')).hexdigest()[:16]}"


def differ(first: str | None, second: str | None) -> bool:
    """Tell whether two digests show different code. One of an earlier release shows nothing."""
    return first != second and all(str(digest).startswith(_SCHEME) for digest in (first, second))
