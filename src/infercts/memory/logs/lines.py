"""Streams the lines of a log that may matter, without colour, JSON wrapping or runs of spaces."""

import codecs
import hashlib
import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import IO

from infercts.errors import InputError
from infercts.memory.units import GIB

MAX_BYTES = 2 * GIB
MAX_LINE = 16384  # the rest of a longer line is dropped
_CHUNK = 2**17
_COLOUR = re.compile(r"(?:\x1b|#033|\\u001b|\\x1b|\^\[)\[[0-9;?]*[A-Za-z]|\x08")
_CONTROL, _STRAY_CONTROLS = re.compile(rb"[\0-\6\x0e-\x1a]"), 16
_MESSAGE_KEYS = ("log", "msg", "MESSAGE", "message", "text", "textPayload", "line")
_AS_BYTES = '"MESSAGE"'  # journald writes a coloured line as a list of bytes
_FOREIGN = {
    b"GGUF": "a GGUF",
    b"\x1f\x8b": "gzipped",
    b"\xfd7zXZ": "xz-compressed",
    b"PK\3": "a zip",
}


class LogLines:
    """`-` is standard input. A line with none of the keywords is passed over cheaply."""

    def __init__(self, path: Path, keywords: Sequence[str]) -> None:
        self._path, self._keywords = path, (*keywords, _AS_BYTES)
        self.digest = hashlib.sha256()
        self.wants_next = False  # set while the next line matters, whatever it holds

    def __iter__(self) -> Iterator[str]:
        for text in self._texts():
            text = text.replace("\xa0", " ").replace("\t", " ")  # as pasted from a web page
            text = text.replace("\r", "\n") + "\n"
            ends = {}  # of the lines that hold a keyword, by their starts
            for keyword in self._keywords:
                end = 0
                while (found := text.find(keyword, end)) >= 0:
                    end = text.index("\n", found)
                    ends[text.rfind("\n", 0, found) + 1] = end
            position = 0
            for wanted in (*sorted(ends), len(text)):
                while position < len(text) and (self.wants_next or position <= wanted):
                    start = position if self.wants_next else wanted
                    if start == len(text):
                        break
                    position = text.index("\n", start) + 1
                    line = text[start : min(position - 1, start + MAX_LINE)]
                    yield from filter(None, _unwrapped(line))

    def _texts(self) -> Iterator[str]:
        """Whole lines, many at a time."""
        path = self._path
        try:
            if str(path) != "-":
                self._check_size(path.stat().st_size)
            with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
                yield from self._decoded(file)
        except OSError as problem:
            raise InputError(f"{path}: {problem.strerror}") from None

    def _decoded(self, file: IO[bytes]) -> Iterator[str]:
        chunk, unfinished, size = file.read(_CHUNK), "", 0
        decoder = codecs.getincrementaldecoder(self._encoding(chunk))(errors="replace")
        while chunk:
            self.digest.update(chunk)
            self._check_size(size := size + len(chunk))
            text = unfinished + decoder.decode(chunk)
            text = text.lstrip("\0")
            end = max(text.rfind("\n"), text.rfind("\r")) + 1
            yield text[:end]
            unfinished, chunk = text[end : end + MAX_LINE], file.read(_CHUNK)
        yield unfinished

    def _encoding(self, start: bytes) -> str:
        if not start:
            raise InputError(f"{self._path}: it is empty")
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        for magic, what in _FOREIGN.items():
            if start.startswith(magic):
                raise InputError(f"{self._path}: it is {what}, and a log must be plain text")
        even, odd = start[0:16:2], start[1:16:2]
        if odd and all(even) and not any(odd):
            return "utf-16-le"
        if odd and all(odd) and not any(even):
            return "utf-16-be"
        # A log that was rotated in place starts with zeros.
        if len(_CONTROL.findall((start.lstrip(b"\0") or start)[:1024])) > _STRAY_CONTROLS:
            raise InputError(f"{self._path}: it is binary, and a log must be plain text")
        return "utf-8-sig"

    def _check_size(self, size: int) -> None:
        if size > MAX_BYTES:
            raise InputError(
                f"{self._path}: it is larger than the limit of {MAX_BYTES // GIB} GiB; "
                "keep its start, where the model loads"
            )


def _unwrapped(line: str) -> Iterator[str]:
    if (message := _json_message(line)) is None:
        yield " ".join(_COLOUR.sub("", line).split())
    else:
        for inner in message.splitlines():
            yield from _unwrapped(inner)


def _json_message(line: str) -> str | None:
    start = line.find("{")
    if start < 0 or not line.rstrip().endswith("}"):
        return None
    try:
        record = json.loads(line[start:])
        message = next((record[key] for key in _MESSAGE_KEYS if key in record), None)
        if isinstance(message, list):
            return bytes(message).decode(errors="replace")
    except (ValueError, TypeError, RecursionError):
        return None
    # An old server's "build info" has its figure in a field of its own.
    return message if isinstance(message, str) and "build" not in record else None
