"""The entry point. The memory commands start without Typer, whose import outlasts their work."""

import gc
import os
import sys
from importlib import import_module

from infercts.errors import InputError

MEMORY_COMMANDS = {
    "estimate": "Show what a llama-server launch allocates.",
    "plan": "Print llama-server commands that fit a card.",
    "explain": "Say why a launch ran out of memory, and what cures it.",
    "ingest": "Turn a llama.cpp log into a fixture.",
    "record": "Launch llama-server, and keep its log as a fixture.",
}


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
        sys.exit(import_module("infercts.cli.kit").BAD_USAGE)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
