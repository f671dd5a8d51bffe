"""Opens a result that was handed in as a tar or zip archive."""

import lzma
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO

from infercts.errors import InputError

_SUFFIXES = ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".zip"
_MOST_GIB, _MOST_FILES = 1, 20_000
_DAMAGED = OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError


def archive_stem(path: Path) -> str | None:
    """None unless `path` is named like an archive."""
    suffixes = [suffix for suffix in _SUFFIXES if path.name.lower().endswith(suffix)]
    return path.name[: -len(suffixes[0])] if suffixes and not path.is_dir() else None


def shown_as(file: Path, root: Path, path: Path) -> str:
    """`root` is what `unpacked(path)` gave."""
    return str(path / file.relative_to(root) if root != path else file)


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """A folder with an archive's files, for as long as it is needed. Any other path as it is."""
    if archive_stem(path) is None:
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="infercts-") as scratch:
        root = Path(scratch, path.name)
        root.mkdir()
        try:
            _unpack(path, root)
        except (*_DAMAGED, ValueError, RuntimeError) as problem:
            cause = getattr(problem, "strerror", None) or str(problem).splitlines()[0].rstrip(":")
            raise InputError(f"{path}: this archive cannot be read: {cause}") from None
        try:
            yield root
        except InputError as problem:
            raise InputError(str(problem).replace(str(root), str(path))) from None


def _unpack(path: Path, root: Path) -> None:
    total = 0
    for count, (name, size, file) in enumerate(_members(path), 1):
        if (total := total + size) > _MOST_GIB * 2**30 or count > _MOST_FILES:
            raise ValueError(f"it holds more than {_MOST_GIB} GiB or {_MOST_FILES} files")
        if (inside := PurePosixPath(name.lstrip("/"))).parts.count(".."):
            raise ValueError(f"{name} lies outside it")
        (root / (inside.parent if file else inside)).mkdir(parents=True, exist_ok=True)
        if file:
            with file, (root / inside).open("wb") as copy:
                shutil.copyfileobj(file, copy)


def _members(path: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    """Files, and folders with None. Links are left out, since they could point anywhere."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zipped:
            for entry in zipped.infolist():
                yield (
                    entry.filename,
                    entry.file_size,
                    None if entry.is_dir() else zipped.open(entry),
                )
    else:
        with tarfile.open(path) as tar:
            for member in tar:
                file = tar.extractfile(member) if member.isfile() else None
                yield member.name if file or member.isdir() else ".", member.size, file
