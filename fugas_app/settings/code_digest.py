"""A digest of what a user's own code does, apart from comments and unrelated code."""

import hashlib
import inspect
import sys
from argparse import Namespace
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from pydantic import BaseModel

from clients.common.errors import InputError
from clients.common.references import is_reference, load_reference
from clients.common.tracebacks import RESERVED, is_own

_PLAIN = (bool, int, float, str, bytes, type(None))


class _Walk:
    """Follows an object into all of the user's own code and values that it refers to."""

    def __init__(self, root: Any) -> None:
        self._package, self._seen = getattr(root, "__module__", "").partition(".")[0], set[int]()

    def _is_own(self, module: str) -> bool:
        file, package = getattr(sys.modules.get(module), "__file__", None), module.partition(".")[0]
        own = module == "__main__" or package == self._package or bool(file and is_own(file))
        return own and package not in RESERVED

    def parts(self, thing: Any) -> Iterator[str]:
        """Yield the strings that stand for `thing` in the digest."""
        if isinstance(thing, _PLAIN):
            yield repr(thing)
        elif isinstance(thing, set | frozenset):
            yield from sorted(part for item in thing for part in self.parts(item))
        elif isinstance(thing, tuple | list | dict):
            for item in thing.items() if isinstance(thing, dict) else thing:
                yield from self.parts(item)
        elif isinstance(thing, type | FunctionType):
            yield thing.__name__
            if id(thing) not in self._seen and self._is_own(thing.__module__):
                self._seen.add(id(thing))
                yield from self._class(thing) if isinstance(thing, type) else self._function(thing)
        elif hasattr(thing, "shape") and hasattr(thing, "tolist"):  # An array or a tensor.
            values = thing.detach().double().cpu().numpy() if hasattr(thing, "detach") else thing
            yield hashlib.sha256(values.tobytes()).hexdigest()
        elif not isinstance(thing, ModuleType) and id(thing) not in self._seen:
            self._seen.add(id(thing))
            # Properties and partial functions; and objects that hold settings or weights.
            inner = (getattr(thing, name, None) for name in ("fget", "func", "__wrapped__"))
            yield from self.parts([part for part in inner if inspect.isfunction(part)])
            if callable(getattr(type(thing), "state_dict", None)):
                yield from self.parts((type(thing), dict(thing.state_dict())))
            elif self._is_own(type(thing).__module__) or isinstance(
                thing, SimpleNamespace | Namespace
            ):
                yield from self.parts((type(thing), getattr(thing, "__dict__", {})))

    def _class(self, kind: type) -> Iterator[str]:
        yield from self.parts(kind.__bases__)
        if issubclass(kind, BaseModel):
            yield from self.parts({name: f.default for name, f in kind.model_fields.items()})
        for name, value in vars(kind).items():
            if inspect.isfunction(value) or not name.startswith(("__", "_abc", "model_")):
                yield from self.parts((name, value))

    def _function(self, function: FunctionType) -> Iterator[str]:
        function = inspect.unwrap(function)
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        yield from self.parts((function.__defaults__, function.__kwdefaults__, cells))
        yield from self._code(function.__code__, function.__globals__)

    def _code(self, code: CodeType, names: dict[str, Any]) -> Iterator[str]:
        yield repr((code.co_code, code.co_names))
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from self._code(constant, names)
                continue
            yield from self.parts(constant)
            # An objective is named in a string, such as f"{__name__}:Unsure".
            if isinstance(constant, str) and is_reference(f"_{constant}"):
                module, _, name = constant.rpartition(":")
                yield from self.parts(_named(module, name) if module else names.get(name))
        for value in (names[name] for name in code.co_names if name in names):
            if isinstance(value, ModuleType) and self._is_own(value.__name__):
                value = [vars(value).get(name) for name in code.co_names]
            yield from self.parts(value)


def _named(module: str, name: str) -> Any:
    try:
        return load_reference(f"{module}:{name}")
    except InputError:
        return None  # It only looked like a reference.


def source_digest(thing: Any) -> str:
    """Digest what a class or function does. The result names the Python version too."""
    digest = hashlib.sha256("\n".join(_Walk(thing).parts(thing)).encode(errors="replace"))
    return f"{sys.implementation.cache_tag} {digest.hexdigest()[:16]}"


def differ(first: str | None, second: str | None) -> bool:
    """Tell whether two digests show different code. Across Python versions, they never do."""
    return bool(first and second and first != second and first.split()[0] == second.split()[0])
