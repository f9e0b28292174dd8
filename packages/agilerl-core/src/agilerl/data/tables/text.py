"""A user's file as bytes and as text, within a limit of size."""

import gzip
import logging
import os
import re
import zlib
from pathlib import Path

from agilerl.errors import UsageError

_log = logging.getLogger("agilerl")
MAX_BYTES = 2**31
_WESTERN = "windows-1252"


def suffix_of(name: str) -> str:
    """In lower case, and before any `.gz`."""
    return Path(name.lower().removesuffix(".gz")).suffix


def read_bytes(path: Path, name: str, most: int = MAX_BYTES) -> bytes:
    """Unpacked, if `name` ends in `.gz`."""
    try:
        size = path.stat().st_size
        with gzip.open(path) if name.lower().endswith(".gz") else path.open("rb") as file:
            # One read of `most` bytes would reserve them all, however short the file is.
            data = bytearray()
            while max(size, len(data)) <= most and (piece := file.read(2**20)):
                data += piece
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {name}: {getattr(error, 'strerror', 0) or error}.") from None
    refuse_size(name, max(size, len(data)), most)
    return bytes(data)


def refuse_size(name: str, size: int, most: int = MAX_BYTES) -> None:
    if size > most:
        limit = f"{most / 2**30:g} GiB" if most >= 2**30 else f"{most:,} bytes"
        raise UsageError(f"{name} is larger than such a file may be: it has over {limit}.")


def read_text(path: str | os.PathLike[str], name: str | None = None, most: int = MAX_BYTES) -> str:
    """A file in UTF-8, UTF-16 or Windows-1252, of at most `most` bytes, perhaps gzipped.

    `name` stands for it in messages. Line ends stay as they are.
    """
    from bs4 import UnicodeDammit

    name = name or Path(path).name
    if not (data := read_bytes(Path(path), name, most)):
        return ""
    found = UnicodeDammit(data, user_encodings=["utf-8", _WESTERN])
    text, encoding = found.unicode_markup, found.original_encoding or "utf-8"
    known = encoding.startswith("utf-") or encoding == _WESTERN
    replaced = bool(text) and found.contains_replacement_characters
    if text is None or replaced or not known or "\0" in text[:2]:
        raise UsageError(
            f"{name} is not text in UTF-8, Windows-1252, or UTF-16 with a byte-order mark. "
            "Save it as UTF-8."
        )
    if encoding == _WESTERN and (word := re.search(r"[^\0-\x7f]\w{0,20}", text)):
        _log.warning(
            "%s is read as Windows-1252. If %r is not what it says, save it as UTF-8.",
            *(name, re.split(r"\W", text[max(word.start() - 20, 0) : word.start()])[-1] + word[0]),
        )
    return text
