"""`infercts estimate`."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from infercts.cli.arguments import (
    MODEL_HELP,
    add_card_options,
    add_host_options,
    chosen_cards,
    parser_for,
    split_at_flags,
)
from infercts.cli.breakdown import (
    KIND_NAMES,
    as_json,
    in_mib,
    print_json,
    say,
    table,
    totals,
    warn,
)
from infercts.errors import InputError
from infercts.memory.caveats import assumptions, unverified
from infercts.memory.configs.command import Command, Config, read_command, shell_words
from infercts.memory.configs.files import read_config
from infercts.memory.planning.cards import Card
from infercts.memory.startup import Machine, Started, start
from infercts.memory.units import MIB, mib
from infercts.memory.usage import HOST_NAME, Usage

_SOME_NOT_PRICED = 2
_USAGE = """[MODEL | CONFIG] [--card NAME | --vram GIB] [--ram GIB] [--unified] [--json]
                         [-- LLAMA-SERVER FLAGS]"""


def run(arguments: Sequence[str]) -> int:
    parser = parser_for("estimate", _USAGE)
    parser.add_argument(
        "model",
        metavar="MODEL | CONFIG",
        nargs="?",
        help=f"{MODEL_HELP}; or a preset .ini, llama-swap or Compose file; default: from the flags",
    )
    add_card_options(parser)
    add_host_options(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    options, words = split_at_flags(parser, arguments)
    machine = Machine(chosen_cards(options), options.ram, options.unified)
    command = _command(words)
    if config := read_config(options.model, command):
        return _several(config, machine, options.json)
    started = start(options.model, command, machine)
    warn(started.warnings)
    if options.json:
        print_json(_as_json(started, machine))
    else:
        say(*_described(started, machine))
    return 0


def _command(words: list[str]) -> Command:
    """The flags alone, or a whole command, which may have been pasted as one quoted word."""
    words = shell_words(words[0]) if len(words) == 1 and " " in words[0] else words
    is_whole = words and not words[0].startswith("-")
    return (read_command(words) if is_whole else None) or Command(words)


def _as_json(started: Started, machine: Machine) -> dict[str, Any]:
    fitted, launch = started.fitted, started.fitted.launch
    chosen = {
        "ctx": launch.context,
        "n_gpu_layers": min(launch.offload.layers, started.files.model.shape.blocks + 1),
        "expert_blocks_on_host": _blocks_without_experts(started),
        "args": fitted.flags,
        "gave_up": fitted.gave_up,
    }
    return {
        **as_json(fitted.estimate),
        **_room_as_json(Usage.of(started, {}), started.cards, machine, launch.integrated),
        "fit": chosen if started.is_fitted else None,
        "assumes": assumptions(launch, started.is_fitted),
        "unverified": unverified(started.files, launch),
        "notes": started.notes,
        "warnings": started.warnings,
    }


def _described(started: Started, machine: Machine) -> list[str]:
    model, launch, found = started.files.model, started.fitted.launch, started.fitted.estimate
    rows = [
        (a.context, KIND_NAMES[a.kind], a.buffer, f"{a.size / MIB:.2f}") for a in found.allocations
    ]
    return [
        f"{model.header.file} ({model.shape.architecture})",
        f"Assumes {assumptions(launch, started.is_fitted)}.",
        *_fit_described(started),
        "",
        *table([("context", "kind", "buffer", "MiB"), *rows], 3),
        "",
        *totals(found),
        *_room_described(Usage.of(started, {}), started.cards, machine, launch.integrated),
        *(f"Note: {note}" for note in started.notes),
        *(f"Unverified: {doubt}" for doubt in unverified(started.files, launch)),
    ]


def _blocks_without_experts(started: Started) -> list[int]:
    launch = started.fitted.launch
    blocks = started.files.model.place(launch, launch.offload).blocks
    return [n for n, block in enumerate(blocks) if any("_exps" in w.name for w in block.on_host)]


def _fit_described(started: Started) -> list[str]:
    fitted, launch = started.fitted, started.fitted.launch
    if not started.is_fitted:
        return []
    layers = started.files.model.shape.blocks + 1
    parts = [f"a context of {launch.context:,} tokens"]
    if launch.devices:
        parts.append(f"{min(launch.offload.layers, layers)} of {layers} layers on the GPU")
    if blocks := _blocks_without_experts(started):
        parts.append(f"experts of {len(blocks)} blocks on the host")
    lines = [f"--fit {'will choose' if fitted.flags else 'changes nothing'}: {', '.join(parts)}."]
    if fitted.flags:
        lines.append(f"  As flags: {shlex.join(fitted.flags)}")
    if fitted.gave_up:
        lines.append(f"  It misses its target for free memory and loads anyway: {fitted.gave_up}.")
    return lines


def _room_as_json(
    usage: Usage, cards: Mapping[str, Card], machine: Machine, is_pool: bool
) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if is_pool:
        fields["pool_mib"] = mib(usage.on_pool(cards) + usage.host)
        fields["pool_peak_mib"] = mib(usage.on_pool(cards) + usage.host_peak)
    if at_peak := usage.spare(cards, machine.ram, peak=True):
        fields["spare_mib"] = {name: mib(size) for name, size in at_peak.items()}
        fields["loads"] = min(usage.spare(cards, machine.ram, peak=False).values()) >= 0
        fields["fits"] = min(at_peak.values()) >= 0
    return fields


def _room_described(
    usage: Usage, cards: Mapping[str, Card], machine: Machine, is_pool: bool
) -> list[str]:
    lines = []
    if is_pool:
        loaded, peak = (usage.on_pool(cards) + size for size in (usage.host, usage.host_peak))
        lines.append(f"One pool: {in_mib(loaded)} after the load, and up to {in_mib(peak)} in use")
    at_load = usage.spare(cards, machine.ram, peak=False)
    for name, spare in usage.spare(cards, machine.ram, peak=True).items():
        where = "the host" if name == HOST_NAME else f"{name} ({in_mib(cards[name].usable)})"
        if spare >= 0:
            lines.append(f"Fits {where}, with {in_mib(spare)} to spare.")
        elif at_load[name] < 0:
            lines.append(f"Does not fit {where}: it is short by {in_mib(-at_load[name])}.")
        else:
            lines.append(
                f"Loads on {where}, but long use can overrun it by {in_mib(-spare)}: "
                "lower --cache-ram and --ctx-checkpoints."
            )
    return lines


def _several(config: Config, machine: Machine, in_json: bool) -> int:
    """A model that cannot be priced does not keep the others from it."""
    priced: dict[str, Started] = {}
    errors: dict[str, str] = {}
    for name, command in config.commands.items():
        try:
            if command:
                priced[name] = start(None, command, machine)
        except InputError as problem:
            errors[name] = str(problem)
    if not priced:
        raise InputError("; ".join(f"{name}: {error}" for name, error in errors.items()))
    warnings = [f"{name}: {text}" for name, one in priced.items() for text in one.warnings]
    warnings += config.warnings + [f"{name} is not priced: {text}" for name, text in errors.items()]
    warn(warnings)
    cards = {card.device: card for card in machine.cards}
    is_pool = any(one.fitted.launch.integrated for one in priced.values())
    together = _heaviest_sets(config, priced)
    if in_json:
        sums = [
            {
                "models": names,
                "not_priced": [name for name in names if name not in priced],
                "device_mib": {device: mib(size) for device, size in usage.devices.items()},
                "host_mib": mib(usage.host),
                "host_peak_mib": mib(usage.host_peak),
                **_room_as_json(usage, cards, machine, is_pool),
            }
            for names, usage in together
        ]
        models = {name: _as_json(one, machine) for name, one in priced.items()}
        others = [name for name, command in config.commands.items() if not command]
        left_out = errors | dict.fromkeys(others, "another program serves it")
        print_json(
            {"models": models, "together": sums, "not_priced": left_out, "warnings": warnings}
        )
        return _SOME_NOT_PRICED * bool(errors)
    for name in config.commands:
        lines = [f"Not priced: {errors.get(name, 'another program serves it')}"]
        say(f"== {name}", *(_described(priced[name], machine) if name in priced else lines), "")
    say(f"== Loaded together, at most: {config.rule}")
    for names, usage in together:
        say(" + ".join(name if name in priced else f"{name} (not priced)" for name in names))
        lines = [f"{device}: {in_mib(size)}" for device, size in sorted(usage.devices.items())]
        lines.append(
            f"Host: {in_mib(usage.host)} resident, and up to {in_mib(usage.host_peak)} in use"
        )
        say(*(f"  {line}" for line in lines + _room_described(usage, cards, machine, is_pool)))
    if any(len(names) > 1 for names, _ in together) and any(o.is_fitted for o in priced.values()):
        say("Note: each model is fitted to empty cards; one that loads beside others gets less")
    return _SOME_NOT_PRICED * bool(errors)


def _heaviest_sets(config: Config, priced: Mapping[str, Started]) -> list[tuple[list[str], Usage]]:
    """The worst case for each device, for the host, and for all of them at once."""
    usages = {name: Usage(Counter()) for name in config.commands}
    usages |= {name: Usage.of(one, one.outside_names) for name, one in priced.items()}
    devices = sorted({device for usage in usages.values() for device in usage.devices})
    measures = [{name: usage.devices[d] for name, usage in usages.items()} for d in devices]
    measures.append({name: usage.host_peak for name, usage in usages.items()})
    measures.append({name: u.devices.total() + u.host_peak for name, u in usages.items()})
    sets = dict.fromkeys(frozenset(config.heaviest(sizes)) for sizes in measures)
    in_order = [[name for name in usages if name in names] for names in sets]
    return [(names, reduce(Usage.plus, (usages[name] for name in names))) for names in in_order]
