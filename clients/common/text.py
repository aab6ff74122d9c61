"""Read text files as editors and spreadsheets save them."""

import codecs
import unicodedata
from pathlib import Path
from typing import NamedTuple

from bs4 import UnicodeDammit

from clients.common.errors import InputError, quoted

MOST_LIST_BYTES = 64 << 20
READ_AS_WINDOWS = "was read as Windows-1252"
"""Part of the caution about a file whose encoding was guessed."""
_UNICODE = ("utf-8", "utf-16le", "utf-16be")


class Utf8(NamedTuple):
    """A file's text as UTF-8 in normal form C, with a line feed at the end of each line."""

    content: bytes
    caution: str = ""
    """Set if the text may be garbled, because the file may have another encoding."""


def read_bytes(path: Path, most_bytes: int) -> bytes:
    """Read a whole file, or refuse it unread if it is larger than `most_bytes`."""
    try:
        if path.stat().st_size > most_bytes:
            raise InputError(f"{path} is larger than the limit of {most_bytes >> 20} MiB.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None


def _line_at(content: bytes, position: int) -> int:
    return len((content[:position] + b".").splitlines())


def _first_line_not_in(encoding: str, content: bytes) -> int | None:
    try:
        content.decode(encoding)
    except UnicodeDecodeError as error:
        return _line_at(content, error.start)
    return None


def _decode_as(encoding: str, content: bytes, path: Path) -> tuple[str, str]:
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except UnicodeError:
        raise InputError(
            f"{path}, line {_first_line_not_in(encoding, content)}: this is not text in the "
            f"encoding {quoted(encoding)}. Mend the line, or change data.encoding."
        ) from None
    is_unicode = codecs.lookup(encoding).name.startswith("utf")
    if is_unicode or content.isascii() or _first_line_not_in("utf-8", content):
        return text, ""
    return text, (
        f"{path.name} looks like UTF-8, but data.encoding had it read as {quoted(encoding)}, "
        "which may garble its text. Save the files of all sites in one encoding."
    )


def _decode(content: bytes, path: Path) -> tuple[str, str]:
    # It tries the encodings in order. Decoders that weigh them take some valid UTF-8 for mojibake.
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"])
    text = decoded.unicode_markup
    if text is not None and decoded.original_encoding in _UNICODE:
        return text, ""
    line = _first_line_not_in("utf-8", content)
    if text is None or decoded.original_encoding != "cp1252":
        raise InputError(
            f"{path}, line {line}: this is not text in a known encoding. Save the file as UTF-8, "
            "or name a table's encoding in data.encoding."
        )
    return text, (
        f"{path.name} {READ_AS_WINDOWS}, because line {line} is not UTF-8. If that garbles "
        'its text, mend the line, or set data.encoding, as in "gbk". To accept it, set "cp1252".'
    )


def as_utf8(content: bytes, path: Path, encoding: str | None = None) -> Utf8:
    """Convert the content of the text file at `path` to UTF-8.

    Without an `encoding`, it may be UTF-8, UTF-16 with a byte order mark, or Windows-1252.
    """
    caution = ""
    if encoding or not content.isascii():
        text, caution = _decode_as(encoding, content, path) if encoding else _decode(content, path)
        content = unicodedata.normalize("NFC", text).encode(errors="replace")
    if b"\r" in content:
        content = content.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if (position := content.find(b"\0")) >= 0:
        raise InputError(
            f"{path}, line {_line_at(content, position)}: a NUL character is not text. Remove it. "
            'For a table in UTF-16 with no byte order mark, set data.encoding="utf-16-le".'
        )
    return Utf8(content.rstrip(b"\x1a"), caution)


def read_text(path: Path, most_bytes: int) -> str:
    """Read a text file in any encoding that `as_utf8` accepts. Lines end in a line feed."""
    return as_utf8(read_bytes(path, most_bytes), path).content.decode()


def sample_name(cell: str) -> str:
    """Spell a sample's name as a list is taken to mean it, with "/" between folders."""
    return cell.replace("\\", "/").removeprefix("./")


def read_sample_list(path: Path, encoding: str | None = None) -> dict[str, int]:
    """Read a file with one sample per line, and return each line's text with its number.

    `encoding` is used if the file is not Unicode.
    """
    content = read_bytes(path, MOST_LIST_BYTES)
    is_unicode = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    is_unicode = is_unicode or not _first_line_not_in("utf-8", content)
    text = as_utf8(content, path, None if is_unicode else encoding).content.decode()
    names: dict[str, int] = {}
    for number, line in enumerate(text.split("\n"), start=1):
        name = line.strip()
        if len(name) > 1 and name[0] == name[-1] == '"' and '"' not in name[1:-1]:
            name = name[1:-1]
        if name:
            names.setdefault(sample_name(name), number)
    if not names:
        raise InputError(f"{path} lists no samples. Write one name per line.")
    return names
