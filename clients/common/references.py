"""Load a user's own code, named as ``module:attribute`` or ``path/file.py:attribute``."""

import os
import re
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from clients.common.errors import RESERVED, InputError, own_frames, quoted

IMPORT_PATH = "FUGAS_IMPORT_PATH"
PRETRAINED = ("hf:", "timm:")
"""How the name of a pretrained model begins."""
_DEFINED_HERE: dict[str, Any] = {}


def reference_to(thing: Any, name: str | None = None) -> str:
    """Return a ``module:attribute`` name for an object, which `load_reference` accepts.

    An object that cannot be imported, such as a class from a notebook, is remembered in this
    process under that name.
    """
    own = getattr(thing, "__name__", "")
    module = getattr(thing, "__module__", "__main__") if own.isidentifier() else "__main__"
    reference = f"{module}:{own if own.isidentifier() else name}"
    _DEFINED_HERE.pop(reference, None)
    if module == "__main__" or getattr(sys.modules.get(module), own, None) is not thing:
        _DEFINED_HERE[reference] = thing
    return reference


def is_defined_here(reference: str) -> bool:
    """Tell whether the reference names an object that exists only in this process."""
    return reference in _DEFINED_HERE


def is_importable(reference: str) -> bool:
    """Tell whether another process could load the reference."""
    return not is_defined_here(reference) and not reference.startswith("__main__:")


def is_reference(text: str) -> bool:
    """Tell whether a setting's value names code, and not a path or a built-in choice."""
    named = re.fullmatch(r"(?:[^\W\d][\w.]*|.+\.py):[^\W\d]\w*", text)
    return named is not None and not text.startswith(PRETRAINED)


def load_reference(reference: str) -> Any:
    """Import from the installed packages, then from the folder where the command was given."""
    if reference in _DEFINED_HERE:
        return _DEFINED_HERE[reference]
    folder = Path(os.environ.get(IMPORT_PATH, os.getcwd()))
    _append_to_import_path(folder)
    name, _, attribute = reference.rpartition(":")
    file = folder / os.path.expanduser(name)
    # "tools.py" could also be the module "py" of a package, as long as there is no such file.
    by_path = name.endswith(".py") and (file.exists() or "/" in name)
    try:
        return getattr(_run_file(name, file) if by_path else import_module(name), attribute)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}. {_advice(name, attribute, folder, error)}"
        message = f"cannot load {quoted(reference)}: {problem}".rstrip()
        raise InputError(message + own_frames(error)) from error


def _append_to_import_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _run_file(name: str, file: Path) -> ModuleType:
    """Import a file as a module named by its path, so f"{__name__}:Class" is a reference too."""
    if name in sys.modules and sys.modules[name].__file__ == str(file):
        return sys.modules[name]
    spec = spec_from_file_location(name, file)
    assert spec is not None
    assert spec.loader is not None
    _append_to_import_path(file.parent)
    module = sys.modules[name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _advice(name: str, attribute: str, folder: Path, error: Exception) -> str:
    if name.endswith(".py"):
        return (
            f"A relative path starts at {folder}."
            if isinstance(error, OSError | ImportError)
            else ""
        )
    stem, top = name.replace(".", "/"), name.partition(".")[0]
    files = [path for path in (f"{stem}.py", f"{stem}/__init__.py") if (folder / path).is_file()]
    if not files:
        return "The module must be installed, or lie in the working folder."
    taken_by = getattr(sys.modules.get(top), "__file__", None)
    if taken_by and Path(taken_by) not in (folder / f"{top}.py", folder / top / "__init__.py"):
        owner = "FUGAS" if top in RESERVED else "an installed module"
        return (
            f"The name {quoted(top)} is taken by {owner}. "
            f"Name your file by its path: {quoted(f'{files[0]}:{attribute}')}."
        )
    return ""
