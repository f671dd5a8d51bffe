"""Puts into words what a log shows to have gone wrong."""

from infercts.cli.breakdown import KIND_NAMES, in_mib
from infercts.memory.launch import is_host_buffer
from infercts.memory.logs.records import Failure, Load
from infercts.memory.logs.shortfall import Room, runtime_on
from infercts.memory.units import GIB, MIB


def outgrew_host(load: Load, failed: Failure) -> bool:
    """As against one buffer of the load that was refused."""
    is_unsized = failed.kind in ("process", "prompt cache")
    return is_host_buffer(failed.buffer) and (is_unsized or load.oom_after_load)


def outcome(load: Load) -> str:
    """Of a load in which no allocation failed."""
    if load.outcome == "error":
        return f"the load failed for another reason ({load.error or 'see its last lines'})"
    if load.outcome == "incomplete":
        return (
            "it ends in mid-load, as when it is cut or the kernel kills the server for lack of "
            "RAM, which `dmesg` would show"
        )
    if load.later_error:
        return f"something else went wrong after the load ({load.later_error})"
    return "the model loaded"


def _is_untimed(load: Load) -> bool:
    """As in the kernel's log, or the last lines of a long one."""
    return not (load.oom_after_load or load.buffers or load.model.file or load.model.architecture)


def headline(load: Load, failed: Failure, limit: float | None = None) -> str:
    when = "after the load" if load.oom_after_load else "during the load"
    if _is_untimed(load):
        when = "at a point that the log does not show"
    if failed.cause == "oom kill":
        held = f", when it held {in_mib(failed.limit_mib * MIB)}" if failed.limit_mib else ""
        cause = f"it ran out of RAM, and the kernel killed the server{held}"
        return f"Out of memory on the host {when}: {cause}."
    if failed.cause == "sigkill":
        return (
            f"The server was killed {when}, most likely by the kernel because the host ran out of "
            "RAM. `dmesg` or `journalctl -k` would confirm it."
        )
    if limit or failed.cause == "buffer limit":
        size = f" ({limit / GIB:.3g} GiB here)" if limit else ""
        verb = "is over" if failed.cause == "buffer limit" else "was refused, and is probably over"
        return (
            f"Too large for one buffer on {failed.buffer}: {_buffer(failed)} {verb} the driver's "
            f"limit on one buffer{size}. More free memory would not help."
        )
    place = "the host" if outgrew_host(load, failed) else failed.buffer
    if failed.cause == "working set":
        place = place if place == "Metal" else f"Metal ({place})"
        cause = "its buffers are more than macOS lets the GPU keep in memory"
    elif failed.kind == "prompt cache":
        cause = "RAM for the prompt cache was refused"
    elif failed.kind == "process":
        cause = "an allocation in RAM was refused"
    elif failed.kind == "scratch":
        cause = "the runtime's scratch pool could not grow"
    else:
        place += f" {when}" * load.oom_after_load
        return f"Out of memory on {place}: {_buffer(failed)} was refused."
    return f"Out of memory on {place} {when}: {cause}."


def _buffer(failed: Failure) -> str:
    size = "" if failed.mib is None else f", of {failed.mib:.2f} MiB,"
    return f"the {failed.context} context's {KIND_NAMES.get(failed.kind, failed.kind)} buffer{size}"


def host_advice(load: Load) -> list[str]:
    if load.oom_after_load or _is_untimed(load):
        return [
            "While it serves, llama-server fills RAM with a prompt cache (8,192 MiB by default) "
            "and, for recurrent or sliding-window models, with 32 checkpoints a slot.",
            "Limit them, for example with --cache-ram 1024 --ctx-checkpoints 4.",
        ]
    return [
        "The weights and caches on the host did not fit. Let llama-server map the weights "
        "(--load-mode mmap, without --mlock), put more layers on the card, or shorten the context."
    ]


def shortfall(failed: Failure, room: Room) -> list[str]:
    lines = [] if room.allocated is None else [f"Buffers before it took {in_mib(room.allocated)}."]
    if failed.cause == "working set":
        if room.capacity is not None:
            lines.append(f"The GPU's working set is {in_mib(room.capacity)}.")
        return [*lines, "`sudo sysctl iogpu.wired_limit_mb=N` raises it, if RAM is left over."]
    if failed.mib is None:
        lines.append("The log does not say how much more it wanted.")
        if room.capacity and room.allocated and room.allocated < room.capacity / 2:
            free = in_mib(room.capacity)
            lines.append(f"With {free} free at the start, another process has probably taken some.")
        return lines
    owner = "host" if is_host_buffer(failed.buffer) else "card"
    stated = room.capacity if room.is_certain else room.claimed
    if stated is not None and room.allocated is not None:
        for_buffers = stated - runtime_on(failed.buffer)
        short = room.allocated + failed.mib * MIB - for_buffers
        verdict = f"so that one was short by {in_mib(short)}"
        if room.claimed:
            verdict = "which is enough, so another process must have held some"
        return [
            *lines,
            f"The {owner} has room for about {in_mib(for_buffers)} of buffers, {verdict}.",
        ]
    hint = "give --ram" if owner == "host" else "give --vram or --card, or rerun with -lv 4"
    unknown = f"The log does not show how much was free then: {hint}."
    if room.is_certain:
        unknown = "The log does not show the buffers before it."
    return [*lines, f"That buffer was short by at most {in_mib(failed.mib * MIB)}. {unknown}"]
