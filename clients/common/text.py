"""Read text files as editors and spreadsheets save them."""

import codecs
import re
import unicodedata
from pathlib import Path

from clients.common.errors import InputError

MOST_LIST_BYTES = 64 << 20
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, most_bytes: int) -> str:
    """Decode UTF-8, UTF-16 with a byte order mark, or Windows-1252. Lines end in a line feed."""
    try:
        if path.stat().st_size > most_bytes:
            raise InputError(f"{path} is larger than the limit of {most_bytes >> 20} MiB.")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    marked = [encoding for mark, encoding in _MARKS if content.startswith(mark)]
    for encoding in marked or ["utf-8", "cp1252"]:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return unicodedata.normalize("NFC", re.sub(r"\r+\n|\r", "\n", text).rstrip("\x1a"))
    raise InputError(f"{path} is not text in a known encoding. Save it as UTF-8.")


def read_sample_list(path: Path) -> dict[str, int]:
    """The names in a file with one sample per line, each with its line number."""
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
