"""Which suite is running, and which code it tries."""

import functools
import hashlib
import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import infercts
from infercts.results import regressions
from infercts.results.records import Suite

COMMIT_VARIABLE = "INFERCTS_COMMIT"  # for a copy that has no git history
_PACKAGE = Path(infercts.__file__).parent
# A wheel carries the suite inside the package; a checkout has it beside src/.
KIT = _PACKAGE / "_kit" if (_PACKAGE / "_kit").is_dir() else _PACKAGE.parents[1]
_KIT_PARTS = "conftest.py", "pyproject.toml", "suite", "reference", "fixtures"
_CODE = ".py", ".so", ".cu", ".cuh", ".hip", ".cpp", ".h", ".hpp", ".co", ".hsaco", ".cubin", ".ptx"


@functools.cache
def suite_identity(root: Path) -> Suite:
    try:
        installed = metadata.distribution("infercts")
        version = installed.version
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        version, origin = "not installed", {}
    pinned = origin.get("vcs_info", {}).get("commit_id")
    commit = _checked_out(root) or pinned or os.environ.get(COMMIT_VARIABLE)
    return Suite(version=version, commit=commit, digests=part_digests(root))


def _checked_out(root: Path) -> str | None:
    if not (root / ".git").exists():  # an install may lie inside someone else's repository
        return None
    describe = ["git", "describe", "--always", "--abbrev=40", "--dirty", "--exclude=*"]
    try:
        found = subprocess.run(describe, cwd=root, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return found.stdout.strip()


def part_digests(root: Path) -> dict[str, str]:
    """One for each folder two deep, and each regression; the same in a checkout and a wheel."""
    files = _files(_PACKAGE.parent, _PACKAGE.name)
    for name in _KIT_PARTS:
        files |= _files(root, name)
    parts: defaultdict[str, dict[str, Path]] = defaultdict(dict)
    for name, path in files.items():
        alone = name.startswith(f"{regressions.FOLDER}/")
        parts[name if alone else "/".join(name.split("/")[:2])][name] = path
    return {part: _digest(parts[part].items()) for part in sorted(parts)}


def backend_digest(implementation: Any) -> str | None:
    """Of the code in its file, or in its package; not of the libraries which that calls."""
    module: Any = implementation
    if not isinstance(module, ModuleType):
        module = sys.modules.get(type(implementation).__module__)
    if not (file := getattr(module, "__file__", None)):
        return None
    path = Path(file)
    if module.__name__.startswith("infercts."):
        files = _files(_PACKAGE, "backends") | _files(_PACKAGE, "kernels")
    else:
        path = path.parent if module.__package__ else path
        files = _files(path.parent, path.name)
    code = [(name, path) for name, path in files.items() if path.suffix in _CODE]
    return _digest(code) if code else None


def _files(base: Path, name: str) -> dict[str, Path]:
    found = {path.relative_to(base): path for path in (base / name, *(base / name).rglob("*"))}
    return {
        relative.as_posix(): path
        for relative, path in found.items()
        if not any(part[0] == "." or part in ("__pycache__", "_kit") for part in relative.parts)
        and path.is_file()
    }


def _digest(files: Iterable[tuple[str, Path]]) -> str:
    total = hashlib.sha256()
    for name, path in sorted(files):
        total.update(os.fsencode(name) + b"\0" + hashlib.sha256(path.read_bytes()).digest())
    return total.hexdigest()
