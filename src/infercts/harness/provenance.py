"""Which version of the suite is running."""

import json
import os
import subprocess
from importlib import metadata
from pathlib import Path

from infercts.results.records import Suite

COMMIT_VARIABLE = "INFERCTS_COMMIT"  # for a copy that has no git history


def suite_identity(root: Path) -> Suite:
    try:
        installed = metadata.distribution("infercts")
        version = installed.version
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        version, origin = "not installed", {}
    pinned = origin.get("vcs_info", {}).get("commit_id")
    commit = _checked_out(root) or pinned or os.environ.get(COMMIT_VARIABLE)
    return Suite(version=version, commit=commit)


def _checked_out(root: Path) -> str | None:
    if not (root / ".git").exists():  # an install may lie inside someone else's repository
        return None
    describe = ["git", "describe", "--always", "--abbrev=40", "--dirty", "--exclude=*"]
    try:
        found = subprocess.run(describe, cwd=root, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return found.stdout.strip()
