"""Sets up an environment for this checkout, if there is none yet, and runs a command in it.

A torch that the machine already has is the stack under test: the environment borrows it, with
its Triton, and never replaces either. Only a machine with no torch gets one installed.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent
FALLBACK_TORCH = "torch==2.13.0"


def has_module(python: Path, module: str) -> bool:
    probe = f"import importlib.util as u, sys; sys.exit(u.find_spec({module!r}) is None)"
    return subprocess.run([python, "-c", probe], capture_output=True, check=False).returncode == 0


def ask(python: Path, expression: str) -> str:
    code = f"import site, sysconfig; print({expression})"
    return subprocess.check_output([python, "-c", code], text=True).strip()


def python_with_torch() -> Path | None:
    on_path = [Path(folder, "python3") for folder in os.get_exec_path()]
    candidates = [Path(sys.executable), *filter(Path.is_file, on_path)]
    return next((python for python in candidates if has_module(python, "torch")), None)


def create(environment: Path, own_stack: bool) -> None:
    python, lender = environment / "bin" / "python", python_with_torch()
    if own_stack and not lender:
        sys.exit("ERROR: no python3 on the PATH has torch, so there is no stack to test")
    if not python.exists():
        subprocess.run([lender or sys.executable, "-m", "venv", environment], check=True)
    if lender and not has_module(python, "torch"):
        folders = ask(lender, "*site.getsitepackages(), site.getusersitepackages(), sep='\\n'")
        # addsitedir, so that an editable torch or Triton is found too.
        lines = [f"import site; site.addsitedir({folder!r})\n" for folder in folders.splitlines()]
        packages = Path(ask(python, "sysconfig.get_path('purelib')"))
        (packages / "stack_under_test.pth").write_text("".join(lines))
    install: list[str | Path] = [python, "-m", "pip", "install"]
    if not has_module(python, "torch"):
        subprocess.run([*install, FALLBACK_TORCH], check=True)
    extras = "" if own_stack or has_module(python, "triton") else "[triton]"
    subprocess.run([*install, "-e", f"{CHECKOUT}{extras}"], check=True)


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

    installed_from, project = environment / "pyproject.installed", CHECKOUT / "pyproject.toml"
    if not installed_from.exists() or installed_from.read_bytes() != project.read_bytes():
        try:
            create(environment, options.own_stack)
        except subprocess.CalledProcessError as failure:
            sys.exit(f"ERROR: set-up failed at: {' '.join(map(str, failure.cmd))}")
        installed_from.write_bytes(project.read_bytes())
    python = environment / "bin" / "python"
    os.environ["PATH"] = f"{python.parent}{os.pathsep}{os.environ.get('PATH', '')}"
    os.execv(python, [str(python), "-m", options.module, *options.arguments])


if __name__ == "__main__":
    main()
