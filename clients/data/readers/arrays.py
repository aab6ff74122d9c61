"""Read .npz archives and IDX folders into the arrays x_train, y_train, x_test, y_test, classes."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile

from clients.common.errors import InputError, quoted_list
from clients.data.readers.held_out import labels_are_hidden, unused_warning
from clients.data.readers.pixels import SET_RANGE, few_levels_warning, span_text, to_bytes
from clients.data.samples import Array, Samples, label_text
from clients.data.site import Site
from clients.data.tables.formats import column_name, is_named_like_an_id
from clients.data.tables.origin import with_ids
from clients.protocol.data_settings import DataSettings

MOST_BYTES = 16 << 30
_TOO_LARGE = "Stream larger data from a torch Dataset, named as module:function."
_DAMAGE = (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error, struct.error)
_IDX_FILES = {
    "x_train": "train-images-idx3-ubyte",
    "y_train": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}
_ALIASES = {"x": "x_train", "y": "y_train"} | {
    spelling: f"{axis}_{part}"
    for part in ("train", "test", "val")
    for axis, word in (("x", "images"), ("y", "labels"))
    for spelling in (f"{part}_{word}", f"{part}_{axis}")
}
_UNUSED_TEST = "unused-test"
"""An array of this name says that the archive's test part was passed over."""
_LARGE = 50
"""Inputs beyond this make training diverge, unless the model scales them."""


def _has_hidden_test(archive: NpzFile, stored: dict[str, str]) -> bool:
    if "x_test" not in stored or "y_train" not in stored:
        return False
    if "y_test" not in stored:
        return {"x_val", "y_val"} <= stored.keys()
    train, test = (np.unique(archive[stored[name]]).tolist() for name in ("y_train", "y_test"))
    if any(isinstance(label, float) and math.isnan(label) for label in test):
        return len(test) == 1
    return len(test) == 1 and labels_are_hidden(map(label_text, train), [label_text(test[0])])


