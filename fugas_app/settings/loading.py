"""Build settings from presets, TOML files, `--set` and Flower's run config."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError, create_model

from clients.common.errors import InputError, quoted, suggestion
from clients.common.references import PRETRAINED, is_reference
from clients.common.text import read_text
from clients.protocol.base_models import Section
from fugas_app.settings.keys import Settings, flatten
from fugas_app.settings.method_registry import ALL, require_method, sections
from fugas_app.settings.name_checks import check_task, display_names
from fugas_app.settings.requests import REQUEST_KEYS, check_requests
from strategies import EXACT, METHODS

Flat = dict[str, Any]
S = TypeVar("S", bound=Section)

MOST_BYTES = 1 << 20
_MODEL_FILES = ("config.json", "adapter_config.json")
_PATH_KEYS = ("out", "weights", "data.path")
_LONG_KEY = re.compile(r"""(\.[ \t]*+([\w-]++|"([^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){16}""")
_PACKAGE = Path(__file__).parents[1]
# A wheel and our bundle carry the presets inside the package; a checkout and `flwr run`, beside it.
PRESETS = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def preset_names() -> list[str]:
    """List the names of the presets that come with the package."""
    return sorted(file.stem for file in PRESETS.glob("*.toml"))


def _anchored(values: Flat, folder: Path) -> Flat:
    """Make paths absolute, since the server and the clients run in other folders."""
    model = str(values.get("model", ""))
    library = "timm:" if model.startswith("timm:") else "hf:"
    local = folder / os.path.expanduser(model.removeprefix(library))
    if values.get("model") and any(os.path.isfile(local / name) for name in _MODEL_FILES):
        values = values | {"model": f"{library}{os.path.abspath(local)}"}
    return {
        key: os.path.abspath(folder / os.path.expanduser(value))
        if key in _PATH_KEYS and isinstance(value, str) and value
        else value
        for key, value in values.items()
    }


def _toml(text: str) -> dict[str, Any]:
    """`tomllib` takes memory that grows with the square of a key's parts."""
    if found := _LONG_KEY.search(text):
        line = 1 + text.count("\n", 0, found.start())
        raise ValueError(f"a key may have up to 16 parts (at line {line})")
    return tomllib.loads(text)


def read_source(source: str, folder: Path | None = None, depth: int = 0) -> Flat:
    """Read a preset or a TOML file, on top of the values of any preset that it names."""
    is_preset = source in preset_names()
    if not is_preset and not source.lower().endswith(".toml"):
        raise InputError(
            f"there is no preset {quoted(source)}. {suggestion(source, preset_names())}"
        )
    if depth > 10:
        raise InputError(f"the preset key of {source} leads in a circle.")
    file = PRESETS / f"{source}.toml" if is_preset else (folder or Path.cwd()) / source
    text = read_text(file, MOST_BYTES)
    try:
        values = _anchored(dict(flatten(_toml(text))), file.parent)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid TOML: {error}.") from None
    base = (
        read_source(str(values.pop("preset")), file.parent, depth + 1) if "preset" in values else {}
    )
    return base | values | ({"preset": source} if is_preset else {})


def parse_value(text: str) -> Any:
    """Unquote a string, or read a TOML list. The setting's own type decides the rest."""
    text = text.strip()
    if text[:1] in ("[", '"', "'"):
        with suppress(ValueError, RecursionError):
            return _toml(f"value = {text}")["value"]
    return text


def parse_assignments(assignments: Iterable[str]) -> Flat:
    """Read `key=value` texts, as `--set` gives them, into a dict."""
    values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"{quoted(assignment)} has no value. Write it as key=value.")
        values[key.strip()] = parse_value(text)
    return values


def validated(model: type[S], values: Mapping[str, Any], known: Iterable[str], of: str = "") -> S:
    """Build `model` from values by dotted key, or raise an error that names the bad key.

    An empty value means the default.
    """
    known = list(known)
    nested: dict[str, Any] = {}
    for key, value in values.items():
        if key not in known:
            raise InputError(f"there is no setting {quoted(key)}{of}. {suggestion(key, known)}")
        section, _, name = key.rpartition(".")
        if value not in ("", None):
            (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        return model.model_validate(nested)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(part for part in problem["loc"] if isinstance(part, str))
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "It should")
        message = message[0].upper() + message[1:].split(", unable to")[0]
        raise InputError(f"{key}{of} cannot be {quoted(values.get(key))}. {message}.") from None


