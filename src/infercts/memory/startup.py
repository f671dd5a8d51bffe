"""Follows llama-server's start, from its command to the launch that it loads on a machine."""

import re
import shlex
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from infercts.errors import InputError
from infercts.memory.configs.command import Command
from infercts.memory.configs.inherited import inherited_by
from infercts.memory.configs.preset import router_settings
from infercts.memory.estimate import Files, estimate, settled
from infercts.memory.fit import Fitted, fit
from infercts.memory.flags import read_flags
from infercts.memory.launch import Launch, backend_of
from infercts.memory.lookup import find_files, find_model, with_local_files
from infercts.memory.planning.cards import Card, numbered
from infercts.memory.refusals import check_split_mode, refused_flags

_VISIBLE = {
    "HIP_VISIBLE_DEVICES": "ROCm",
    "ROCR_VISIBLE_DEVICES": "ROCm",
    "GGML_VK_VISIBLE_DEVICES": "Vulkan",
    "CUDA_VISIBLE_DEVICES": "CUDA",
}


class Machine(Struct, frozen=True):
    """As much of it as the user has said."""

    cards: Sequence[Card] = ()
    ram: float | None = None
    unified: bool = False


class Started(Struct, frozen=True):
    files: Files
    fitted: Fitted
    is_fitted: bool  # False where --fit is off, or the free memory is unknown
    cards: dict[str, Card]  # by the server's name for each
    outside_names: dict[str, str]  # the machine's name for each, which a variable may renumber
    notes: list[str]
    warnings: list[str]


def start(name: str | None, command: Command, machine: Machine) -> Started:
    """`name` stands in for the model that the command names."""
    notes: list[str] = []
    warnings: list[str] = []
    inherited = inherited_by(command, warnings)
    notes += [f"{source} adds {shlex.join(words)}" for source, words in inherited.items()]
    words = [word for flags in (*inherited.values(), command.flags) for word in flags]
    visible = None
    if chosen := _chosen_gpus(command):
        variable, gpus = chosen
        if machine.cards and len(gpus) != len(machine.cards) and not all(map(str.isdecimal, gpus)):
            warnings.append(f"{variable} has UUIDs, which cannot be matched to the cards given")
            machine = replace(machine, cards=())
        visible = _visible(variable, gpus, machine.cards)
    if visible == {}:
        words = ["-dev", "none", *words]
    launch, flag_warnings = read_flags(words, list(visible or (c.device for c in machine.cards)))
    warnings += refused_flags(words) + flag_warnings

    launch = with_local_files(name, launch, command, notes, warnings)
    model = find_model(str(launch.model_file), notes, launch.shards).files.model
    files = find_files(model, launch, notes)
    check_split_mode(model.shape, launch)
    if name and router_settings(command.flags):
        warnings.append("a server with a model is no router: leave MODEL out to price its models")
    if launch.prompt_cache_mib < 0:
        warnings.append("--cache-ram -1 sets no limit: one context's worth of prompts is priced")

    cards = _cards_of(launch, visible or {}, machine.cards)
    is_shared = any(cards[device].unified for device in launch.devices if device in cards)
    launch = replace(launch, integrated=is_shared or (machine.unified and not cards))
    free = [replace(cards[d], device=d).free_to_server for d in launch.devices if d in cards]
    if len(free) < len(launch.devices):
        if machine.cards:
            unknown = ", ".join(device for device in launch.devices if device not in cards)
            warnings.append(f"no card is given for {unknown}: name one for each device")
        free = []
    elif len(free) > 1 and not launch.split and any(free):
        launch = replace(launch, split=tuple(free))
    elif not launch.devices and machine.ram is not None:
        free = [machine.ram]
    if launch.fit and not free and (not launch.context or not launch.fit.pinned_by):
        notes.append("give --card or --vram to see what --fit changes where this does not fit")
    if free and launch.fit:
        fitted = fit(files, launch, launch.fit, free)
    else:
        fitted = Fitted(settled(files, launch), estimate(files, launch), [])
    outside = {device: card.device for device, card in cards.items()} or visible or {}
    return Started(files, fitted, bool(free and launch.fit), cards, outside, notes, warnings)


def _chosen_gpus(command: Command) -> tuple[str, list[str]] | None:
    """Where the command picks its GPUs by a variable: its name, and their numbers or UUIDs."""
    variable = next((name for name in _VISIBLE if name in command.variables), None)
    if not variable or command.variables[variable] == "all":
        return None
    chosen = re.findall(r"[^,\s\"']+", command.variables[variable])
    return variable, [gpu for gpu in chosen if gpu != "-1"]


def _visible(variable: str, chosen: list[str], cards: Sequence[Card]) -> dict[str, str]:
    """The server's name for each, and the machine's. UUIDs are taken in the cards' order."""
    if not cards:
        backend = _VISIBLE[variable]
        return {f"{backend}{n}": backend * gpu.isdecimal() + gpu for n, gpu in enumerate(chosen)}
    picked = []
    for index, gpu in enumerate(chosen):
        if (number := int(gpu[:9]) if gpu.isdecimal() else index) >= len(cards):
            raise InputError(f"{variable} names GPU {gpu}, which is beyond the cards given")
        picked.append(cards[number])
    return {seen.device: card.device for seen, card in zip(numbered(picked), picked, strict=True)}


def _cards_of(launch: Launch, visible: dict[str, str], cards: Sequence[Card]) -> dict[str, Card]:
    """By name. If -dev has other names, as for another backend, by number or else by order."""
    by_name = {card.device: card for card in cards}
    if visible and cards:
        by_name = {seen: by_name[own] for seen, own in visible.items()}
    if set(launch.devices) <= by_name.keys():
        return by_name
    known = list(by_name.values())
    backends = {backend_of(device) for device in launch.devices}
    by_number = {f"{backend}{n}": card for backend in backends for n, card in enumerate(known)}
    if len(backends) == 1 and set(launch.devices) <= by_number.keys():
        return by_number
    if len(launch.devices) == len(known):
        return dict(zip(launch.devices, known, strict=True))
    return by_name
