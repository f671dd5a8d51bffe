"""`infercts verify`."""

from pathlib import Path
from typing import Annotated

import typer

from infercts.cli import run_options as shared
from infercts.provenance import KIT, suite_identity
from infercts.results import requirements, summary
from infercts.results import verify as checks
from infercts.results.archives import shown_as, unpacked
from infercts.results.must_pass import read_pin
from infercts.results.reading import find_results, lost_results, read_result
from infercts.results.records import Result
from infercts.results.text import card_of, circumstances, one_line, printable
from infercts.results.verdict import FAILED, UNFINISHED
from infercts.targets import all_targets


def verify(
    path: Annotated[
        Path, typer.Argument(help="A result's folder, a folder of those, or an archive of either.")
    ],
    require: shared.Require = None,
) -> None:
    """Check a result that someone handed in, and print its verdict.

    Exits 0 if it is intact, whatever the verdict; 1 if it is not; 10 if --require is not met.
    """
    required = requirements.checked(require)
    with unpacked(path) as root:
        results = {file: read_result(file) for file in find_results(root)}
        statuses = [
            _verify_one(shown_as(file, root, path), file, result, required)
            for file, result in results.items()
        ]
        lost = sorted({*lost_results(root), *checks.absent_cards(results, root)})
        for folder in lost:
            print(one_line(f"NOT INTACT: {shown_as(folder, root, path)} has no result."))
    raise typer.Exit(FAILED if lost or FAILED in statuses else max(statuses))


def _verify_one(name: str, file: Path, result: Result, required: list[str]) -> int:
    faults = {
        "file digests": [*checks.file_faults(file)],
        "unmodified suite": [*checks.suite_faults(result, suite_identity(KIT))],
        "must-pass coverage": [*checks.coverage_faults(result, read_pin(KIT), all_targets())],
        "verdict from the cases": [*checks.verdict_faults(result)],
    }
    print(one_line(f"{name}: {card_of(result)}, backend {result.stack.backend}"))
    for check, found in faults.items():
        print(one_line(f"FAILED {check}: {'; '.join(found)}" if found else f"ok {check}"))
    if any(faults.values()):
        print("NOT INTACT, so its verdict does not stand.")
        return FAILED
    unmet = requirements.unmet(result, required)
    lines = [*circumstances(result), *result.reasons, *summary.standings(result)]
    for line in *lines, *summary.unmet_lines(unmet):
        print(printable(line.replace("\n", " ")))
    print(f"Intact. Verdict: {result.headline if result.verdict else 'none is claimed'}")
    return UNFINISHED if unmet else 0
