"""A file of several models as `infercts estimate` shows it: each, then those loaded together."""

from collections.abc import Mapping
from functools import reduce

from infercts.cli.breakdown import in_mib, print_json, say, warn
from infercts.cli.launch_report import (
    launch_as_json,
    launch_described,
    room_as_json,
    room_described,
)
from infercts.errors import InputError
from infercts.memory.configs.command import Config
from infercts.memory.planning.cards import Card
from infercts.memory.startup import Machine, Started, start
from infercts.memory.units import mib
from infercts.memory.usage import Usage

_SOME_NOT_PRICED = 2


def report_config(config: Config, machine: Machine, in_json: bool) -> int:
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

    def known(names: list[str]) -> tuple[dict[str, Card], Machine]:
        """No room is promised to a set of which only a part is priced."""
        return (cards, machine) if priced.keys() >= set(names) else ({}, Machine())

    if in_json:
        sums = [
            {
                "models": names,
                "not_priced": [name for name in names if name not in priced],
                "device_mib": {device: mib(size) for device, size in usage.devices.items()},
                "host_mib": mib(usage.host),
                "host_peak_mib": mib(usage.host_peak),
                **room_as_json(usage, *known(names), is_pool),
            }
            for names, usage in together
        ]
        models = {name: launch_as_json(one, machine) for name, one in priced.items()}
        others = [name for name, command in config.commands.items() if not command]
        left_out = errors | dict.fromkeys(others, "another program serves it")
        print_json(
            {"models": models, "together": sums, "not_priced": left_out, "warnings": warnings}
        )
        return _SOME_NOT_PRICED * bool(errors)
    for name in config.commands:
        lines = [f"Not priced: {errors.get(name, 'another program serves it')}"]
        say(
            f"== {name}",
            *(launch_described(priced[name], machine) if name in priced else lines),
            "",
        )
    say(f"== Loaded together, at most: {config.rule}")
    for names, usage in together:
        say(" + ".join(name if name in priced else f"{name} (not priced)" for name in names))
        lines = [f"{device}: {in_mib(size)}" for device, size in sorted(usage.devices.items())]
        lines.append(
            f"Host: {in_mib(usage.host)} resident, and up to {in_mib(usage.host_peak)} in use"
        )
        say(*(f"  {line}" for line in lines + room_described(usage, *known(names), is_pool)))
    if any(len(names) > 1 for names, _ in together) and any(o.is_fitted for o in priced.values()):
        say("Note: each model is fitted to empty cards; one that loads beside others gets less")
    return _SOME_NOT_PRICED * bool(errors)


def _heaviest_sets(config: Config, priced: Mapping[str, Started]) -> list[tuple[list[str], Usage]]:
    """The worst case for each device, for the host, and for all of them at once."""
    usages = {name: Usage() for name in config.commands}
    usages |= {name: Usage.of(one, one.outside_names) for name, one in priced.items()}
    devices = sorted({device for usage in usages.values() for device in usage.devices})
    measures = [{name: usage.devices[d] for name, usage in usages.items()} for d in devices]
    measures.append({name: usage.host_peak for name, usage in usages.items()})
    measures.append({name: u.devices.total() + u.host_peak for name, u in usages.items()})
    sets = dict.fromkeys(frozenset(config.heaviest(sizes)) for sizes in measures)
    in_order = [[name for name in usages if name in names] for names in sets]
    return [(names, reduce(Usage.plus, (usages[name] for name in names))) for names in in_order]
