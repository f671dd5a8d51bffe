"""A property's shrunk failure as a small file, which replays on any machine."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml

from infercts.errors import InputError
from infercts.results.records import Case, Stack
from infercts.yaml_files import read_yaml

FOLDER = "fixtures/regressions"


class Regression(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    format: int = 1
    property: Annotated[str, msgspec.Meta(pattern=r"^suite(/\w+)+\.py::test_\w+(\[.+\])?$")]
    found: str | None = None  # for the reader alone
    target: str
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
    input: dict[str, Any]


def read_regressions(root: Path, others: Iterable[Path]) -> dict[str, Regression]:
    """The suite's own and those in these files or folders, by their files' names."""
    found: dict[str, Regression] = {}
    for place in root / FOLDER, *others:
        files = (
            [*place.rglob("[!.]*.yaml"), *place.rglob("[!.]*.yml")] if place.is_dir() else [place]
        )
        for path in sorted(files):
            regression = read_yaml(path, Regression)
            if found.setdefault(path.stem, regression) != regression:
                raise InputError(f"{path}: another regression has the same file name")
    return found


def saved(case: Case, stack: Stack) -> tuple[str, str]:
    """A file name that depends on the failure alone, and the file's text."""
    assert case.example
    has = stack.described()
    regression = Regression(
        property=case.id,
        found=f"{case.outcome.value} with backend {stack.backend} on {has['device']}",
        **msgspec.structs.asdict(case.example),
    )
    digest = hashlib.sha256(msgspec.json.encode([case.id, case.example])).hexdigest()[:8]
    path = re.sub(r"^suite/|test_|\.py::.*", "", case.id)
    fields = msgspec.to_builtins(regression)
    text = yaml.safe_dump(fields, sort_keys=False, default_flow_style=None, width=100)
    return f"{re.sub(r'[^a-z0-9_]+', '-', path)}-{digest}.yaml", text
