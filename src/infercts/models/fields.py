"""A configuration's fields, and which of them nobody has read."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from infercts.errors import InputError

_MOST_BYTES = 16 * 2**20

Size = Annotated[int, msgspec.Meta(ge=0, le=2**24)]
Length = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Factor = Annotated[float, msgspec.Meta(ge=0, lt=2**31)]


def read_json(path: Path) -> tuple[dict[str, Any], bytes]:
    try:
        with path.open("rb") as file:
            contents = file.read(_MOST_BYTES + 1)
        if len(contents) > _MOST_BYTES:
            raise InputError(f"{path}: it is no GGUF, and too large for a model's config")
        values = json.loads(contents)
    except OSError as problem:
        raise InputError(f"{path}: {problem.strerror}") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as problem:
        raise InputError(f"{path}: it is neither a GGUF nor JSON: {problem}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: it is no JSON object, so it is no model's config")
    return values, contents


class Fields:
    """A getter takes a field's names in order of preference. A null is a missing field.

    Errors are ValueErrors that name the field.
    """

    def __init__(
        self, given: Mapping[str, Any], parent: "Fields | None" = None, path: str = ""
    ) -> None:
        self._given = {name: value for name, value in given.items() if value is not None}
        self._path = path
        self._implied: Mapping[str, Any] = {}
        # Both are shared by all objects of a file, and hold whole paths.
        self._all: dict[str, Any] = parent._all if parent else {}
        self._read: set[str] = parent._read if parent else set()
        self._all.update({path + name: value for name, value in self._given.items()})

    def implying(self, implied: Mapping[str, Any]) -> "Fields":
        """With these values for fields that the file leaves out."""
        fields = self.changed({})
        fields._implied = {**self._implied, **implied}
        return fields

    def changed(self, changes: Mapping[str, Any]) -> "Fields":
        fields = Fields({**self._given, **changes}, self, self._path)
        fields._implied = self._implied
        return fields

    def nested(self, *names: str) -> "Fields":
        name = next((name for name in names if name in self._given), names[0])
        return self.inner(name, self.get(dict[str, Any], *names) or {})

    def inner(self, name: str, values: Mapping[str, Any]) -> "Fields":
        return Fields(values, self, f"{self._path}{name}.")

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def __bool__(self) -> bool:
        return bool(self._given)

    def get(self, kind: Any, *names: str) -> Any:
        self.skip(*names)
        for values in self._given, self._implied:
            for name in filter(values.__contains__, names):
                try:
                    return msgspec.convert(values[name], kind, strict=False)
                except msgspec.ValidationError as problem:
                    said = f"`{self._path}{name}` is {shown(values[name])}: {problem}"
                    raise ValueError(said) from None
        return None

    def peek(self, name: str) -> Any:
        """Which does not count as reading it."""
        return self._given.get(name)

    def size(self, *names: str) -> int:
        return int(self.get(Size, *names) or 0)

    def required(self, *names: str) -> int:
        if not (value := self.size(*names)):
            raise ValueError(f"it gives no `{self._path}{names[0]}`")
        return value

    def factor(self, *names: str) -> float:
        return float(self.get(_Factor, *names) or 0)

    def flag(self, *names: str) -> bool:
        return bool(self.get(bool, *names))

    def text(self, *names: str) -> str:
        return str(self.get(str, *names) or "")

    def texts(self, *names: str) -> list[str]:
        return list(self.get(list[str], *names) or ())

    def sizes(self, *names: str) -> list[int]:
        return list(self.get(list[Size], *names) or ())

    def skip(self, *names: str) -> None:
        """These change no kernel's shape here."""
        self._read.update(self._path + name for name in names)

    def skip_matching(self, pattern: re.Pattern[str]) -> bool:
        """Returns whether any of them is set."""
        names = list(filter(pattern.search, self._given))
        self.skip(*names)
        return any(self._given[name] for name in names)

    def unread(self) -> Iterator[tuple[str, Any]]:
        for path, value in self._all.items():
            if path not in self._read and value not in ([], {}, ""):
                yield path, value


def shown(value: Any, most: int = 40) -> str:
    """On one short line, with no control character."""
    text = json.dumps(value)
    return text if len(text) <= most else f"{text[: most - 3]}..."
