"""One launch as `infercts estimate` shows it: its buffers, what --fit chose, and what is left."""

import shlex
from collections.abc import Mapping
from typing import Any

from infercts.cli.breakdown import KIND_NAMES, as_json, in_mib, table, totals
from infercts.memory.caveats import assumptions, unverified
from infercts.memory.planning.cards import Card
from infercts.memory.startup import Machine, Started
from infercts.memory.units import MIB, mib
from infercts.memory.usage import HOST_NAME, Usage


def launch_as_json(started: Started, machine: Machine) -> dict[str, Any]:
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
        **room_as_json(Usage.of(started, {}), started.cards, machine, launch.integrated),
        "fit": chosen if started.is_fitted else None,
        "assumes": assumptions(launch, started.is_fitted),
        "unverified": unverified(started.files, launch),
        "notes": started.notes,
        "warnings": started.warnings,
    }


def launch_described(started: Started, machine: Machine) -> list[str]:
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
        *room_described(Usage.of(started, {}), started.cards, machine, launch.integrated),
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
        lines.append(f"  It misses its target, and tries to load anyway: {fitted.gave_up}.")
    return lines


def room_as_json(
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


def room_described(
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
        elif (short := -at_load[name]) > 0:
            card = cards.get(name)
            kept_back = card.reported - card.usable if card and card.reported else 0
            verdict = "May not fit" if short <= usage.margins[name] + kept_back else "Does not fit"
            lines.append(f"{verdict} {where}: it is short by {in_mib(short)}.")
        else:
            lines.append(
                f"Loads on {where}, but long use can overrun it by {in_mib(-spare)}: "
                "lower --cache-ram and --ctx-checkpoints."
            )
    return lines
