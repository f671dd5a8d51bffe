"""The process in which a command runs pytest. It reports through a pipe, and writes no result."""

import atexit
import ctypes
import faulthandler
import importlib.util
import os
import signal
import sys
import traceback
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.version import Version

from infercts.harness.session import events, interrupts
from infercts.harness.session.exiting import exit_at_once
from infercts.provenance import KIT
from infercts.results.journal import Broke, Closed, Problem

_PR_SET_PDEATHSIG, _USAGE_ERROR = 1, 4
_NO_TORCH = (
    "torch is not installed. infercts tests the torch that is there, and does not install one. "
    "Install your card's build, or run `pip install 'torch>=2.8'`"
)


def main(pipe: int, arguments: list[str]) -> None:
    interrupts.hold()
    faulthandler.enable()
    if sys.platform == "linux":  # so that no case goes on running once the command is killed
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    events.connect(pipe)
    if problem := _problem_with_torch():
        events.send(Problem(problem, is_bad_input=True))
        events.send(Closed(_USAGE_ERROR))
        return
    try:
        import pytest

        # Here, since pytest would call a failure of this import a usage error.
        pytest.register_assert_rewrite("infercts.harness.session.plugin")
        import infercts.harness.session.plugin  # noqa: F401

        location = ["-c", str(KIT / "pyproject.toml"), f"--rootdir={KIT}", str(KIT / "suite")]
        status = pytest.main([*location, "-p", "no:cacheprovider", *_in_the_kit(arguments)])
    except Exception:
        events.send(Broke(traceback.format_exc()))
    else:
        events.send(Closed(int(status)))
        atexit.register(exit_at_once)


def _problem_with_torch() -> str | None:
    """Installing does not require torch, so nothing has checked it yet."""
    if importlib.util.find_spec("torch") is None:
        return _NO_TORCH
    with suppress(metadata.PackageNotFoundError):  # a source tree on the path
        if Version(version := metadata.version("torch")).release < (2, 8):
            return f"infercts needs torch 2.8 or later, and this is {version}"
    return None


def _in_the_kit(arguments: list[str]) -> list[str]:
    """`suite/...` means the same from any folder, and for an installed package."""

    def moved(before: str, argument: str) -> str:
        option, equals, path = argument.partition("=")
        if option not in ("--ignore", "--ignore-glob"):
            option, equals, path = "", "", argument
        is_path = Path(path.partition("::")[0]).parts[:1] == ("suite",)
        if not is_path or before in ("--case", "--deselect", "-k", "-m"):
            return argument
        return f"{option}{equals}{KIT}{os.sep}{path}"

    return list(map(moved, ["", *arguments], arguments))
