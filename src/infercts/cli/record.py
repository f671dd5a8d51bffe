"""`infercts record`."""

import itertools
import shutil
import signal
from collections.abc import Sequence
from pathlib import Path

from infercts.cli.arguments import parse_with_flags, parser_for
from infercts.cli.breakdown import KIND_NAMES, say, table, warn
from infercts.errors import InputError
from infercts.memory.caveats import unverified
from infercts.memory.estimate import Files, estimate
from infercts.memory.flags import read_flags
from infercts.memory.header import Header
from infercts.memory.launch import Launch
from infercts.memory.logs.compare import beside_estimate, on_logged_devices
from infercts.memory.logs.fixtures import header_stem
from infercts.memory.logs.recording import record
from infercts.memory.logs.records import Load
from infercts.memory.lookup import find_files, find_model
from infercts.memory.overhead import RECORDED_BUILD
from infercts.memory.server import server_flags

_DID_NOT_LOAD = 1
_LAST_LINES = 8


def run(arguments: Sequence[str]) -> int:
    parser = parser_for("record", "MODEL [--out FILE] [--server PATH] [-- LLAMA-SERVER FLAGS]")
    parser.add_argument("model", metavar="MODEL", type=Path, help="a GGUF")
    parser.add_argument(
        "--out", metavar="FILE", type=Path, help="a new file; default: MODEL-N.yaml"
    )
    parser.add_argument(
        "--server", metavar="PATH", default="llama-server", help="default: on the PATH"
    )
    parser.add_argument(
        "--timeout", metavar="SECONDS", type=float, default=600, help="default: 600"
    )
    options, given = parse_with_flags(parser, arguments)
    if not options.model.exists():
        raise InputError(f"{options.model}: no such file, and a real launch needs the real one")
    flags = server_flags(given)
    launch, warnings = read_flags(flags)
    profile = find_model(str(options.model), [])
    files = find_files(profile.files.model, launch, [])
    if not (server := shutil.which(options.server)):
        raise InputError(
            f"{options.server} was not found: install llama.cpp, or give --server PATH"
        )
    fixture_file, log = _destination(options.out, files.model.header)
    warn(warnings)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
    made = record(server, Path(profile.model_file), files, flags, fixture_file, options.timeout)
    load, in_time = made.load, made.in_time
    if load:
        say(f"Wrote {fixture_file}, with the log and the model's header beside it", "")
    if load and load.outcome == "loaded" and not load.failed:
        _compare(load, files, launch)
        return 0
    ending = (
        "gave no complete load" if in_time else f"was still loading after {options.timeout:g} s"
    )
    last = made.log[-4096:].splitlines()[-_LAST_LINES:]
    say(f"llama-server {ending}. The end of {log}:", *(f"  {line}" for line in last))
    if load and load.failed:
        say("It ran out of memory: `infercts explain` on that log and model gives flags that fit.")
    return _DID_NOT_LOAD


def _destination(out: Path | None, header: Header) -> tuple[Path, Path]:
    """The fixture and its log, neither of which exists yet."""
    if out and out.is_dir():
        folder, out = out, None
    else:
        folder = Path()
    if out and out.suffix not in (".yaml", ".yml"):
        raise InputError(f"--out {out} must be a folder, or end in .yaml")
    numbered = (folder / f"{header_stem(header.file)}-{n}.yaml" for n in itertools.count(1))
    for fixture in [out] if out else numbered:
        if not fixture.exists() and not fixture.with_suffix(".log").exists():
            return fixture, fixture.with_suffix(".log")
    raise InputError(f"{out} or its .log exists, and is left as it is: choose another --out")


def _compare(load: Load, files: Files, launch: Launch) -> None:
    launch = on_logged_devices(launch, load)
    rows = [
        (
            *(row.context, KIND_NAMES[row.kind], row.buffer),
            *(f"{row.logged:.2f}", f"{row.estimated:.2f}"),
            f"{round(row.estimated - row.logged, 2) + 0:+.2f}",
        )
        for row in beside_estimate(load, estimate(files, launch))
    ]
    say(*table([("context", "kind", "buffer", "logged", "estimated", "error, MiB"), *rows], 3))
    if load.build != RECORDED_BUILD:
        say(f"Note: compute buffers are modelled on b{RECORDED_BUILD}, and this is another build")
    say(*(f"Unverified: {doubt}" for doubt in unverified(files, launch)))
