"""`infercts ingest`."""

from collections.abc import Sequence
from pathlib import Path

from infercts.cli.arguments import parser_for
from infercts.cli.breakdown import print_json, say, warn
from infercts.memory.logs.fixtures import as_yaml, write_new
from infercts.memory.logs.reader import read_log


def run(arguments: Sequence[str]) -> int:
    parser = parser_for("ingest", "LOG [--source TEXT] [--out FILE | --json]")
    parser.add_argument("log", metavar="LOG", type=Path, help="a log, or - for standard input")
    parser.add_argument("--source", metavar="TEXT", help="where the log came from, for the fixture")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--out", metavar="FILE", type=Path, help="a new file; default: print it")
    output.add_argument("--json", action="store_true", help="print the loads as JSON")
    options = parser.parse_args(arguments)
    fixture = read_log(options.log)
    fixture.provenance.source = options.source
    warn(
        f"{options.log}: load {number} is truncated: it ends before its compute buffers"
        for number, load in enumerate(fixture.loads, 1)
        if load.outcome == "incomplete"
    )
    if options.json:
        print_json(fixture.loads)
    elif options.out:
        write_new(options.out, as_yaml(fixture).encode())
        say(f"Wrote {options.out}")
    else:
        print(as_yaml(fixture), end="")
    return 0