def implied_by(values: Flat) -> Flat:
    """Return the defaults that a pretrained image model has in place of the usual ones."""
    if str(values.get("model")).startswith(PRETRAINED) and not values.get("data.text-column"):
        return {"data.image-size": 256, "finetune.mode": "full"}
    return {}


def build_settings(source: str | None, overrides: Flat, base: Flat | None = None) -> Settings:
    """Merge `base`, the preset or file, and the overrides into checked settings. Later wins."""
    overrides = _anchored(overrides, Path.cwd())
    values = dict(base or {})
    for name in filter(None, (overrides.pop("preset", None), source)):
        values |= read_source(str(name))
    # A request is replaced as a whole. It names no client unless it says so.
    if overrides.keys() & set(REQUEST_KEYS[:3]):
        values = {key: value for key, value in values.items() if key not in REQUEST_KEYS}
    values |= overrides
    if values.get("forget-classes") or values.get("forget-samples"):
        values.setdefault("forget", ())
    values = implied_by(values) | values
    # The methods' sections come last, so that other mistakes are refused before Flower loads.
    known = Settings().flat()
    general = {k: v for k, v in values.items() if k.partition(".")[0] not in METHODS}
    settings = validated(
        Settings, general, known if general.keys() <= known.keys() else _all_keys()
    )
    _check_together(settings)
    for label in settings.methods if "methods" in overrides else ():
        if label not in (ALL, EXACT):
            require_method(label.partition("@")[0])
    return settings.model_copy(update=_method_sections(values))


def _method_sections(values: Flat) -> dict[str, Any]:
    fields: dict[str, Any] = {name: (kind, kind()) for name, kind in sections().items()}
    model = create_model("Sections", __base__=Section, **fields)
    given = {key: value for key, value in values.items() if key.partition(".")[0] in METHODS}
    known = [*Settings().flat(), *dict(flatten(model().model_dump()))]
    return validated(model, given, known).model_dump(mode="json")


def _all_keys() -> list[str]:
    return [*Settings().flat(), *dict(flatten(_method_sections({})))]


def _check_exact(settings: Settings) -> None:
    if settings.model != "auto" and not settings.is_pretrained:
        raise InputError(
            f"an exact head cannot stand on the model {quoted(settings.model)}. Set model to auto "
            "for the samples' own values, or to hf:NAME or timm:NAME for a pretrained model."
        )
    if settings.weights:
        raise InputError(
            "an exact head takes no weights file. Save the model with save_pretrained, and give "
            "its folder as model."
        )
    for key in (
        "tracer.strength",
        "canaries.count",
        "backdoor.plant",
        "data.augment",
        "audit.metrics",
    ):
        if settings.flat()[key]:
            raise InputError(
                f"{key} is for a model that is trained in rounds. Unset it, or train.mode."
            )


def _check_together(settings: Settings) -> None:
    for metric in settings.audit.metrics:
        if not is_reference(metric):
            raise InputError(f"audit.metrics cannot be {quoted(metric)}. Write module:function.")
    check_requests(settings)
    check_task(settings)
    if settings.is_exact:
        _check_exact(settings)
    display_names(settings)
    if settings.audit.landscape in (1, 2):
        raise InputError("audit.landscape is the side of a grid. Set it to 3 or more, or to 0.")
    for entry in settings.data.label_map:
        if "=" not in entry[1:-1]:
            raise InputError(f"data.label-map cannot hold {quoted(entry)}. Write each as OLD=NEW.")
    train = settings.train
    if train.momentum and train.optimizer != "sgd":
        raise InputError(
            f"train.momentum is for sgd, and train.optimizer is {quoted(train.optimizer)}, which "
            "has a momentum of its own. Set train.momentum=0."
        )
    if train.server_rate and train.server == "fedavg":
        raise InputError("train.server-rate is for a server optimizer. Set train.server too.")


def from_run_config(run_config: Mapping[str, Any]) -> Settings:
    """Build settings from Flower's run config, in which "" marks a key that was left unset."""
    given = {key: value for key, value in run_config.items() if value != "" and key != "job"}
    given = {key: parse_value(v) if isinstance(v, str) else v for key, v in given.items()}
    return build_settings(None, {"clients": None} | given)
