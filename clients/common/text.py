"""Read text files as editors and spreadsheets save them."""

import codecs
import unicodedata
from pathlib import Path

from clients.common.errors import InputError, quoted

MOST_LIST_BYTES = 64 << 20


class EncodingError(InputError):
    """A file is not text in the encoding in which it was to be read."""


def read_bytes(path: Path, most_bytes: int) -> bytes:
    """Read a whole file, or refuse it unread if it is larger than `most_bytes`."""
    try:
        if path.stat().st_size > most_bytes:
            raise InputError(f"{path} is larger than the limit of {most_bytes >> 20} MiB.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None


def _line_after(text: str) -> int:
    return len((text + ".").encode(errors="replace").splitlines())


def decoded(
    content: bytes, path: Path, encoding: str | None = None, advice: str = "Save it as UTF-8."
) -> str:
    """Return the text of the file at `path` with line feeds as its line ends.

    With no `encoding` it must be UTF-8, or UTF-16 that says so with a byte order mark. `advice`
    ends a refusal.
    """
    says_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = encoding or ("utf-16" if says_utf16 else "utf-8")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = _line_after(error.object[: error.start].decode(encoding, "replace"))
        raise EncodingError(
            f"{path}, line {line}: this is not text in the encoding {quoted(encoding)}. {advice}"
        ) from None
    text = text.removeprefix("\ufeff").rstrip("\x1a")
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if (position := text.find("\0")) >= 0:
        line = _line_after(text[:position])
        raise InputError(f"{path}, line {line}: a NUL character is not text. {advice}")
    return text


def read_text(path: Path, most_bytes: int) -> str:
    """Read a file of Unicode text, in normal form C. Lines end in a line feed."""
    return unicodedata.normalize("NFC", decoded(read_bytes(path, most_bytes), path))


def sample_name(cell: str) -> str:
    """Spell a sample's name as a list is taken to mean it, with "/" between folders."""
    return cell.replace("\\", "/").removeprefix("./")


def read_sample_list(path: Path, fallback: str | None = None) -> dict[str, int]:
    """Read a file with one sample per line, and return each line's text with its number.

    `fallback` is the encoding in which a stored run reads a list that is not Unicode.
    """
    content = read_bytes(path, MOST_LIST_BYTES)
    try:
        text = decoded(content, path)
    except EncodingError:
        if fallback is None:
            raise
        text = decoded(content.removeprefix(codecs.BOM_UTF8), path, fallback)
    names: dict[str, int] = {}
    for number, line in enumerate(unicodedata.normalize("NFC", text).split("\n"), start=1):
        name = line.strip()
        if len(name) > 1 and name[0] == name[-1] == '"' and '"' not in name[1:-1]:
            name = name[1:-1]
        if name:
            names.setdefault(sample_name(name), number)
    if not names:
        raise InputError(f"{path} lists no samples. Write one name per line.")
    return names
