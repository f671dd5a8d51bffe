"""A backend's Triton kernels build for the target, and fit its shared memory.

Triton compiles for any target without its card, but enforces no limit.
"""

import os
import subprocess
import sys

import msgspec
import pytest

from infercts.harness.launches import watching_launches
from infercts.harness.rig import CaseFailure
from infercts.results.records import Evidence, Outcome
from suite.naming import each_target
from suite.platform.builds import Build, launch_operations

pytestmark = pytest.mark.compile


class FirstLaunch(BaseException):
    """Not an Exception, which a backend might catch."""


def launches_triton(rig):
    def stop():
        raise FirstLaunch

    try:
        with watching_launches(stop):
            launch_operations(rig.run.backend, rig.target, rig.device)
    except FirstLaunch:
        return True
    except Exception:
        return False  # the cases that run the backend report this, and say more
    return False


def compiler_environment():
    """This process may be interpreting, and then cannot compile."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    environment.pop("TRITON_INTERPRET", None)
    return environment


@each_target()
def test_kernels_fit(rig, target, tmp_path):
    if not rig.run.triton_operations and not launches_triton(rig):
        rig.skip(Outcome.NOT_APPLICABLE, "the backend launches no Triton kernel to compile")
    rig.evidence, report = Evidence.COMPILED, tmp_path / "builds.json"
    command = [sys.executable, "-m", "suite.platform.builds", rig.run.backend.name, target.name]
    child = subprocess.run(
        [*command, report], env=compiler_environment(), capture_output=True, text=True, check=False
    )
    if child.returncode:
        raise CaseFailure(f"the build for {target.arch} failed:\n{child.stderr[-3000:]}")

    builds = msgspec.json.decode(report.read_bytes(), type=list[Build])
    if not builds:
        rig.skip(Outcome.NOT_APPLICABLE, f"the backend launches no Triton kernel on {target.arch}")
    largest = max(builds, key=lambda build: build.shared_bytes)
    if largest.shared_bytes > target.shared_memory_bytes:
        raise CaseFailure(
            f"{largest.kernel} needs {largest.shared_bytes:,} bytes of shared memory, and "
            f"{target.name} has {target.shared_memory_bytes:,}"
        )
