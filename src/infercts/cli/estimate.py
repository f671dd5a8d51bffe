"""`infercts estimate`."""

import os
from collections.abc import Sequence

from infercts.cli.arguments import MODEL_HELP, parse_with_flags, parser_for
from infercts.cli.breakdown import KIND_NAMES, as_json, print_json, say, table, totals, warn
from infercts.memory.caveats import assumptions, unverified
from infercts.memory.estimate import estimate
from infercts.memory.flags import read_flags
from infercts.memory.lookup import find_files, find_model
from infercts.memory.units import MIB


def run(arguments: Sequence[str]) -> int:
    parser = parser_for("estimate", "MODEL [--json] [-- LLAMA-SERVER FLAGS]")
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--json", action="store_true", help="print JSON")
    options, flags = parse_with_flags(parser, arguments)
    launch, warnings = read_flags(flags)
    if variables := sorted(name for name in os.environ if name.startswith("LLAMA_ARG_")):
        warnings.append(f"llama-server would also read {', '.join(variables)}; this does not")
    notes: list[str] = []
    model = find_model(options.model, notes).files.model
    files = find_files(model, launch, notes)
    found, doubts = estimate(files, launch), unverified(files, launch)
    warn(warnings)
    if options.json:
        remarks = {"assumes": assumptions(launch), "unverified": doubts, "notes": notes}
        print_json(as_json(found) | remarks | {"warnings": warnings})
        return 0
    rows = [
        (a.context, KIND_NAMES[a.kind], a.buffer, f"{a.size / MIB:.2f}") for a in found.allocations
    ]
    say(f"{model.header.file} ({model.shape.architecture})", f"Assumes {assumptions(launch)}.", "")
    say(*table([("context", "kind", "buffer", "MiB"), *rows], 3), "", *totals(found))
    say(*(f"Note: {note}" for note in notes), *(f"Unverified: {doubt}" for doubt in doubts))
    return 0
