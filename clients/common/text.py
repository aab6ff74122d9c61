"""Read text files as editors and spreadsheets save them."""

import unicodedata
from pathlib import Path

from bs4 import UnicodeDammit

from clients.common.errors import InputError

MOST_LIST_BYTES = 64 << 20
_ENCODINGS = ("utf-8", "utf-16le", "utf-16be", "cp1252")


def read_text(path: Path, most_bytes: int) -> str:
    """Decode UTF-8, UTF-16 with a byte order mark, or Windows-1252. Lines end in a line feed."""
    try:
        if path.stat().st_size > most_bytes:
            raise InputError(f"{path} is larger than the limit of {most_bytes >> 20} MiB.")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    # It tries the encodings in order. Decoders that weigh them take some valid UTF-8 for mojibake.
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"])
    text = decoded.unicode_markup
    if text is None or "\0" in text or decoded.original_encoding not in _ENCODINGS:
        raise InputError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    del content, decoded  # A table can be large.
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text.rstrip("\x1a"))


def read_sample_list(path: Path) -> dict[str, int]:
    """Read a file with one sample's name per line, and return each name's line number."""
    names: dict[str, int] = {}
    for number, line in enumerate(read_text(path, MOST_LIST_BYTES).split("\n"), start=1):
        name = line.strip()
        if len(name) > 1 and name[0] == name[-1] == '"':
            name = name[1:-1]
        if name:
            names.setdefault(name.replace("\\", "/").removeprefix("./"), number)
    if not names:
        raise InputError(f"{path} lists no samples. Write one name per line.")
    return names
