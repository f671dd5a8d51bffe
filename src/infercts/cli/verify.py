"""`infercts verify`."""

from pathlib import Path
from typing import Annotated

import typer

from infercts.provenance import KIT, suite_identity
from infercts.results import verify as checks
from infercts.results.must_pass import read_pin
from infercts.results.reading import find_results, read_result
from infercts.results.text import card_of, claim_line, one_line
from infercts.results.verdict import judged
from infercts.targets import all_targets


def verify(
    folder: Annotated[Path, typer.Argument(help="A result's folder, or a folder of those.")],
) -> None:
    """Check a result that someone handed in, and print its verdict.

    Exits 0 if it is intact, whatever the verdict, and 1 if it is not.
    """
    intact = [_verify_one(file) for file in find_results(folder)]
    raise typer.Exit(0 if all(intact) else 1)


def _verify_one(file: Path) -> bool:
    result = read_result(file)
    faults = {
        "file digests": [*checks.file_faults(file)],
        "unmodified suite": [*checks.suite_faults(result.suite, suite_identity(KIT))],
        "must-pass coverage": [*checks.coverage_faults(result, read_pin(KIT), all_targets())],
        "verdict from the cases": [*checks.verdict_faults(result)],
    }
    print(one_line(f"{file}: {card_of(result)}, backend {result.stack.backend}"))
    for check, found in faults.items():
        print(one_line(f"FAILED {check}: {'; '.join(found)}" if found else f"ok {check}"))
    if any(faults.values()):
        print("NOT INTACT, so its verdict does not stand.")
        return False
    for claim in judged(result).claims:
        print(one_line("; ".join([claim_line(claim), *claim.reasons])))
    print(f"Intact. Verdict: {result.verdict.value}")
    return True
