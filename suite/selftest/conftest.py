import dataclasses
import json
import os
import subprocess
import sys

import pytest

from infercts.backends import load_backend
from infercts.cli import start
from infercts.harness.cases.rig import Rig
from infercts.protocol import Condition
from infercts.targets.detect import installed_driver


@pytest.fixture
def rig_with(request, rig):
    """Makes a rig around another backend than the run's."""

    def make(backend, graph=False, **changes):
        # Plain torch waits for the device, so no graph can hold it.
        changes["without"] = frozenset() if graph else frozenset({Condition.GRAPH})
        changes |= {"backend": load_backend(backend), "triton_operations": set()}
        return Rig(dataclasses.replace(rig.setup, **changes), request.node.nodeid)

    return make


@pytest.fixture
def shell(tmp_path, pytestconfig):
    """Runs `python -m ...` on the CPU, as a user would, in an empty folder unless told."""

    def run(*command, cwd=tmp_path, **variables):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        environment["PYTEST_ADDOPTS"] = "--assert=plain"  # rewriting takes each process seconds
        environment.pop("TRITON_INTERPRET", None)
        if installed_driver():
            environment["TRITON_INTERPRET"] = "1"
        roots = pytestconfig.rootpath, pytestconfig.rootpath / "src"
        environment["PYTHONPATH"] = os.pathsep.join([*map(str, roots), *sys.path])
        return subprocess.run(
            [sys.executable, "-m", *map(str, command)],
            cwd=cwd,
            env=environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
            check=False,
        )

    return run


@pytest.fixture
def qualify(shell, tmp_path):
    def run(*arguments, **variables):
        finished = shell("infercts", "qualify", "--out", "out", *arguments, **variables)
        assert (tmp_path / "out" / "result.json").exists(), finished.stdout
        return finished, json.loads((tmp_path / "out" / "result.json").read_text())

    return run


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs, in this process, a command that needs no pytest. Gives its status and output."""

    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["infercts", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            start.main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def kernels():
    from suite.selftest.interpreter import (
        interpreted,  # a qualification of other backends needs no Triton
    )

    return interpreted
