"""Bring pixels of any depth to 8 bits, and notice when that leaves little of an image."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from clients.common.errors import InputError
from clients.data.samples import Array
from clients.protocol.data_settings import DataSettings

SIXTEEN_BITS = (0, 65535)
FEWEST_LEVELS = 32
"""Images that use fewer of the 256 grey levels draw a warning."""
_SURVEYED = 16
SET_RANGE = "Set data.pixel-range=LOW,HIGH to the values that mean black and white at all sites."


class NoPixelRangeError(InputError):
    """An image of floats cannot be read without `data.pixel-range`."""


@contextmanager
def refusing_damage(problem: str, advice: str) -> Iterator[None]:
    """Turn any of the errors that Pillow raises for a damaged image into an `InputError`."""
    try:
        yield
    except NoPixelRangeError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{problem} ({error}). {advice}") from None


def to_bytes(values: Array, black_and_white: tuple[float, ...]) -> Array:
    """Map a range of values to 0 to 255. Values beyond it become black or white."""
    black, white = black_and_white
    levels = (values.astype(np.float64) - black) * (255 / (white - black))
    return levels.clip(0, 255).round().astype(np.uint8)


def span_text(low: float, high: float) -> str:
    """Write a range of pixel values for a message."""
    return f"{low:,.6g} to {high:,.6g}"


def few_levels_warning(low: float, high: float, scale: tuple[float, ...]) -> str | None:
    """Warn if values from `low` to `high` are nearly one grey, on this scale of black to white."""
    darkest, brightest = to_bytes(np.array([low, high]), scale).tolist()
    if brightest - darkest + 1 >= FEWEST_LEVELS:
        return None
    return (
        f"The images' values lie within {span_text(low, high)}, on a scale of {span_text(*scale)}, "
        f"so the model sees only {brightest - darkest + 1} of 256 grey levels. {SET_RANGE}"
    )


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def pixels_of(image: Image.Image, data: DataSettings) -> Array:
    """Bring an image of any size and mode to the run's size, in 8-bit RGB or grey."""
    if _is_deep(image):  # Pillow's own conversion clips at 255, which turns such an image white.
        if not np.isfinite(values := np.asarray(image)).all():
            raise ValueError("it holds NaN or infinity")
        if image.mode == "F" and not data.pixel_range:
            raise NoPixelRangeError(
                "the images' pixels are floats, which have no fixed range. The first one's are "
                f"{span_text(values.min(), values.max())}. {SET_RANGE}"
            )
        image = Image.fromarray(to_bytes(values, data.pixel_range or SIXTEEN_BITS))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if data.grey else "RGB")
    image = image.resize((data.image_size, data.image_size), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(data.image_size, data.image_size, -1)


@dataclass
class PixelSurvey:
    """Collects what images lose when `pixels_of` converts them, in order to warn of it."""

    data: DataSettings
    deep_values: list[float] = field(default_factory=list)
    """The lowest and highest values of each image that has over 8 bits."""
    byte_values: list[int] = field(default_factory=list)
    """The same for the other images."""
    stacks: int = 0
    """How many files hold more than one image."""

    def note(self, image: Image.Image, pixels: Array) -> Array:
        """Take note of an image as it was opened, and return the `pixels` that it became."""
        if _is_deep(image):
            values = np.asarray(image).ravel()
            # A few dead or saturated pixels must not hide how narrow the rest is.
            bulk = np.percentile(values[:: 1 + len(values) // 65536], [0.1, 99.9], method="nearest")
            self.deep_values += bulk.tolist()
        else:
            self.byte_values += [int(pixels.min()), int(pixels.max())]
        # A camera's JPEG may hold a preview as its second image.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            self.stacks += 1
        return pixels

    def warnings(self) -> Iterator[str]:
        """Yield a sentence for each kind of loss."""
        if self.deep_values:
            low, high = min(self.deep_values), max(self.deep_values)
            if not self.data.pixel_range and (low < 0 or high > SIXTEEN_BITS[1]):
                yield (
                    f"The images' values run from {span_text(low, high)}, and are cut off at "
                    f"{span_text(*SIXTEEN_BITS)}. {SET_RANGE}"
                )
            elif warning := few_levels_warning(low, high, self.data.pixel_range or SIXTEEN_BITS):
                yield warning
        if self.byte_values and np.ptp(self.byte_values) + 1 < FEWEST_LEVELS:
            yield (
                f"The images use only the levels {min(self.byte_values)} to "
                f"{max(self.byte_values)} of 0 to 255. Of a 16-bit colour image, only the upper 8 "
                "bits are read. Save them with full contrast, or set data.mean and data.std."
            )
        if self.stacks:
            yield (
                "Some files hold several pages or frames, of which only the first is read. Save "
                "each as an image of its own."
            )


def surveyed(
    count: int,
    data: DataSettings,
    read: Callable[[int, PixelSurvey], Array],
    into: Array | None = None,
) -> tuple[list[str], list[str]]:
    """Read all images `into` an array, or a few of a stream. Return the warnings and the faults."""
    survey, faults = PixelSurvey(data), []
    for row in range(0, count, 1 + count // _SURVEYED if into is None else 1):
        try:
            pixels = read(row, survey)
            if into is not None:
                into[row] = pixels
        except NoPixelRangeError:
            raise  # One setting mends all such files.
        except InputError as error:
            faults.append(str(error))
    return list(survey.warnings()), faults
