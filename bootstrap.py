"""Sets up an environment for this checkout, if there is none yet, and runs a command in it.

A torch that the machine already has is the stack under test: the environment borrows it, with
its Triton, and never replaces either. Only a machine with no torch gets one installed. Before each
command, it checks that the environment still imports the machine's own.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parent
FALLBACK_TORCH = "torch==2.13.0"
LENDER_RECORD = "borrowed-from"


def ask(python: Path, expression: str) -> Any:
    code = f"import importlib.util, json, site, sys, sysconfig; print(json.dumps({expression}))"
    return json.loads(subprocess.check_output([python, "-c", code]).splitlines()[-1])


def stack_of(python: Path) -> dict[str, Path]:
    """Where that Python would import torch and Triton from, for those that it has."""
    specs = "map(importlib.util.find_spec, ['torch', 'triton'])"
    try:
        found = ask(python, f"{{s.name: s.origin for s in {specs} if s and s.origin}}")
    except (OSError, subprocess.CalledProcessError):  # such as a shim with no Python behind it
        return {}
    return {module: Path(origin).resolve().parent for module, origin in found.items()}


def find_lender(environment: Path) -> Path | None:
    """The Python that holds the machine's stack: the first with torch, or else with Triton."""
    record = environment / LENDER_RECORD
    earlier = [Path(record.read_text())] if record.exists() else []
    on_path = [Path(folder, "python3").absolute() for folder in os.get_exec_path()]
    with_triton = None
    for found in dict.fromkeys([Path(sys.executable), *filter(Path.is_file, on_path), *earlier]):
        # An environment that is active stands for the one that it borrowed from.
        python = earlier[0] if earlier and found.parent == environment / "bin" else found
        stack = stack_of(python)
        if "torch" in stack:
            return python
        with_triton = with_triton or (python if stack else None)
    return with_triton


def borrow(lender: Path, environment: Path) -> None:
    is_site = "p in [*site.getsitepackages(), site.getusersitepackages()]"
    folders = ask(lender, f"[p for p in sys.path if {is_site}]")
    # addsitedir, so that an editable torch or Triton is found too.
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in folders]
    packages = Path(ask(environment / "bin" / "python", "sysconfig.get_path('purelib')"))
    (packages / "stack_under_test.pth").write_text("".join(lines))
    (environment / LENDER_RECORD).write_text(str(lender))


def create(environment: Path, lender: Path | None, own_stack: bool) -> None:
    python = environment / "bin" / "python"
    if not python.exists():
        subprocess.run([lender or sys.executable, "-m", "venv", environment], check=True)
    if lender and lender.parent != python.parent and "torch" not in stack_of(python):
        borrow(lender, environment)
    pip: list[str | Path] = [python, "-m", "pip"]
    if "torch" not in (borrowed := stack_of(python)):
        subprocess.run([*pip, "install", FALLBACK_TORCH], check=True)
        if not borrowed.items() <= stack_of(python).items():  # torch's Triton hides the machine's
            subprocess.run([*pip, "uninstall", "--yes", "triton"], check=True)
    # The project does not require torch, so pip never looks at what torch pins.
    extras = "" if own_stack or "triton" in stack_of(python) else "[triton]"
    subprocess.run([*pip, "install", "-e", f"{CHECKOUT}{extras}"], check=True)


def require_stack_of(lender: Path, environment: Path) -> None:
    imported = stack_of(environment / "bin" / "python")
    for module, own in stack_of(lender).items():
        if imported.get(module) != own:
            sys.exit(
                f"ERROR: this machine's {module} is {own}, but {environment} would import "
                f"{imported.get(module, 'none')}. Delete {environment} and run this again, or "
                "name another folder with --env."
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", type=Path, default=CHECKOUT / ".venv", help="default: .venv")
    parser.add_argument("--own-stack", action="store_true", help="install no torch and no Triton")
    # As a module, since a borrowed script would start the lender's Python.
    parser.add_argument("module", help="run as `python -m`: infercts, pytest, pip")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    environment = options.env.absolute()
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("ERROR: infercts needs Python 3.10 or later")

    lender = find_lender(environment)
    if options.own_stack and not (lender and "torch" in stack_of(lender)):
        sys.exit("ERROR: no python3 on the PATH has torch, so there is no stack to test")
    installed_from, project = environment / "pyproject.installed", CHECKOUT / "pyproject.toml"
    if not installed_from.exists() or installed_from.read_bytes() != project.read_bytes():
        try:
            create(environment, lender, options.own_stack)
        except subprocess.CalledProcessError as failure:
            sys.exit(f"ERROR: set-up failed at: {' '.join(map(str, failure.cmd))}")
        installed_from.write_bytes(project.read_bytes())
    if lender and (options.own_stack or (environment / LENDER_RECORD).exists()):
        require_stack_of(lender, environment)
    python = environment / "bin" / "python"
    os.environ["PATH"] = f"{python.parent}{os.pathsep}{os.environ.get('PATH', '')}"
    os.execv(python, [str(python), "-m", options.module, *options.arguments])


if __name__ == "__main__":
    main()
