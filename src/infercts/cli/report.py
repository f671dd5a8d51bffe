"""`infercts report`."""

import hashlib
from pathlib import Path
from typing import Annotated

import typer

from infercts.results.archives import archive_stem, unpacked
from infercts.results.files import REPORT, RESULT, write_sums, write_whole
from infercts.results.reading import find_results, read_result, read_sums


def report(
    path: Annotated[
        Path, typer.Argument(help="A result, its folder, a folder of those, or an archive.")
    ],
) -> None:
    """Write report.html afresh from result.json.

    The page of an archive, or of a result with another name, is written beside it under that name.
    """
    from infercts.results.report import as_html  # Jinja would slow every command's start

    with unpacked(path) as root:
        files = find_results(root)
        for file in files:
            page, sums = as_html(read_result(file)).encode(), None
            if stem := archive_stem(path):
                folders = file.parent.relative_to(root).parts if files[1:] else ()
                names = dict.fromkeys([stem, *folders, REPORT])
                destination = path.with_name(".".join(names))
            elif file.name != RESULT:
                destination = file.with_name(f"{file.stem}.{REPORT}")
            else:
                destination, sums = file.with_name(REPORT), read_sums(file.parent)
            write_whole(destination, page)
            if sums:  # the other files keep their digests, so `verify` still sees changes to them
                write_sums(file.parent, sums | {REPORT: hashlib.sha256(page).hexdigest()})
            print(f"Wrote {destination}")
