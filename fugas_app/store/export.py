"""A stored model holds only what can change. With the run's frozen weights it is whole again."""

import hashlib
from pathlib import Path

from fugas_app.store.files import sha256_of
from fugas_app.store.tensors import file_content, read_arrays

EMPTY = hashlib.sha256().hexdigest()
"""The digest of no frozen weights, as in a model that only has tied ones."""


def whole_model(model: Path, frozen_file: Path) -> bytes:
    """Join a stored model with its frozen and tied weights, into the file that `export` writes."""
    arrays, facts = read_arrays(model)
    if "frozen" not in facts:
        return model.read_bytes()
    rest = read_arrays(frozen_file)[0] if facts["frozen"] != EMPTY else {}
    rest |= {name: arrays[owner] for name, owner in facts["tied"].items()}
    about = {k: v for k, v in facts.items() if k not in ("frozen", "frozen-from-file", "tied")}
    about |= {"layers": [*facts["layers"], *sorted(rest)], "stored-sha256": sha256_of(model)}
    return file_content(
        arrays | rest,
        about | {"trainable": [*facts["trainable"], *[False] * len(rest)]},
        plain=True,
    )
