"""Runs pytest on the suite, wherever it is installed, without writing anything there."""

import importlib.util
import os
import sys
import tempfile
from collections.abc import Sequence

from infercts.errors import InputError
from infercts.harness.session import interrupts

BAD_USAGE, UNFINISHED = 2, 10


def run_suite(arguments: Sequence[str]) -> int:
    if importlib.util.find_spec("torch") is None:
        raise InputError(
            "torch is not installed. infercts tests the torch that is there, and does not install "
            "one. Install your card's build, or run `pip install 'torch>=2.8'`"
        )
    sys.dont_write_bytecode = True
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    interrupts.hold()  # so that even a job that is cancelled at once gets its result
    import pytest

    from infercts.provenance import KIT  # here, since every command imports this module

    location = ["-c", str(KIT / "pyproject.toml"), f"--rootdir={KIT}", str(KIT / "suite")]
    with tempfile.TemporaryDirectory(prefix="infercts-") as scratch:
        os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = scratch
        status = pytest.main([*location, "-p", "no:cacheprovider", *arguments])
    return BAD_USAGE if status == pytest.ExitCode.USAGE_ERROR else int(status)
