"""Reads a YAML file, perhaps typed by hand, into a typed record. Every reader goes through here."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from infercts.errors import InputError

_MAX_MIB = 2
_MAX_DEPTH = 16

Record = TypeVar("Record")
Fields = dict[str, Any]


def read_yaml(
    path: Path,
    kind: type[Record],
    *,
    newest_format: int = 1,
    prepare: Callable[[Fields], Fields] = lambda fields: fields,
) -> Record:
    """`prepare` gets the fields while all scalars are still text, and may raise ValueError."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_MIB * 2**20 + 1)
        if len(data) > _MAX_MIB * 2**20:
            raise ValueError(f"it is larger than the limit of {_MAX_MIB} MiB")
        fields = _document(yaml.parse(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
        if not isinstance(fields, dict):
            raise ValueError("expected lines of `key: value`")
        known = [str(number) for number in range(1, newest_format + 1)]
        if (version := fields.get("format")) not in known:
            reads = " and ".join(known)
            raise ValueError(f"`format` is {version or 'missing'}, and this release reads {reads}")
        return msgspec.convert(prepare(fields), kind, strict=False)
    except OSError as problem:
        raise InputError(f"{path}: {problem.strerror}") from None
    except (ValueError, yaml.YAMLError, msgspec.ValidationError) as problem:
        raise InputError(f"{path}: {' '.join(str(problem).split())}") from None


def _document(events: Iterator[Any]) -> Any:
    """Scalars stay text until the record gives them a type, so `off` is never taken for false."""
    documents = [
        _node(next(events), events, 0)
        for event in events
        if isinstance(event, yaml.DocumentStartEvent)
    ]
    if len(documents := [document for document in documents if document is not None]) > 1:
        raise ValueError("it holds more than one document")
    return documents[0] if documents else None


def _node(event: Any, events: Iterator[Any], depth: int) -> Any:
    if isinstance(event, yaml.ScalarEvent):
        text = event.value.strip()
        return None if not event.style and text.lower() in ("", "~", "null") else text
    where = f"line {event.start_mark.line + 1}"
    if isinstance(event, yaml.AliasEvent):
        raise ValueError(f"{where}: aliases (*{event.anchor}) are not supported")
    if depth > _MAX_DEPTH:
        raise ValueError(f"{where}: nested more than {_MAX_DEPTH} deep")
    items, fields = [], {}
    while not isinstance(child := next(events), yaml.CollectionEndEvent):
        if isinstance(event, yaml.SequenceStartEvent):
            items.append(_node(child, events, depth + 1))
        elif not isinstance(child, yaml.ScalarEvent):
            raise ValueError(f"{where}: a key must be text")
        elif child.value in fields:
            raise ValueError(f"{where}: `{child.value}` is given twice")
        else:
            fields[child.value] = _node(next(events), events, depth + 1)
    return items if isinstance(event, yaml.SequenceStartEvent) else fields
