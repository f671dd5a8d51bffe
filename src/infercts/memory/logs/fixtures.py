"""Fixture files: writing them, and finding them and their models' headers in a folder."""

import hashlib
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from glob import escape
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec.structs import replace

from infercts.errors import InputError
from infercts.memory.header import SUFFIX, Header, read_stored, stored
from infercts.memory.logs.privacy import without_folder
from infercts.memory.logs.reader import read_log
from infercts.memory.logs.records import Fixture, LoggedModel
from infercts.memory.units import MIB, token_count
from infercts.yaml_files import read_yaml

_YAML, _LOGS = (".yaml", ".yml"), (".log", ".txt", ".jsonl", ".out")
_DIGEST_DIGITS = 8  # which tell apart two models' headers of one name
_TOKEN_COUNTS = {"n_ctx", "n_ctx_seq", "n_batch", "n_ubatch", "context_length"}
_ANY_CASE = {"type_k", "type_v", "flash_attn", "kind", "context", "outcome", "architecture"}
_read_once = cache(read_stored)


def as_yaml(fixture: Fixture) -> str:
    fields = msgspec.to_builtins(fixture)
    return yaml.safe_dump(fields, sort_keys=False, default_flow_style=None, width=100)


def read_fixture(path: Path) -> Fixture:
    """A raw log will do as well."""
    if path.suffix.lower() in _YAML:
        return read_yaml(path, Fixture, prepare=_respelled)
    return read_log(path)


def _respelled(value: Any, key: str = "") -> Any:
    """People type `32k`, `Q8_0`, `on`, and a command line as one string."""
    if isinstance(value, dict):
        return {name: _respelled(field, name) for name, field in value.items()}
    if isinstance(value, list):
        return [_respelled(item) for item in value]
    if value is None:
        return None
    if key == "args":
        return shlex.split(value)
    if key in _TOKEN_COUNTS and (count := token_count(value)) is not None:
        return count
    if key in ("kv_unified", "swa_full"):
        return {"yes": True, "on": True, "no": False, "off": False}.get(value.lower(), value)
    return value.lower() if key in _ANY_CASE else value


def fixtures_in(folder: Path) -> list[Path]:
    """A log that has a fixture of its own name is left to that fixture."""
    paths = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path.stem != "index" and not path.name.startswith(".")
    ]
    written = {path.with_suffix("") for path in paths if path.suffix.lower() in _YAML}
    return [
        path
        for path in paths
        if path.suffix.lower() in _YAML
        or (path.suffix.lower() in _LOGS and path.with_suffix("") not in written)
    ]


def header_stem(file: str) -> str:
    return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", file)


def stored_header(model: LoggedModel, folders: Sequence[Path]) -> Header | None:
    """The header of that name whose tensors have the logged count and size, where it gives them."""
    if not model.file:
        return None
    stem = escape(header_stem(Path(model.file).name))
    patterns = f"{stem}{SUFFIX}", f"{stem}-{'[0-9a-f]' * _DIGEST_DIGITS}{SUFFIX}"
    paths = (path for folder in folders for name in patterns for path in sorted(folder.glob(name)))
    return next((header for header in map(_read_once, paths) if _matches(header, model)), None)


def header_file(header: Header, folder: Path) -> dict[Path, bytes]:
    """What must be written for the folder to hold that header, which may be nothing."""
    if isinstance(name := header.metadata.get("general.name"), str):
        header = replace(header, metadata=header.metadata | {"general.name": without_folder(name)})
    data, stem = stored(header), header_stem(header.file)
    path = folder / f"{stem}{SUFFIX}"
    if path.exists() and path.read_bytes() != data:
        path = folder / f"{stem}-{hashlib.sha256(data).hexdigest()[:_DIGEST_DIGITS]}{SUFFIX}"
    return {} if path.exists() else {path: data}


def _matches(header: Header, model: LoggedModel) -> bool:
    printed_to = 0.01 * (1024 if header.weight_bytes >= 1024 * MIB else 1)
    same_size = model.mib is None or abs(header.weight_bytes / MIB - model.mib) <= printed_to
    return same_size and model.tensors in (None, len(header.weights))


def write_all(files: Mapping[Path, bytes]) -> None:
    """All of them, or none."""
    with ExitStack() as undo:
        for path, data in files.items():
            write_new(path, data)
            undo.callback(path.unlink)
        undo.pop_all()


def write_new(path: Path, data: bytes) -> None:
    """Writes the whole file or none, and never over another."""
    try:
        with suppress(FileExistsError):  # where a file is in the way, opening names the cause
            path.parent.mkdir(parents=True)
        file = path.open("xb")
    except FileExistsError:
        raise InputError(f"cannot write {path}: it exists, and is left as it is") from None
    except OSError as problem:
        raise InputError(f"cannot write {path}: {problem.strerror}") from None
    try:
        with file:
            file.write(data)
    except OSError as problem:
        path.unlink()
        raise InputError(f"cannot write {path}: {problem.strerror}") from None
