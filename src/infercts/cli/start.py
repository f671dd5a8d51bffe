"""The entry point."""

import errno
import gc
import os
import sys
from importlib import import_module

from infercts.cli import MEMORY_COMMANDS
from infercts.errors import InputError


def main() -> None:
    name, *arguments = sys.argv[1:] or [""]
    try:
        if name in MEMORY_COMMANDS:
            gc.set_threshold(1_000_000)  # graphs are many small objects, and hold no cycles
            status = import_module(f"infercts.cli.{name}").run(arguments)
            sys.stdout.flush()
            sys.exit(status)
        import_module("infercts.cli.app").app(prog_name="infercts")
    except InputError as problem:
        print(f"ERROR: {problem}", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as problem:
        if problem.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        print(
            f"ERROR: cannot write {problem.filename or 'the output'}: {problem.strerror}",
            file=sys.stderr,
        )
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
