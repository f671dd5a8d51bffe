"""How llama-server's buffers on the card compare with the estimate. It changes no verdict."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

LOGS = "allocator_logs"  # the folder of a result that keeps the launches' logs and fixtures


class ComparedBuffer(Struct, kw_only=True):
    kind: str
    buffer: str
    logged_mib: float
    estimated_mib: float
    agrees: bool


class ServerLaunch(Struct, kw_only=True, omit_defaults=True):
    name: str
    outcome: Literal["agrees", "differs", "failed", "not on this card"]
    reason: str | None = None  # why it does not count
    build: int | None = None
    buffers: list[ComparedBuffer] = []  # those on the card


class CardMemory(Struct, kw_only=True):
    tested: bool
    summary: str
    launches: list[ServerLaunch] = []
    files: list[Annotated[str, Meta(pattern=r"^\w[\w.-]*\Z")]] = []  # in the folder of logs


def not_tested(why: str) -> CardMemory:
    return CardMemory(tested=False, summary=f"The card's memory use was not tested: {why}.")


def summed_up(launches: list[ServerLaunch], trouble: str | None, files: list[str]) -> CardMemory:
    """`trouble` is whatever kept the launches from all being tried."""
    if counted := [launch for launch in launches if launch.buffers]:
        agreeing = sum(launch.outcome == "agrees" for launch in counted)
        summary = (
            f"The card's memory use (advisory): {agreeing} of {len(launches)} launches of "
            f"llama-server agree with the estimate{f', and then {trouble}' if trouble else ''}."
        )
    else:
        reasons = [trouble, *(launch.reason for launch in launches), "nothing was launched"]
        summary = not_tested(next(filter(None, reasons))).summary
    return CardMemory(tested=bool(counted), summary=summary, launches=launches, files=files)


def lines(memory: CardMemory | None) -> Iterator[str]:
    if memory:
        yield memory.summary
    for launch in memory.launches if memory and memory.tested else ():
        if launch.reason:
            yield f"  {launch.name}: {launch.reason}"
        for it in (buffer for buffer in launch.buffers if not buffer.agrees):
            sizes = f"{it.logged_mib:.2f} MiB logged, {it.estimated_mib:.2f} estimated"
            yield f"  {launch.name}: the {it.kind} buffer on {it.buffer} differs: {sizes}"


def kept_logs(memory: CardMemory | None, folder: Path) -> dict[str, bytes]:
    """The files that a result in `folder` names, as far as they are there."""
    kept = {}
    for name in memory.files if memory else ():
        with suppress(OSError):
            if not (path := folder / LOGS / name).is_symlink():
                kept[name] = path.read_bytes()
    return kept
