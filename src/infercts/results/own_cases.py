"""The file of --cases. The suite checks each case's fields, since it defines them."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import yaml

from infercts.errors import InputError, likely, unknown
from infercts.protocol import OPERATIONS
from infercts.yaml_files import Fields, read_yaml

FORMAT, MOST_CASES = 1, 1000
TEST = "suite/own/test_cases.py::test_case"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,79}")


class OwnCase(msgspec.Struct, kw_only=True):
    name: str
    operation: str
    fields: dict[str, Any]  # with every scalar as text
    place: str  # its file, and where it is in that

    @property
    def label(self) -> str:
        """Its name, and a digest by which a resumed run or a merge notices a change."""
        text = msgspec.json.encode([self.operation, self.fields], order="sorted")
        return f"{self.name} ({hashlib.sha256(text).hexdigest()[:8]})"


class _File(msgspec.Struct, kw_only=True):
    format: int
    cases: list[dict[str, Any] | None]


def _checked(fields: Fields) -> Fields:
    for key in fields.keys() - {"format", "cases"}:
        raise ValueError(unknown("field", key, ["format", "cases"]))
    if not (cases := fields.get("cases")):
        raise ValueError("it has no `cases`")
    if isinstance(cases, list) and len(cases) > MOST_CASES:
        raise ValueError(f"it has {len(cases)} cases, and the limit is {MOST_CASES}")
    return fields


def read_own_cases(paths: Iterable[Path]) -> list[OwnCase]:
    found: dict[str, OwnCase] = {}
    for path in dict.fromkeys(paths):
        listed = read_yaml(path, _File, newest_format=FORMAT, prepare=_checked).cases
        if not any(listed):
            raise InputError(f"{path}: it has no `cases`")
        for number, fields in enumerate(listed, 1):
            if fields:
                case = _case(fields, f"{path}: case {number}")
                if (other := found.setdefault(case.name, case)) is not case:
                    raise InputError(f"{case.place}: its name is taken, by {other.place}")
    return list(found.values())


def _case(fields: Fields, place: str) -> OwnCase:
    for key in "name", "operation":
        if not isinstance(fields.get(key), str):
            meant = [it for it in fields if it != key and likely(it, [key])]
            cause = f"unknown field {meant[0]!r} (did you mean {key!r}?)" if meant else None
            raise InputError(f"{place}: {cause or f'it needs `{key}`'}")
    name, operation = fields.pop("name"), fields.pop("operation")
    if not _NAME.fullmatch(name):
        raise InputError(f"{place}: a name has up to 80 of A-Z a-z 0-9 _ . - and {name!r} does not")
    place += f" ({name})"
    if operation not in OPERATIONS:
        raise InputError(f"{place}: {unknown('operation', operation, OPERATIONS)}")
    return OwnCase(name=name, operation=operation, fields=fields, place=place)


def name_in(case_id: str) -> str | None:
    """The name in its file, if this is the id of a user's own case."""
    test, _, parameters = case_id.partition("[")
    return parameters.partition("/")[0] if test == TEST else None


def as_yaml(name: str, operation: str, fields: Fields) -> str:
    """A whole file, with one line for each field."""
    lines = []
    for key, value in {"name": name, "operation": operation, **fields}.items():
        listed = yaml.safe_dump([value], default_flow_style=True, width=10**9).strip()
        lines.append(f"{key}: {listed[1:-1]}")
    return f"format: {FORMAT}\ncases:\n  - " + "\n    ".join(lines)