def read_npz(path: Path, data: DataSettings) -> dict[str, Array]:
    """Read the arrays of an .npz archive, under any of their usual names."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        if size > MOST_BYTES:
            raise InputError(f"{path} unpacks to over {MOST_BYTES >> 30} GiB. {_TOO_LARGE}")
        with np.load(path, allow_pickle=False) as archive:
            stored = {name.lower(): name for name in archive.files}
            for alias in (alias for alias in _ALIASES if alias in stored):
                stored.setdefault(_ALIASES[alias], stored[alias])
            used = dict(stored)
            arrays = {}
            if data.rules.skips_hidden_labels and _has_hidden_test(archive, stored):
                used = {key: name for key, name in used.items() if key not in ("x_test", "y_test")}
                arrays[_UNUSED_TEST] = np.array(True)
            for axis in "xy":  # Validation data serves only if there is no test data.
                if f"{axis}_val" in used:
                    used.setdefault(f"{axis}_test", used[f"{axis}_val"])
            arrays |= {n: archive[used[n]] for n in (*_IDX_FILES, "classes") if n in used}
    except InputError:
        raise
    except (*_DAMAGE, MemoryError) as error:
        if "pickle" in str(error):
            raise InputError(
                f"{path} holds Python objects, which are never unpickled. "
                "Save numbers and text as plain arrays."
            ) from None
        raise InputError(f"{path} is damaged or cut short ({error}). Copy it again.") from None
    if not {"x_train", "y_train"} <= arrays.keys() or ("x_test" in arrays) != ("y_test" in arrays):
        raise InputError(
            f"{path} holds {quoted_list(set(stored.values()))}. It needs x_train and y_train, "
            "and both or neither of x_test and y_test."
        )
    return checked(arrays, path, data.pixel_range)


def id_arrays(path: Path, count: int, data: DataSettings) -> dict[str, Any]:
    """Read an archive's further arrays that could name its `count` training samples, for Arrow.

    "ids", "id_train" and "train_ids" all get the title "id".
    """
    usual = {*_IDX_FILES, *_ALIASES, *_ALIASES.values(), "classes"}
    columns = {}
    with np.load(path, allow_pickle=False) as archive:
        for name in (name for name in archive.files if name.lower() not in usual):
            import pyarrow as pa  # Late, so that a client of images is spared its import.

            title = re.sub(r"(?i)^train[_ ]|[_ ]train$|(?<=id)s(?=([_ ]train)?$)", "", name)
            if column_name(name) == column_name(data.id_column or ""):
                title = name
            elif re.search(r"(?i)test|val", name) or not is_named_like_an_id(title):
                continue
            try:
                values = archive[name]
            except _DAMAGE:  # Python objects are never unpickled, but a list may mean them.
                columns[f"{title} (unreadable)"] = pa.nulls(count, pa.string())
                continue
            if values.size == count and values.dtype.kind in "iufUS":
                columns[title] = pa.array(values.ravel().astype(str))
    return columns


def _idx_file(folder: Path, name: str) -> Path | None:
    names = (name, name.replace("-idx", ".idx"))
    candidates = (folder / f"{stem}{suffix}" for stem in names for suffix in ("", ".gz"))
    return next((file for file in candidates if file.is_file()), None)


def is_idx_folder(folder: Path) -> bool:
    """Tell whether a folder holds any of the four files in which MNIST is published."""
    return any(_idx_file(folder, name) for name in _IDX_FILES.values())


def read_idx(folder: Path, pixel_range: tuple[float, ...] = ()) -> dict[str, Array]:
    """Read a folder of four IDX files, the format in which MNIST is published."""
    arrays = {key: _read_idx_file(folder, name) for key, name in _IDX_FILES.items()}
    return checked(arrays, folder, pixel_range)


def _read_idx_file(folder: Path, name: str) -> Array:
    if not (file := _idx_file(folder, name)):
        raise InputError(f"{folder} lacks {name}.gz. An IDX folder needs all four files.")
    try:
        with gzip.open(file) if file.suffix == ".gz" else file.open("rb") as stream:
            magic, dimensions = struct.unpack(">3sB", stream.read(4))
            if magic != b"\0\0\x08":
                raise ValueError("it is not an IDX file of bytes")
            shape = struct.unpack(f">{dimensions}I", stream.read(4 * dimensions))
            if math.prod(shape) > MOST_BYTES:
                raise ValueError(f"it claims over {MOST_BYTES >> 30} GiB")
            content = stream.read(math.prod(shape) + 1)
            if len(content) != math.prod(shape):
                raise ValueError(f"it should hold {math.prod(shape):,} values")
    except _DAMAGE as error:
        raise InputError(f"{file} is damaged or cut short ({error}). Copy it again.") from None
    return np.frombuffer(content, dtype=np.uint8).reshape(shape)


def checked(
    arrays: dict[str, Array], origin: object, pixel_range: tuple[float, ...] = ()
) -> dict[str, Array]:
    """Check the arrays against each other, and bring images into the N×H×W×C layout."""
    result = dict(arrays)
    for part in ("train", "test"):
        if f"x_{part}" not in arrays:
            continue
        x, y = arrays[f"x_{part}"], arrays[f"y_{part}"]
        y = y[:, 0] if y.ndim == 2 and y.shape[1] == 1 else y
        is_matrix = y.ndim == 2 and y.dtype.kind in "buif"
        if is_matrix and ((y == 1).sum(1) == 1).all() and y.sum() == len(y):
            y = y.argmax(axis=1)
        if x.ndim not in (2, 3, 4) or y.ndim != 1 or len(x) != len(y) or x.dtype.kind not in "buif":
            raise InputError(
                f"{origin}: x_{part} is {x.dtype} {x.shape} and y_{part} is {y.shape}. "
                "Expected rows of numbers or images, and one label for each."
            )
        if x.ndim == 3:
            x = x[..., None]
        elif x.ndim == 4 and x.shape[1] <= 4 < x.shape[3]:
            x = x.transpose(0, 2, 3, 1)
        if pixel_range and x.ndim == 4 and x.size and np.isfinite(x).all():
            x = np.stack([to_bytes(image, pixel_range) for image in x])
        is_whole = x.ndim == 4 and x.dtype.kind in "ui"
        pixels = is_whole and (not x.size or 0 <= x.min() <= x.max() < 256)
        with np.errstate(over="ignore"):
            x = np.ascontiguousarray(x, dtype=np.uint8 if pixels else np.float32)
        if not pixels and not np.isfinite(x).all():
            row = np.argwhere(~np.isfinite(x))[0, 0]
            raise InputError(f"{origin}: x_{part}[{row}] holds NaN or infinity. Mend or drop it.")
        result[f"x_{part}"], result[f"y_{part}"] = x, y
    return result


def site_of(
    arrays: dict[str, Array], origin: object, data: DataSettings, ids: dict[str, Any] | None = None
) -> Site:
    """Make a site from checked arrays and any `id_arrays`. `origin` names them in messages."""

    def samples(part: str) -> Samples:
        x, y = arrays[f"x_{part}"], arrays[f"y_{part}"]
        if "classes" not in arrays or y.dtype.kind not in "uif":
            return Samples.of(x, y)
        classes = tuple(label_text(name) for name in arrays["classes"].ravel().tolist())
        if len(set(classes)) != len(classes):
            raise InputError(f"{origin}: classes names a class twice.")
        if not np.isin(y, np.arange(len(classes))).all():
            raise InputError(
                f"{origin}: y_{part} must count from 0 to {len(classes) - 1}, one for each class."
            )
        return replace(Samples.of(x, y), labels=y.astype(np.int64), classes=classes)

    test = samples("test") if "x_test" in arrays else None
    train, table = samples("train"), None
    if ids:
        train, table = with_ids(train, ids, Path(str(origin)), data)
    site = Site.of(train, test, data.holdout, table=table)
    cautions = _image_warnings(arrays, data) if len(site.train.shape) == 3 else []
    if _UNUSED_TEST in arrays:
        cautions.append(unused_warning("The archive's test part"))
    return replace(site, cautions=tuple(cautions))


def _image_warnings(arrays: dict[str, Array], data: DataSettings) -> list[str]:
    images = arrays["x_train"]
    some = images[:: 1 + len(images) // 64]
    if not some.size:
        return []
    low, high = float(some.min()), float(some.max())
    warnings = []
    if images.dtype != np.uint8 and max(-low, high) > _LARGE:
        warnings.append(
            f"Its images hold values of {span_text(low, high)}, which reach the model unscaled, so "
            f"training may diverge. {SET_RANGE}"
        )
    if images.dtype == np.uint8:
        scale = data.pixel_range or (0, 255)
        darkest, brightest = np.interp([low, high], (0, 255), scale)
        if warning := few_levels_warning(darkest, brightest, scale):
            warnings.append(warning)
    if arrays.get("x_test", images).dtype != images.dtype:
        warnings.append(
            "Of its training and test images, one part is bytes, which are normalised, and the "
            "other is not. Save both in one type, on one scale."
        )
    height, width, channels = images.shape[1:]
    if channels > 4 and width == channels != height:
        warnings.append(
            f"Its images are read as {height} × {width} pixels with {channels} channels. If they "
            f"have {height} channels, save them as N×H×W×C: only up to 4 may come first."
        )
    return warnings
