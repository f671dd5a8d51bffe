"""Reads a YAML file, perhaps typed by hand, into a typed record."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from infercts.errors import InputError
from infercts.memory.units import MIB, token_count

FORMAT = 1
MAX_BYTES = 2 * MIB
_MAX_DEPTH = 16
_TOKEN_COUNTS = {"n_ctx", "n_ctx_seq", "n_batch", "n_ubatch", "context_length"}
_ANY_CASE = {"type_k", "type_v", "flash_attn", "kind", "context", "outcome", "architecture"}

Record = TypeVar("Record")


def read_yaml(path: Path, kind: type[Record]) -> Record:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES // MIB} MiB")
        fields = _document(yaml.parse(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
        if not isinstance(fields, dict):
            raise ValueError("expected lines of `key: value`")
        if (version := fields.get("format")) != str(FORMAT):
            raise ValueError(f"`format` is {version or 'missing'}, and this release reads {FORMAT}")
        return msgspec.convert(fields, kind, strict=False)
    except OSError as problem:
        raise InputError(f"{path}: {problem.strerror}") from None
    except (ValueError, yaml.YAMLError, msgspec.ValidationError) as problem:
        raise InputError(f"{path}: {' '.join(str(problem).split())}") from None


def _document(events: Iterator[Any]) -> Any:
    """Scalars stay text until the record gives them a type, so `off` is never taken for false."""
    documents = [
        _node(next(events), events, "", 0)
        for event in events
        if isinstance(event, yaml.DocumentStartEvent)
    ]
    if len(documents := [document for document in documents if document is not None]) > 1:
        raise ValueError("it holds more than one document")
    return documents[0] if documents else None


def _node(event: Any, events: Iterator[Any], key: str, depth: int) -> Any:
    if isinstance(event, yaml.ScalarEvent):
        return _scalar(event, key)
    where = f"line {event.start_mark.line + 1}"
    if isinstance(event, yaml.AliasEvent):
        raise ValueError(f"{where}: aliases (*{event.anchor}) are not supported")
    if depth > _MAX_DEPTH:
        raise ValueError(f"{where}: nested more than {_MAX_DEPTH} deep")
    items, fields = [], {}
    while not isinstance(child := next(events), yaml.CollectionEndEvent):
        if isinstance(event, yaml.SequenceStartEvent):
            items.append(_node(child, events, key, depth + 1))
        elif not isinstance(child, yaml.ScalarEvent):
            raise ValueError(f"{where}: a key must be text")
        elif child.value in fields:
            raise ValueError(f"{where}: `{child.value}` is given twice")
        else:
            value = _node(next(events), events, child.value, depth + 1)
            is_command_line = child.value == "args" and isinstance(value, str)
            fields[child.value] = shlex.split(value) if is_command_line else value
    return items if isinstance(event, yaml.SequenceStartEvent) else fields


def _scalar(event: Any, key: str) -> Any:
    text = event.value.strip()
    if not event.style and text.lower() in ("", "~", "null"):
        return None
    if key in _TOKEN_COUNTS and (count := token_count(text)) is not None:
        return count
    if key in ("kv_unified", "swa_full"):
        return {"yes": True, "on": True, "no": False, "off": False}.get(text.lower(), text)
    return text.lower() if key in _ANY_CASE else text
