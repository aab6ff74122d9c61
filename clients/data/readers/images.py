"""Read a folder that has one folder of images per class."""

import unicodedata
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from clients.common.errors import InputError, raise_all
from clients.data.samples import Array, Samples, Stream
from clients.data.shared_cache import shared_arrays
from clients.protocol.run_setup import DataSettings

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
UNREADABLE = (".heic", ".heif", ".avif", ".dcm", ".svg", ".raw", ".jp2")
MOST_PIXELS = 64_000_000
MOST_BYTES_IN_MEMORY = 1 << 30
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "__pycache__")


def entries(folder: Path) -> list[Path]:
    """List a folder in a fixed order, without the files that operating systems leave in it."""
    try:
        found = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}.") from None
    return [
        entry
        for entry in found
        if not entry.name.startswith((".", "~$")) and entry.name.lower() not in _CLUTTER
    ]


def is_image(path: Path) -> bool:
    """Tell by its suffix whether a file is an image, even one of a format that cannot be read."""
    return path.suffix.lower() in SUFFIXES + UNREADABLE and not path.is_dir()


def _images_below(folder: Path, depth: int = 8) -> list[Path]:
    if not depth:
        raise InputError(f"{folder} is nested too deeply. Is it a link to one of its parents?")
    files = []
    for entry in entries(folder):
        files += _images_below(entry, depth - 1) if entry.is_dir() else [entry]
    return [file for file in files if is_image(file)]


def read_image_folder(folder: Path, data: DataSettings) -> Samples:
    """Read the images below a folder, each labelled with the name of its top folder."""
    if entries(folder) == [folder / folder.name] and not any(
        map(is_image, entries(folder / folder.name))
    ):
        folder /= folder.name  # An archive was unpacked into a folder of its own name.
    faults = [
        f"{stray} lies in no class folder. Move it into its class's folder."
        for stray in filter(is_image, entries(folder))
    ]
    files = [file for entry in entries(folder) if entry.is_dir() for file in _images_below(entry)]
    if not files:
        raise_all(faults)
        raise InputError(f"{folder} holds no images. Expected one folder of images per class.")
    names = [unicodedata.normalize("NFC", file.relative_to(folder).as_posix()) for file in files]
    shape = (len(files), data.image_size, data.image_size, 1 if data.grey else 3)
    stream = Stream(lambda row: _read_image(files[row], data), shape)
    source: Array | Stream = stream
    if np.prod(shape) <= MOST_BYTES_IN_MEMORY:
        source = shared_arrays(
            str(shape[1:]), [folder, *files], lambda: {"x": _read_all(stream, faults)}
        )["x"]
    raise_all(faults)
    labels = [name.split("/")[0] for name in names]
    return Samples.of(source, labels, names, known_by_name=True, has_ids=True)


def _read_all(stream: Stream, earlier: list[str]) -> Array:
    images, faults = np.empty(stream.shape, np.uint8), []
    for row in range(len(images)):
        try:
            images[row] = stream.read(row)
        except InputError as error:
            faults.append(str(error))
    raise_all([*earlier, *faults] if faults else [])
    return images


def _read_image(file: Path, data: DataSettings) -> Array:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(f"it has over {MOST_PIXELS:,} pixels")
            return pixels_of(ImageOps.exif_transpose(image), data)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"cannot read the image {file} ({error}). Save it as PNG or JPEG, or remove it."
        ) from None


def pixels_of(image: Image.Image, data: DataSettings) -> Array:
    """Bring an image of any size and mode to the run's size, in 8-bit RGB or grey."""
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values at 255, which turns the image white.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if data.grey else "RGB")
    image = image.resize((data.image_size, data.image_size), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(data.image_size, data.image_size, -1)
