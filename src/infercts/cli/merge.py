"""`infercts merge`."""

from pathlib import Path
from typing import Annotated

import typer

from infercts.cli import run_options as shared
from infercts.cli.launch import Ending, show
from infercts.errors import InputError, OptionError
from infercts.results import requirements
from infercts.results.archives import shown_as, unpacked
from infercts.results.card_memory import kept_logs
from infercts.results.files import REPORT, RESULT, SUMS, write_result
from infercts.results.folder import Folder
from infercts.results.merging import merged
from infercts.results.privacy import anonymous
from infercts.results.reading import find_results, read_result
from infercts.results.records import Result
from infercts.results.verdict import exit_status
from infercts.results.verify import file_faults, verdict_faults


def merge(
    shards: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="The shards' folders, or a folder of those."),
    ],
    out: Annotated[Path, typer.Option(help="The merged result's folder.")],
    require: shared.Require = None,
) -> None:
    """Join the shards of a qualification, and give its verdict.

    Exits as `infercts qualify` does. A shard that is missing, repeated or of another run makes the
    verdict incomplete.
    """
    required = requirements.checked(require)
    logs: dict[str, bytes] = {}
    if not (found := [shard for path in shards for shard in _read(path, out, logs)]):
        raise InputError(f"there is no {RESULT} in {', '.join(map(str, shards))}")
    result = anonymous(merged(found, required))
    with Folder(out) as folder:
        folder.shelve()
        write_result(result, out, logs)
    notes = [f"Wrote {out / RESULT} and {out / REPORT}"]
    notes += [f"The earlier result is in {folder.shelf}"] * bool(folder.shelf)
    raise typer.Exit(show(Ending(result, exit_status(result), notes)))


def _read(path: Path, out: Path, logs: dict[str, bytes]) -> list[tuple[str, Result]]:
    """Nothing, for the folder of a job that was lost. The merge then names its shard."""
    found = []
    with unpacked(path) as root:
        is_empty = not root.is_file() and not any(root.rglob(RESULT))
        for file in [] if is_empty else find_results(root):
            result = read_result(file)
            if file.parent.resolve() == out.resolve():
                if not result.merged_shards:
                    raise OptionError(f"--out {out} holds {file}, so choose another folder")
                continue
            faults = [*file_faults(file, only=file.name)] if file.with_name(SUMS).exists() else []
            if faults := [*faults, *verdict_faults(result)]:
                raise InputError(f"{file}: it is damaged: {faults[0]}")
            logs |= kept_logs(result.card_memory, file.parent)
            found.append(
                (shown_as(file.parent if file.name == RESULT else file, root, path), result)
            )
    return found
