"""Notice segmentation masks in an image folder, which would pass for samples or for a class."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from clients.common.errors import InputError, quoted, quoted_list

_MASKS = "masks?|annotations?|segmentations?|segs?|labels?|gt|ground[-_ ]?truths?"
_IMAGES = "images?|imgs?|frames?|originals?|scans?|photos?"


def _named(words: str, folders: Iterable[str]) -> list[str]:
    pattern = rf"((train|test|val\w*)[-_ ])?({words})(tr|ts)?"
    return sorted(name for name in set(folders) if re.fullmatch(pattern, name.lower()))


def refuse_masks_as_a_class(folder: Path, classes: Sequence[str]) -> None:
    """Refuse class folders such as "images" and "masks". A lone "mask" may well be a class."""
    images, masks = _named(_IMAGES, classes), _named(_MASKS, classes)
    if images and masks:
        raise InputError(
            f"{folder} holds the folders {quoted(images[0])} and {quoted(masks[0])}, which look "
            "like images and their segmentation masks, and not like classes. Put each class's "
            "images directly in a folder named after it, and move the masks elsewhere. If they "
            "are classes, list them in data.classes."
        )


def mask_warnings(names: Sequence[str]) -> list[str]:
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
