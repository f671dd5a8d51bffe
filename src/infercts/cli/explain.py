"""`infercts explain`."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from infercts.cli.arguments import (
    MODEL_HELP,
    add_card_options,
    chosen_card,
    parse_with_flags,
    parser_for,
)
from infercts.cli.breakdown import KIND_NAMES, command, in_mib, say, warn
from infercts.errors import InputError
from infercts.memory.caveats import unverified
from infercts.memory.estimate import Detail, Estimate, estimate
from infercts.memory.flags import as_server_reads, read_flags, split_flags
from infercts.memory.launch import Launch, is_host_buffer
from infercts.memory.logs.compare import on_logged_devices
from infercts.memory.logs.reader import read_loads
from infercts.memory.logs.records import Failure, Load
from infercts.memory.logs.shortfall import Room, logged_capacity, logged_flags, price_on, room_of
from infercts.memory.lookup import find_files, find_model
from infercts.memory.overhead import IDLE_RUNTIME
from infercts.memory.planning.cures import Change, cures
from infercts.memory.units import MIB

_CURES_SHOWN = 3


def run(arguments: Sequence[str]) -> int:
    parser = parser_for("explain", "LOG [MODEL] [--vram GIB | --card NAME] [-- LLAMA-SERVER FLAGS]")
    parser.add_argument("log", metavar="LOG", type=Path, help="a log, or - for standard input")
    parser.add_argument("model", metavar="MODEL", nargs="?", help=MODEL_HELP)
    add_card_options(parser)
    options, flags = parse_with_flags(parser, arguments)
    if flags and not options.model:
        parser.error("the launch's flags need its MODEL too")
    card = chosen_card(options)
    _, loads = read_loads(options.log)
    if not loads:
        raise InputError(
            f"{options.log}: it shows no llama.cpp load, and no allocation that failed"
        )
    load = next((load for load in reversed(loads) if load.failed), loads[-1])
    if not load.failed:
        say(f"No allocation failed in {options.log}: {_outcome(load)}.")
        return 0
    say(_what_failed(load, load.failed))
    if len(loads) > 1:
        say(f"That is load {loads.index(load) + 1} of the log's {len(loads)}.")
    given = card.usable if card else None
    if options.model:
        _with_model(load, load.failed, options.model, flags, given)
    else:
        say(*_shortfall(load.failed, room_of(load, load.failed, None, given)))
        say("", "For flags that fit, add the model: infercts explain LOG MODEL -- FLAGS")
    return 0


def _outcome(load: Load) -> str:
    if load.outcome == "error":
        return f"the load failed for another reason ({load.error or 'see its last lines'})"
    if load.outcome == "incomplete":
        return (
            "it ends in mid-load, as when it is cut or the kernel kills the server for lack of RAM"
        )
    return "the model loaded"


def _what_failed(load: Load, failed: Failure) -> str:
    if failed.mib is None:
        when = "after the model had loaded" if load.oom_after_load else "during the load"
        return (
            f"Out of memory on {failed.buffer} {when}: the runtime's scratch pool could not grow."
        )
    what = f"the {failed.context} context's {KIND_NAMES[failed.kind]} buffer"
    return f"Out of memory on {failed.buffer}: {what}, of {failed.mib:.2f} MiB, was refused."


def _shortfall(failed: Failure, room: Room) -> list[str]:
    lines = [] if room.allocated is None else [f"Buffers before it took {in_mib(room.allocated)}."]
    if failed.mib is None:
        return [*lines, "The log does not say how much more it wanted."]
    if room.is_certain and room.capacity is not None and room.allocated is not None:
        for_buffers = room.capacity - IDLE_RUNTIME
        short = room.allocated + failed.mib * MIB - for_buffers
        verdict = f"so that one was short by {in_mib(short)}"
        if short <= 0:
            verdict = "which is enough, so another process must have held some"
        return [*lines, f"The card has room for about {in_mib(for_buffers)} of buffers, {verdict}."]
    hint = "" if is_host_buffer(failed.buffer) else ": give --vram or --card, or rerun with -lv 4"
    unknown = f"The log does not show how much was free then{hint}."
    if room.is_certain:
        unknown = "The log does not show the buffers before it."
    return [*lines, f"That buffer was short by at most {in_mib(failed.mib * MIB)}. {unknown}"]


def _with_model(
    load: Load, failed: Failure, name: str, flags: list[str], given: float | None
) -> None:
    notes: list[str] = []
    profile = find_model(name, notes)
    if not flags:
        flags = _beside_model(logged_flags(load), profile.model_file)
        notes.append("no flags were given, so they are taken from the log, as far as it shows them")
    launch, warnings = read_flags(flags)
    files = find_files(profile.files.model, launch, notes)
    words = [
        w
        for flag in as_server_reads(flags)
        if flag.name not in ("-m", "--model")
        for w in flag.words
    ]
    words = Change("", ("--fit", "off")).applied(words)

    def price(changed: Sequence[str], detail: Detail) -> Estimate:
        launch = _where_it_ran(read_flags(changed)[0], load)
        return estimate(files if launch.draft_file else replace(files, draft=None), launch, detail)

    whole = price(words, "exact")
    room = room_of(load, failed, whole, given)
    warn(warnings + _mismatch(failed, whole))
    say(*_shortfall(failed, room))
    needed = price_on(whole, failed.buffer)
    say(f"The whole launch needs {in_mib(needed)} there, runtime and margin included.")
    if room.capacity is None:
        say(
            "",
            "For flags that fit, give the card's free memory with --vram, or name it with --card.",
        )
        return
    # It did fail, so a cure must need less than it did, whatever the figures say.
    capacity = min(room.capacity, needed - max(MIB, whole.margin[failed.buffer]))
    at_most = "" if room.is_certain else "at most "
    say(f"It is short by {at_most}{in_mib(needed - capacity)} in all.")
    limits = {d: logged_capacity(load, d) or whole.price_on(d) for d in whole.runtime}
    limits[failed.buffer] = capacity

    def fits(found: Estimate) -> bool:
        return all(price_on(found, buffer) <= limit for buffer, limit in limits.items())

    found = list(islice(cures(files, words, price, fits), _CURES_SHOWN))
    say(
        "",
        "Changes that fit, cheapest first:"
        if found
        else "No change of flags fits: try a smaller quant.",
    )
    for number, cure in enumerate(found, 1):
        changes = ", ".join(_described(change, words) for change in cure.changes)
        costs = "; ".join(dict.fromkeys(change.cost for change in cure.changes))
        needs = in_mib(price_on(cure.estimate, failed.buffer))
        say(f"{number}. {changes}: needs {needs} (costs: {costs})")
        say(f"   {command(profile.model_file, cure.words)}")
    doubts = unverified(files, _where_it_ran(launch, load))
    say(*(f"Note: {note}" for note in notes), *(f"Unverified: {doubt}" for doubt in doubts))


def _where_it_ran(launch: Launch, load: Load) -> Launch:
    """A quiet log that fails on the host names no device, so the flags stand."""
    is_silent = not load.buffers and load.failed and is_host_buffer(load.failed.buffer)
    return launch if is_silent else on_logged_devices(launch, load)


def _beside_model(flags: list[str], model_file: str) -> list[str]:
    """A log keeps no folders, so its other files are looked for beside the model."""
    words = []
    for flag in split_flags(flags):
        is_file = flag.setting in ("draft_file", "projector_file")
        beside = Path(model_file).parent / flag.values[0] if is_file else None
        words += [flag.name, str(beside)] if beside and beside.exists() else flag.words
    return words


def _mismatch(failed: Failure, whole: Estimate) -> list[str]:
    sizes = [
        a.size / MIB
        for a in whole.allocations
        if (a.kind, a.buffer) == (failed.kind, failed.buffer)
    ]
    if failed.mib is None or any(abs(size - failed.mib) <= 1 + 0.05 * failed.mib for size in sizes):
        return []
    return [
        "this model and these flags give no such buffer: were they the log's, on a similar build?"
    ]


def _described(change: Change, words: Sequence[str]) -> str:
    dropped = [flag.name for flag in split_flags(words) if flag.setting in change.removes]
    return " ".join(change.adds) or f"drop {' and '.join(dropped)}"
