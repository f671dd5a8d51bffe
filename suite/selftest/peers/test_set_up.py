"""Set-up leaves the machine's torch and Triton alone. The real pip runs, on made-up packages."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from suite.naming import named

tomllib = pytest.importorskip("tomllib" if sys.version_info >= (3, 11) else "tomli")

CHECKOUT = Path(__file__).parents[3]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
pytestmark = [
    pytest.mark.selftest,
    pytest.mark.skipif(not (CHECKOUT / "bootstrap.py").exists(), reason="not in a checkout"),
]

# torch's version, the Triton that it pins, and the Triton that is installed.
STACKS = {
    "triton-swapped-by-aiter": ("2.9.1+rocm7.2.3", "triton==3.5.1+rocm", "triton==3.7.0"),
    "pin-that-the-index-can-meet": ("2.14.0", "triton==3.9.0", "triton==3.6.0"),
    "rocm-7.2.3": ("2.9.1+rocm7.2.3", "triton==3.5.1+rocm", "triton==3.5.1+rocm"),
    "rocm-10.0": ("2.12.0+rocm10.0", "triton==3.8.0", "triton==3.8.0"),
    "pytorch's-rocm-wheels": ("2.10.0+rocm7.1", "triton-rocm==3.6.0", "triton-rocm==3.6.0"),
    "torch-too-old": ("2.7.0", "triton==3.3.0", "triton==3.3.0"),
}
BUILD_BACKEND = """
import pathlib, shutil
def build_wheel(folder, *_, **__):
    return pathlib.Path(shutil.copy({wheel!r}, folder)).name
build_editable = build_wheel
"""
SHOW_STACK = "import torch, triton; print('imports', torch.version, triton.version)"


def make_wheel(folder, pinned, files=None, metadata=()):
    """By default its one package knows its version. Any Triton's package is `triton`."""
    name, version = pinned.split("==")
    stem = f"{name.replace('-', '_')}-{version}"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *metadata]
    files = (files or {f"{name.removesuffix('-rocm')}/__init__.py": f"version = {version!r}"}) | {
        f"{stem}.dist-info/METADATA": "\n".join(fields),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
    }
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join(f"{path},,\n" for path in [*files, record])
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in files.items():
            wheel.writestr(member, text)
    return path


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    """All that the project asks for, and a torch and a Triton that pip would like to install."""
    folder = tmp_path_factory.mktemp("index")
    for required in map(Requirement, PROJECT["dependencies"]):
        least = next(bound.version for bound in required.specifier if bound.operator == ">=")
        make_wheel(folder, f"{required.name}=={least}")
    make_wheel(folder, "torch==2.13.0", metadata=["Requires-Dist: triton==3.9.0"])
    make_wheel(folder, "triton==3.9.0")
    metadata = [f"Requires-Dist: {required}" for required in PROJECT["dependencies"]]
    for extra, listed in PROJECT["optional-dependencies"].items():
        metadata += [f"Provides-Extra: {extra}"]
        metadata += [f"Requires-Dist: {required}; extra == '{extra}'" for required in listed]
    built = tmp_path_factory.mktemp("built")
    project = make_wheel(built, "infercts==0", {"show_stack.py": SHOW_STACK}, metadata)
    backend = BUILD_BACKEND.format(wheel=str(project))
    make_wheel(folder, "hatchling==1", {"hatchling/build.py": backend})
    return folder


def packages_of(environment):
    return Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(environment)}))


class Machine:
    """A Python that is alone on the PATH, and a pip that knows only the made-up index."""

    def __init__(self, folder, index):
        self.folder, self.environment = folder, folder / "environment"
        venv.create(folder / "own", symlinks=True)
        self.python = folder / "own" / "bin" / "python3"
        self.variables = {
            "PATH": str(self.python.parent),
            "HOME": str(folder),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(index),
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        }

    def install(self, pinned, requires=None, into=None):
        metadata = [f"Requires-Dist: {requires}"] if requires else []
        wheel = make_wheel(self.folder, pinned, metadata=metadata)
        shutil.unpack_archive(wheel, packages_of(into or self.folder / "own"), "zip")

    def install_stack(self, stack):
        """Gives the line that `show_stack` must print."""
        torch, pinned, triton = stack
        self.install(f"torch=={torch}", requires=pinned)
        self.install(triton)
        return f"imports {torch} {triton.partition('==')[2]}\n"

    def run(self, *command):
        finished = subprocess.run(
            command,
            cwd=self.folder,
            env=self.variables,
            capture_output=True,
            text=True,
            timeout=300,
        )
        return finished.stdout + finished.stderr

    def bootstrap(self, *options, python=None):
        script, options = CHECKOUT / "bootstrap.py", ["--env", self.environment, *options]
        return self.run(python or self.python, script, *options, "show_stack")


@pytest.fixture
def machine(tmp_path, index):
    return Machine(tmp_path, index)


def test_project_requires_neither_torch_nor_triton():
    assert not {Requirement(line).name for line in PROJECT["dependencies"]} & {"torch", "triton"}


def test_torch_that_is_too_old_is_named(shell, tmp_path):
    shutil.unpack_archive(make_wheel(tmp_path, "torch==2.7.1+rocm6.3"), tmp_path / "old", "zip")
    path = os.pathsep.join(map(str, [tmp_path / "old", CHECKOUT / "src", *sys.path]))
    finished = shell("infercts", "qualify", PYTHONPATH=path)
    assert finished.returncode == 2
    assert "needs torch 2.8 or later, and this is 2.7.1+rocm6.3" in finished.stdout


@pytest.mark.slow
@named("stack", STACKS)
def test_pip_install_keeps_the_stack(machine, stack):
    own = machine.install_stack(stack)
    said = machine.run(sys.executable, "-m", "pip", "--python", machine.python, "install", CHECKOUT)
    assert machine.run(machine.python, "-m", "show_stack") == own, said


@pytest.mark.slow
@named("stack", STACKS)
def test_bootstrap_borrows_the_stack(machine, stack):
    own = machine.install_stack(stack)
    assert own in machine.bootstrap()
    assert own in machine.bootstrap("--own-stack")
    assert machine.run(machine.python, "-c", SHOW_STACK) == own


@pytest.mark.slow
def test_a_triton_that_hides_the_machines_is_refused(machine):
    own = machine.install_stack(STACKS["triton-swapped-by-aiter"])
    assert own in machine.bootstrap("--own-stack")
    machine.install("triton==3.9.0", into=machine.environment)
    for python in machine.python, machine.environment / "bin" / "python":
        said = machine.bootstrap(python=python)
        assert "ERROR: this machine's triton is" in said
        assert "imports" not in said


@pytest.mark.slow
def test_own_stack_refuses_the_torch_that_set_up_installed(machine):
    assert "no stack to test" in machine.bootstrap("--own-stack")
    assert "imports 2.13.0 3.9.0\n" in machine.bootstrap()
    assert "no stack to test" in machine.bootstrap("--own-stack")
    machine.install_stack(STACKS["rocm-10.0"])
    assert "ERROR: this machine's torch is" in machine.bootstrap("--own-stack")


@pytest.mark.slow
def test_triton_without_torch_is_kept(machine):
    machine.install("triton==3.7.0")
    assert "imports 2.13.0 3.7.0\n" in machine.bootstrap()
