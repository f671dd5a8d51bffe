"""`infercts explain`."""

from argparse import Namespace
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from infercts.cli.arguments import (
    MODEL_HELP,
    add_card_options,
    add_host_options,
    chosen_card,
    parse_with_flags,
    parser_for,
)
from infercts.cli.breakdown import command, in_mib, say, warn
from infercts.cli.failures import headline, host_advice, outcome, outgrew_host, shortfall
from infercts.errors import InputError
from infercts.memory.caveats import unverified
from infercts.memory.estimate import Detail, Estimate, estimate
from infercts.memory.flags import file_name, read_flags, split_flags
from infercts.memory.launch import Launch, is_host_buffer
from infercts.memory.logs.fixtures import header_stem
from infercts.memory.logs.goals import Goal, as_logged, under_limit, within_ram, within_room
from infercts.memory.logs.reader import read_loads
from infercts.memory.logs.records import Failure, Load
from infercts.memory.logs.relaunch import logged_flags, pinned_flags, where_it_ran
from infercts.memory.logs.shortfall import (
    buffer_limit,
    counterpart,
    is_metal,
    logged_capacity,
    price_on,
    room_of,
)
from infercts.memory.lookup import find_files, find_model
from infercts.memory.planning import cures
from infercts.memory.units import MIB

_CURES_SHOWN, _OTHERS_SHOWN = 3, 5
_USAGE = "LOG [MODEL] [--vram GIB | --card NAME] [--ram GIB] [--unified] [-- LLAMA-SERVER FLAGS]"


def run(arguments: Sequence[str]) -> int:
    parser = parser_for("explain", _USAGE)
    parser.add_argument("log", metavar="LOG", type=Path, help="a log, or - for standard input")
    parser.add_argument("model", metavar="MODEL", nargs="?", help=MODEL_HELP)
    add_card_options(parser)
    add_host_options(parser)
    options, flags = parse_with_flags(parser, arguments)
    if flags and not options.model:
        parser.error("the launch's flags need its MODEL too")
    card = chosen_card(options)
    options.unified |= bool(card and card.unified)
    _, loads = read_loads(options.log)
    if not loads:
        raise InputError(
            f"{options.log}: it shows no llama.cpp load, and no allocation that failed"
        )
    load = _chosen(loads, options.model)
    if not (failed := load.failed):
        say(f"No allocation failed in {options.log}: {outcome(load)}.", *_place(load, loads))
        return 0
    given = options.ram if is_host_buffer(failed.buffer) else card.usable if card else None
    if options.model:
        _Repair(load, failed, options, flags).explain(given, _place(load, loads))
        return 0
    room = room_of(load, failed, None, given)
    limit = buffer_limit(load, failed, room)
    say(headline(load, failed, limit), *_place(load, loads))
    if outgrew_host(load, failed):
        say(*host_advice(load))
    elif not limit and failed.cause != "buffer limit":
        say(*shortfall(failed, room))
    say("", "For flags that fit, add the model: infercts explain LOG MODEL -- FLAGS")
    return 0


def _chosen(loads: list[Load], model: str | None) -> Load:
    """The last of those that went worst, and if possible one of that model."""
    name = header_stem(file_name(model or "")).lower()

    def rank(load: Load) -> tuple[bool, ...]:
        is_named = header_stem(load.model.file or "?").lower() == name
        return bool(load.failed), _went_wrong(load), is_named

    return max(reversed(loads), key=rank)


def _went_wrong(load: Load) -> bool:
    return bool(load.failed or load.later_error) or load.outcome != "loaded"


def _place(chosen: Load, loads: list[Load]) -> list[str]:
    """Which of a log's loads that is, and the latest others that went wrong."""
    if len(loads) == 1:
        return []
    lines, others = [], []
    for number, load in enumerate(loads, 1):
        name = f" ({load.model.file})" if load.model.file else ""
        if load is chosen:
            lines.append(f"That is load {number} of the log's {len(loads)}{name}.")
        elif _went_wrong(load):
            what = headline(load, load.failed) if load.failed else f"{outcome(load)}."
            others.append(f"Load {number}{name} went wrong too: {what}")
    return lines + others[-_OTHERS_SHOWN:]


