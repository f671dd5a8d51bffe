"""`infercts history`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from infercts.errors import InputError
from infercts.results.files import write_whole
from infercts.results.text import one_line


def history(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A folder with results, at any depth.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page.")] = Path("history.html"),
) -> None:
    """Show many nights' results on one page.

    It has the verdicts by night and card, the cases that come and go, and the times and error
    margins that drift. A result that cannot be read is named and left out.
    """
    # NumPy and Jinja would slow every command's start.
    from infercts.results.history.page import GENERATOR, History
    from infercts.results.history.runs import read_runs

    if out.exists() and not _begins_with(out, GENERATOR):
        raise InputError(f"{out}: it exists and is no history page, so choose another --out")
    found = read_runs(folder)
    for problem in found.left_out:
        print(one_line(f"Left out: {problem}"), file=sys.stderr)
    page = History(found)
    write_whole(out, page.as_html().encode(errors="backslashreplace"))
    print(*page.summary(), one_line(f"Wrote {out}"), sep="\n")


def _begins_with(path: Path, text: str) -> bool:
    """Or is empty, as a temporary file is."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            start = file.read(1000)
    except OSError as problem:
        raise InputError(f"{path}: {problem.strerror}") from None
    return not start or text.encode() in start
