"""Reads results that someone else may have written, or changed."""

import json
import re
from collections import Counter
from pathlib import Path

import msgspec

from infercts.errors import InputError
from infercts.results.files import RESULT, SHELF_PREFIX, SUMS
from infercts.results.records import FORMAT, Result


def find_results(path: Path) -> list[Path]:
    """`path` is a result file, a folder with one, or a folder of such folders."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path}: there is no such file or folder")
    if (path / RESULT).exists():
        return [path / RESULT]
    found = [
        file
        for file in sorted(path.rglob(RESULT))
        if not any(part.startswith(SHELF_PREFIX) for part in file.relative_to(path).parts)
    ]
    if not found:
        raise InputError(f"{path}: it holds no {RESULT}")
    return found


def read_result(path: Path) -> Result:
    try:
        # Its errors have line numbers; msgspec's do not. As text, NaN is refused with its place.
        fields = json.loads(path.read_bytes(), parse_constant=str)
        if not isinstance(fields, dict) or "format" not in fields:
            raise ValueError("it has no `format`, so it is no infercts result")
        if fields["format"] != FORMAT:
            raise ValueError(f"`format` is {fields['format']!r}, and this release reads {FORMAT}")
        result = msgspec.convert(fields, Result)
        msgspec.json.encode(result)  # JSON can spell half a character, which nothing can print
    except OSError as problem:
        raise InputError(f"{path}: {problem.strerror}") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as problem:
        raise InputError(f"{path}: {problem}") from None
    seen = Counter(case.id for case in result.cases)
    for index, case in enumerate(result.cases):
        if seen[case.id] > 1:
            raise InputError(f"{path}: {case.id!r} is listed twice - at `$.cases[{index}]`")
        if not 0 <= case.stack <= len(result.other_stacks):
            raise InputError(f"{path}: there is no such stack - at `$.cases[{index}].stack`")
    return result


def read_sums(folder: Path) -> dict[str, str] | None:
    """Each listed file's digest, or None where the folder has no list."""
    path = folder / SUMS
    try:
        lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    except FileNotFoundError:
        return None
    except OSError as problem:
        raise InputError(f"{path}: {problem.strerror}") from None
    sums = {}
    for number, line in enumerate(lines, 1):
        if found := re.fullmatch(r"([0-9a-f]{64}) [ *]((?:\w+/)?\w[\w.-]*)\s*", line):
            sums[found[2]] = found[1]
        elif line.strip():
            raise InputError(f"{path}: line {number} is not a SHA-256 and a file of this folder")
    return sums