class _Repair:
    """Prices the launch that failed, and finds changes to its flags that mend it."""

    def __init__(self, load: Load, failed: Failure, options: Namespace, flags: list[str]) -> None:
        self._load, self._failed, self._options = load, failed, options
        self._notes: list[str] = []
        self._profile = profile = find_model(options.model, self._notes)
        if not flags:
            flags = _beside_model(logged_flags(load), profile.model_file)
            self._notes.append(
                "no flags were given, so they are taken from the log, as far as it shows them"
            )
        if profile.files.projector and Path(profile.projector_file or "?").exists():
            flags = ["--mmproj", str(profile.projector_file), *flags]  # which -hf would load
        self._words = pinned_flags(flags, load)
        self._launch = self._launch_of(self._words)
        self._files = find_files(profile.files.model, self._launch, self._notes)
        self._whole = self._price(self._words, "exact")
        warn(read_flags(self._words)[1] + _mismatch(load, failed, self._whole))

    def _launch_of(self, words: Sequence[str]) -> Launch:
        launch = where_it_ran(read_flags(words)[0], self._load)
        return replace(launch, integrated=self._options.unified)

    def _price(self, words: Sequence[str], detail: Detail) -> Estimate:
        launch, files = self._launch_of(words), self._files
        return estimate(files if launch.draft_file else replace(files, draft=None), launch, detail)

    def explain(self, given: float | None, place: list[str]) -> None:
        load, failed, whole = self._load, self._failed, self._whole
        room = room_of(load, failed, whole, given)
        limit = buffer_limit(load, failed, room)
        say(headline(load, failed, limit), *place)
        levers = list(
            cures.host_levers(self._launch, whole) if is_host_buffer(failed.buffer) else ()
        )
        goal: Goal | None
        if limit or failed.cause == "buffer limit":
            goal = under_limit(failed, whole, limit)
            change = limit and failed.kind == "model" and cures.tensors_to_host(self._files, limit)
            if change:  # no other flag makes a tensor smaller
                goal, levers = None, []
                self._show([cures.Cure([change], change.applied(self._words), whole)], None)
        elif outgrew_host(load, failed):
            is_shared = self._options.unified or any(map(is_metal, self._launch.devices))
            goal = within_ram(load, failed, whole, given, is_shared)
            say(*host_advice(load), _on_host(whole))
            if not goal:
                say("", "For flags that fit, give the host's free memory with --ram.")
        else:
            goal = within_room(load, failed, whole, room)
            needed = as_logged(load, failed, whole, room)(whole)
            say(*shortfall(failed, room))
            say(f"The whole launch needs {in_mib(needed)} there, runtime and margin included.")
            if goal:
                at_most = "" if room.is_certain else "at most "
                say(f"It is short by {at_most}{in_mib(needed - goal.most)} in all.")
            else:
                option = "--ram" if is_host_buffer(failed.buffer) else "--vram or --card"
                say("", f"For flags that fit, say how much memory is really free, with {option}.")
            if failed.buffer in self._launch.devices and len(self._launch.devices) > 1:
                levers.append(cures.rebalanced(self._files, self._launch, failed.buffer))
        if goal:
            self._show(self._cures(goal, levers, given), goal)
        say(*(f"Note: {note}" for note in self._notes))
        say(*(f"Unverified: {doubt}" for doubt in unverified(self._files, self._launch)))

    def _cures(
        self, goal: Goal, levers: list[cures.Lever], given: float | None
    ) -> list[cures.Cure]:
        """None of them may overfill another device, or the host."""
        whole, ram = self._whole, self._options.ram
        limits = {d: logged_capacity(self._load, d) or whole.price_on(d) for d in whole.runtime}
        if given is not None and self._failed.buffer in limits:
            limits[self._failed.buffer] = given
        if is_host_buffer(self._failed.buffer):  # the devices did take what was asked of them
            limits = {d: max(size, whole.price_on(d)) for d, size in limits.items()}

        def fits(found: Estimate) -> bool:
            fits_host = ram is None or found.host_price <= max(ram, whole.host_price)
            fits_devices = all(found.price_on(device) <= size for device, size in limits.items())
            return goal.is_met(found) and fits_devices and fits_host

        found = cures.cures(self._files, self._words, self._price, fits, levers, self._launch)
        return list(islice(found, _CURES_SHOWN))

    def _show(self, found: list[cures.Cure], goal: Goal | None) -> None:
        if not found:
            say("", "No change of flags fits: try a smaller quant.")
            return
        say("", "Changes that fit, cheapest first:")
        for number, cure in enumerate(found, 1):
            changes = ", ".join(_described(change, self._words) for change in cure.changes)
            costs = "; ".join(dict.fromkeys(change.cost for change in cure.changes))
            effect = "keeps the large tensors off the card"
            if goal:
                effect = f"{goal.subject} {in_mib(goal.measure(cure.estimate))}"
            say(f"{number}. {changes}: {effect} (costs: {costs})")
            say(f"   {command(self._profile.model_file, cure.words)}")


def _on_host(whole: Estimate) -> str:
    growth = whole.growth
    return (
        f"Beside any mapped weights, this launch takes {in_mib(price_on(whole, 'CPU'))} of RAM as "
        f"it loads, and then up to {in_mib(growth.prompt_cache)} of prompt cache and "
        f"{in_mib(growth.checkpoints)} of checkpoints."
    )


def _beside_model(flags: list[str], model_file: str) -> list[str]:
    """A log keeps no folders, so its other files are looked for beside the model."""
    words = []
    for flag in split_flags(flags):
        is_file = flag.setting in ("draft_file", "projector_file")
        beside = Path(model_file).parent / flag.values[0] if is_file else None
        words += [flag.name, str(beside)] if beside and beside.exists() else flag.words
    return words


def _mismatch(load: Load, failed: Failure, whole: Estimate) -> list[str]:
    if failed.mib is None or failed.kind == "scratch" or load.oom_after_load:
        return []
    own = counterpart(failed, whole)
    if own and abs(own.size / MIB - failed.mib) <= 1 + 0.05 * failed.mib:
        return []
    if own and failed.kind != "compute" and failed.cause == "buffer limit":  # it is one piece
        return []
    return [
        "this model and these flags give no such buffer: were they the log's, on a similar build?"
    ]


def _described(change: cures.Change, words: Sequence[str]) -> str:
    dropped = [flag.name for flag in split_flags(words) if flag.setting in change.removes]
    return " ".join(change.adds) or f"drop {' and '.join(dropped)}"
