"""Reads a YAML file, perhaps typed by hand, into a typed record. Every reader goes through here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
    with _errors_of(path):
        fields = _fields(path, anchors=None)
        known = [str(number) for number in range(1, newest_format + 1)]
        if (version := fields.get("format")) not in known:
            reads = " and ".join(known)
            raise ValueError(f"`format` is {version or 'missing'}, and this release reads {reads}")
        return msgspec.convert(prepare(fields), kind, strict=False)


def read_foreign_yaml(path: Path) -> Fields:
    """Another program's file, which has no `format` and may use anchors. All scalars are text."""
    with _errors_of(path):
        return _fields(path, _Anchors())


@contextmanager
def _errors_of(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as problem:
        raise InputError(f"{path}: {problem.strerror}") from None
    except (ValueError, yaml.YAMLError, msgspec.ValidationError) as problem:
        raise InputError(f"{path}: {' '.join(str(problem).split())}") from None


class _Anchors:
    def __init__(self) -> None:
        self.values: dict[str, tuple[Any, int]] = {}  # each with its size
        self.size = 0  # of the document so far, with its aliases expanded

    def add(self, size: int) -> None:
        self.size += size
        if self.size > _MAX_MIB * 2**20:
            raise ValueError(f"its aliases expand to more than the limit of {_MAX_MIB} MiB")


def _fields(path: Path, anchors: _Anchors | None) -> Fields:
    with path.open("rb") as file:
        data = file.read(_MAX_MIB * 2**20 + 1)
    if len(data) > _MAX_MIB * 2**20:
        raise ValueError(f"it is larger than the limit of {_MAX_MIB} MiB")
    fields = _document(yaml.parse(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), anchors)
    if not isinstance(fields, dict):
        raise ValueError("expected lines of `key: value`")
    return fields


def _document(events: Iterator[Any], anchors: _Anchors | None) -> Any:
    """Scalars stay text until the record gives them a type, so `off` is never taken for false."""
    documents = [
        _node(next(events), events, 0, anchors)
        for event in events
        if isinstance(event, yaml.DocumentStartEvent)
    ]
    if len(documents := [document for document in documents if document is not None]) > 1:
        raise ValueError("it holds more than one document")
    return documents[0] if documents else None


def _node(event: Any, events: Iterator[Any], depth: int, anchors: _Anchors | None) -> Any:
    if not anchors:
        return _written(event, events, depth, None)
    where = f"line {event.start_mark.line + 1}"
    if isinstance(event, yaml.AliasEvent):
        if event.anchor not in anchors.values:
            raise ValueError(f"{where}: *{event.anchor} has no anchor")
        value, size = anchors.values[str(event.anchor)]
        anchors.add(size)
        return value
    before = anchors.size
    value = _written(event, events, depth, anchors)
    anchors.add(1 + len(value) if isinstance(value, str) else 1)
    if isinstance(value, dict) and (merged := value.pop("<<", None)):
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise ValueError(f"{where}: `<<` merges only mappings")
            value = other | value
    if event.anchor:
        anchors.values[event.anchor] = value, anchors.size - before
    return value


def _written(event: Any, events: Iterator[Any], depth: int, anchors: _Anchors | None) -> Any:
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
            items.append(_node(child, events, depth + 1, anchors))
        elif not isinstance(child, yaml.ScalarEvent):
            raise ValueError(f"{where}: a key must be text")
        elif child.value in fields:
            raise ValueError(f"{where}: `{child.value}` is given twice")
        else:
            fields[child.value] = _node(next(events), events, depth + 1, anchors)
    return items if isinstance(event, yaml.SequenceStartEvent) else fields
