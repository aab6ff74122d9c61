"""Load a user's own code, named as ``module:attribute``."""

import os
import re
import sys
from importlib import import_module
from typing import Any

from clients.common.errors import InputError, quoted

IMPORT_PATH = "FUGAS_IMPORT_PATH"


def is_reference(text: str) -> bool:
    return re.fullmatch(r"[^\W\d][\w.]*:[^\W\d]\w*", text) is not None and text[:3] != "hf:"


def load_reference(reference: str) -> Any:
    """Import from the installed packages, then from the folder where the command was given."""
    folder = os.environ.get(IMPORT_PATH, os.getcwd())
    if folder not in sys.path:
        sys.path.append(folder)
    module, _, attribute = reference.partition(":")
    try:
        return getattr(import_module(module), attribute)
    except Exception as error:
        raise InputError(
            f"cannot load {quoted(reference)}: {type(error).__name__}: {error}. "
            "The module must be installed, or lie in the working folder."
        ) from error
