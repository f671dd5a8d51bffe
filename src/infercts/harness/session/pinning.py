"""`pytest --pin-must-pass`. With --collect-only it only says whether the pin is stale."""

import os
from contextlib import suppress
from typing import NoReturn

import pytest

from infercts.errors import InputError
from infercts.harness.session.run import Run
from infercts.results.files import write_whole
from infercts.results.must_pass import PIN, PIN_COMMAND, as_yaml, read_pin, repinned
from infercts.targets import FOLDER_VARIABLE


def check_usage(run: Run) -> None:
    option = run.config.option
    if (
        not run.whole_suite
        or getattr(option, "tx", None)
        or option.allocator_logs
        or option.command
    ):
        raise pytest.UsageError(f"run `{PIN_COMMAND}` with no other argument")
    if os.environ.get(FOLDER_VARIABLE):
        raise pytest.UsageError(f"only built-in targets are pinned: unset {FOLDER_VARIABLE}")


def pin(session: pytest.Session, own_targets: dict[str, list[str]]) -> NoReturn:
    if session.testsfailed:
        pytest.exit("nothing is pinned, since part of the suite cannot be collected", 1)
    root, old = session.config.rootpath, None
    with suppress(InputError):
        old = read_pin(root)
    new = repinned(old, own_targets)
    if new == old:
        pytest.exit(f"{PIN} is up to date, at version {new.version}", 0)
    before = {case for name in ("", *old.targets) for case in old.of(name)} if old else set()
    added, gone = own_targets.keys() - before, sorted(before - own_targets.keys())
    change = "\n  ".join([f"{len(added)} cases added, {len(gone)} removed", *gone])
    if session.config.option.collectonly:
        pytest.exit(f"{PIN} is stale, so run `{PIN_COMMAND}`: {change}", 1)
    write_whole(root / PIN, as_yaml(new).encode())
    pytest.exit(f"{PIN} is now version {new.version}: {change}", 0)
