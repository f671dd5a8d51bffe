"""One file to send in when infercts itself fails, on a machine that we may not have."""

import platform
from importlib import metadata
from pathlib import Path

import msgspec

from infercts.errors import InputError
from infercts.results.files import HARNESS_ERROR, write_whole
from infercts.results.privacy import anonymous, anonymous_text
from infercts.results.records import Result

_LIBRARIES = "torch", "triton", "rocm", "amd", "vllm", "aiter", "flashinfer", "pytest", "hypothesis"


def write_harness_error(traceback: str, result: Result, folder: Path | None) -> str:
    """Returns what to tell the user. `result` holds whatever is known of the run."""
    result = anonymous(result)
    installed = {(found.name or "", found.version) for found in metadata.distributions()}
    known = {
        "infercts": f"{result.suite.version} {result.suite.commit or ''}".strip(),
        "command": [result.command, *result.options],
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "libraries": sorted(
            f"{name} {version}"
            for name, version in installed
            if any(library in name.lower() for library in _LIBRARIES)
        ),
        "stacks": result.all_stacks,
    }
    about = msgspec.json.format(msgspec.json.encode(known), indent=1).decode()
    path = (folder or Path()) / HARNESS_ERROR
    said = "infercts itself failed, which says nothing about the card or the backend."
    try:
        write_whole(path, f"{about}\n\n{anonymous_text(traceback)}\n".encode())
    except InputError as problem:
        return f"{said}\n{traceback}\n{problem}"
    return f"{said} Please report it, and attach {path}, which names no user and no host."
