"""Read a folder that has one folder of images per class."""

import mimetypes
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from clients.common.errors import InputError, may_quote_data, quoted, quoted_list, raise_all
from clients.data.readers.pixels import (
    NoPixelRangeError,
    PixelSurvey,
    pixels_of,
    refusing_damage,
    surveyed,
)
from clients.data.samples import Array, Samples, Stream
from clients.data.shared_cache import shared_arrays
from clients.protocol.data_settings import DataSettings

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
UNREADABLE = (".heic", ".heif", ".avif", ".dcm", ".svg", ".raw", ".jp2")
MOST_PIXELS = 64_000_000
MOST_BYTES_IN_MEMORY = 1 << 30
_NOTES = (".txt", ".md", ".csv", ".json", ".xml", ".yaml", ".yml", ".html", ".db", ".ini")
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "__pycache__")
_MASKS = "masks?|annotations?|segmentations?|segs?|labels?|gt|ground[-_ ]?truths?"
_IMAGES = "images?|imgs?|frames?|originals?|scans?|photos?"


def entries(folder: Path) -> list[Path]:
    """List a folder in a fixed order, without the files that operating systems leave in it."""
    try:
        found = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}.") from None
    return [e for e in found if not (e.name.startswith((".", "~$")) or e.name.lower() in _CLUTTER)]


def is_image(path: Path) -> bool:
    """Tell by its suffix whether a file is an image, even one of a format that cannot be read."""
    return path.suffix.lower() in SUFFIXES + UNREADABLE and not path.is_dir()


@contextmanager
def files_unnamed(folder: Path) -> Iterator[None]:
    """A file's name may be a person's id, so a refusal that leaves the site names its folder."""
    try:
        yield
    except InputError as error:
        if may_quote_data() or isinstance(error, NoPixelRangeError):
            raise
        raise InputError(
            f"a file below {folder} cannot be used. fugas inspect at the site says which, and why."
        ) from None


def files_below(folder: Path, depth: int = 8) -> list[Path]:
    """List the files in a folder and in its subfolders."""
    if not depth:
        raise InputError(f"{folder} is nested too deeply. Is it a link to one of its parents?")
    found = entries(folder)
    with files_unnamed(folder):
        return [f for e in found for f in (files_below(e, depth - 1) if e.is_dir() else [e])]


class ImageFolder(NamedTuple):
    """A folder's images, and what its user should be warned of."""

    samples: Samples
    cautions: tuple[str, ...]


def unread_warnings(files: Iterable[Path], form: str) -> list[str]:
    """Count by their suffixes the files that are passed over, since they are not in this `form`."""
    usual = {*_NOTES, *mimetypes.types_map}  # What follows another full stop may be a surname.
    suffixes = (file.suffix.lower() for file in files)
    counts = Counter(end if end in usual or may_quote_data() else "" for end in suffixes)
    return [
        f"{count:,} files {f'that end in {quoted(end)}' if end else 'with no usual suffix'} are "
        f"not read. If they are samples, save them as {form}."
        for end, count in sorted(counts.items())
    ]


def _named(words: str, folders: Iterable[str]) -> list[str]:
    pattern = rf"((train|test|val\w*)[-_ ])?({words})(tr|ts)?"
    return sorted(name for name in set(folders) if re.fullmatch(pattern, name.lower()))


def _mask_warnings(names: Sequence[str]) -> list[str]:
    """Warn of masks within the class folders. `names` are the images' paths, as "cat/1.png"."""
    paths = [PurePosixPath(name) for name in names]
    warnings = []
    if folders := _named(_MASKS, (part for path in paths for part in path.parts[1:-1])):
        warnings.append(
            f"The folders named {quoted_list(folders)} look like segmentation masks, but their "
            "files are read as samples. Move the masks elsewhere."
        )
    stems = {(path.parent, path.stem.lower()) for path in paths}
    suffix = re.compile(rf"(.+?)[-_. ]({_MASKS})([-_ ]?\d+)?")
    ends = ((parent, suffix.fullmatch(stem)) for parent, stem in stems)
    if beside := [end[2] for parent, end in ends if end and (parent, end[1]) in stems]:
        warnings.append(
            f"{len(beside):,} files are named like another image plus {quoted(min(beside))}. They "
            "look like segmentation masks, but are read as samples. Move the masks elsewhere."
        )
    return warnings


def read_image_folder(folder: Path, data: DataSettings) -> ImageFolder:
    """Read the images below a folder, each labelled with the name of its top folder."""
    if entries(folder) == [inner := folder / folder.name] and not any(
        map(is_image, entries(inner))
    ):
        folder = inner  # An archive was unpacked into a folder of its own name.
    faults = [
        f"{stray if may_quote_data() else f'an image in {folder}'} lies in no class folder. "
        "Move it into its class's folder."
        for stray in filter(is_image, entries(folder))
    ]
    found = [file for entry in entries(folder) if entry.is_dir() for file in files_below(entry)]
    files = list(filter(is_image, found))
    if not files:
        raise_all(faults)
        raise InputError(
            f"{folder} holds no images in a folder per class, and no table. For .txt files, set "
            "data.columns if they are tables, or data.text-column if each is a text."
        )
    names = [unicodedata.normalize("NFC", file.relative_to(folder).as_posix()) for file in files]
    labels = [name.split("/")[0] for name in names]
    images, masks = (_named(words, {*labels} - {*data.classes}) for words in (_IMAGES, _MASKS))
    if images and masks and data.rules.refuses_masks:  # A lone "mask" may well be a class.
        raise InputError(
            f"{folder} holds the folders {quoted(images[0])} and {quoted(masks[0])}, which look "
            "like images and their segmentation masks, and not like classes. Put each class's "
            "images directly in a folder named after it, and move the masks elsewhere. If they "
            "are classes, list them in data.classes."
        )
    shape = (len(files), data.image_size, data.image_size, 1 if data.grey else 3)

    def read(row: int, survey: PixelSurvey | None = None) -> Array:
        with files_unnamed(folder / labels[row]):
            return _read_image(files[row], data, survey)

    def read_all() -> dict[str, Array]:
        cautions, damage = surveyed(len(files), data, read, x := np.empty(shape, np.uint8))
        raise_all([*dict.fromkeys(faults + damage)])
        return {"x": x, "cautions": np.array(cautions, str)}

    source: Array | Stream
    if np.prod(shape) <= MOST_BYTES_IN_MEMORY:
        arrays = shared_arrays(f"{shape[1:]} {data.pixel_range}", [folder, *files], read_all)
        source, cautions = arrays["x"], arrays["cautions"].tolist()
    else:  # A stream's damage is reported when a batch meets it.
        source, cautions = Stream(read, shape), surveyed(len(files), data, read)[0]
    raise_all(faults)
    samples = Samples.of(source, labels, names, known_by_name=True, has_ids=True)
    others = (file for file in found if not is_image(file) and file.suffix.lower() not in _NOTES)
    unread = unread_warnings(others, "PNG or JPEG")
    return ImageFolder(samples, (*cautions, *_mask_warnings(names), *unread))


def _read_image(file: Path, data: DataSettings, survey: PixelSurvey | None) -> Array:
    with (
        refusing_damage(f"cannot read the image {file}", "Save it as PNG or JPEG, or remove it."),
        warnings.catch_warnings(action="ignore"),
        Image.open(file, formats=FORMATS) as image,
    ):
        if image.width * image.height > MOST_PIXELS:
            raise ValueError(f"it has over {MOST_PIXELS:,} pixels")
        pixels = pixels_of(ImageOps.exif_transpose(image), data)
        return survey.note(image, pixels) if survey else pixels
