"""Write the reference at the end of docs/settings.md, from the settings' models.

A key's meaning is its field's docstring. Run `python -m tools.settings_page` after a change.
"""

import ast
import inspect
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from fugas_app.settings.keys import Settings
from fugas_app.settings.loading import build_settings
from fugas_app.settings.method_registry import sections

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
_HEADING = "\n## Keys\n"
_INTRODUCTION = """
<!-- From here on, made by `python -m tools.settings_page`. -->
Each key has its default in brackets, unless it is unset. `forget-classes`, `forget-samples` and
`then` are [the flags](comparing.md#kinds-of-request) `--class`, `--samples` and `--then`.
"""
_EXPLAINED_IN = {
    "data": "[Data](data.md)",
    "finetune": "[Fine-tuning](data.md#fine-tune-a-pretrained-model)",
    "exact": "[Exact heads](exact.md)",
    "backdoor": "[The backdoor](audit.md#the-backdoor)",
    "tracer": "[The tracer](audit.md#the-tracer)",
    "canaries": "[Canaries](audit.md#canaries)",
    "audit": "[The audit](audit.md#the-verdict)",
    "record": "[Sums of updates](methods.md#sums-of-updates)",
    "wandb": "[Weights & Biases](comparing.md#weights--biases)",
}


def _docstrings(model: type[BaseModel]) -> dict[str, str]:
    """Return the text that follows each field in the model's source, or in that of its bases."""
    found = {}
    for kind in reversed(model.__mro__[: model.__mro__.index(BaseModel)]):
        (definition,) = ast.parse(inspect.getsource(kind)).body
        assert isinstance(definition, ast.ClassDef)
        for pair in pairwise(definition.body):
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    found[name] = " ".join(text.split())
    return found


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def _with_default(key: str, default: Any) -> str:
    values = default if isinstance(default, list) else [] if default is None else [default]
    shown = ",".join(f"{v:g}" if isinstance(v, float) else str(v).lower() for v in values)
    return f"`{key}` ({shown})" if shown else f"`{key}`"


def _entries(model: type[BaseModel], prefix: str, defaults: dict[str, Any]) -> Iterator[str]:
    docstrings = _docstrings(model)
    for name, field in model.model_fields.items():
        if (key := f"{prefix}{field.alias}") in defaults:
            default, text = defaults[key], docstrings.get(name, "")
            others = [f"`{c}`" for c in _choices(field.annotation) if c != default]
            if any(choice not in text for choice in others):
                text = f"{'Or ' if default else ''}{', '.join(others)}. {text}".strip()
            yield f"- {_with_default(key, default)}{': ' if text else ''}{text}"


def _reference() -> Iterator[str]:
    defaults = build_settings(None, {}).flat()
    yield from _entries(Settings, "", defaults)
    for field in Settings.model_fields.values():
        if isinstance(field.default, BaseModel):
            link = f" See {page}." if (page := _EXPLAINED_IN.get(str(field.alias))) else ""
            yield f"\n### {field.alias}\n\n{field.default.__doc__}{link}\n"
            yield from _entries(type(field.default), f"{field.alias}.", defaults)
    yield "\n### The methods' options\n\nSee [Methods](methods.md).\n"
    for method in sections():
        own = (item for item in defaults.items() if item[0].startswith(f"{method}."))
        yield "- " + ", ".join(_with_default(*item) for item in own)


def render() -> str:
    """Return the text of docs/settings.md, with its last section made anew."""
    before, _ = PAGE.read_text(encoding="utf-8").split(_HEADING)
    return "\n".join([before + _HEADING + _INTRODUCTION, *_reference(), ""])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
