"""`infercts report`."""

import hashlib
from pathlib import Path
from typing import Annotated

import typer

from infercts.results.files import REPORT, write_sums, write_whole
from infercts.results.reading import find_results, read_result, read_sums


def report(
    folder: Annotated[Path, typer.Argument(help="A result's folder, or a folder of those.")],
) -> None:
    """Write report.html afresh from result.json."""
    from infercts.results.report import as_html  # Jinja would slow every command's start

    for file in find_results(folder):
        page, sums = as_html(read_result(file)).encode(), read_sums(file.parent)
        write_whole(file.with_name(REPORT), page)
        if sums:  # the other files keep their digests, so `verify` still sees changes to them
            write_sums(file.parent, sums | {REPORT: hashlib.sha256(page).hexdigest()})
        print(f"Wrote {file.with_name(REPORT)}")
