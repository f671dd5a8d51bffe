"""`infercts plan`."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from infercts.cli.arguments import MODEL_HELP, add_card_options, chosen_card, gibibytes, parser_for
from infercts.cli.breakdown import as_json, command, in_mib, print_json, say, totals
from infercts.errors import InputError
from infercts.memory.caveats import unverified
from infercts.memory.flags import read_flags
from infercts.memory.launch import ALL_LAYERS
from infercts.memory.lookup import find_model
from infercts.memory.planning.cards import Card, available_ram, detected_card
from infercts.memory.planning.intents import Nearest, nearest, plan_intents, postures_or_no_head
from infercts.memory.planning.profile import Profile, Spill, flags_of
from infercts.memory.planning.search import SMALLEST_WINDOW, Plan, Planner, Room
from infercts.memory.units import GIB, mib

_NOTHING_FITS = 1
_INTENTS = ("quality", "balanced", "speed")


def run(arguments: Sequence[str]) -> int:
    parser = parser_for("plan", "MODEL [--vram GIB | --card NAME] [--ram GIB] [--unified] [--json]")
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_card_options(parser)
    parser.add_argument(
        "--ram", type=gibibytes, metavar="GIB", help="memory that the host has free"
    )
    parser.add_argument("--unified", action="store_true", help="the card and host share --vram")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(arguments)
    notes: list[str] = []
    profile = find_model(options.model, notes)
    card, ram = chosen_card(options), options.ram
    if not card:
        card, ram = detected_card(), available_ram() if ram is None else ram
    if not card:
        raise InputError("no GPU was detected, so name one with --card, or give --vram GIB")
    card = replace(card, unified=card.unified or options.unified)
    if card.unified and options.ram is not None:
        notes.append("--ram adds nothing, since the card and the host share one pool")
    ram = None if card.unified else ram
    room = Room(
        device=card.usable,
        unified=card.unified,
        host=math.inf if ram is None else ram,
        spills_layers=ram is not None,
    )
    profile = replace(profile, device=card.device)
    plans = plan_intents([], profile, [], postures_or_no_head, room)
    doubts = unverified(profile.files, read_flags(flags_of(profile, SMALLEST_WINDOW))[0])
    doubts += ["unified memory"] * card.unified
    closest = (
        None if plans else nearest(postures_or_no_head(replace(profile, cache="q4_0"))[-1], room)
    )
    if options.json:
        result = {
            "card": card.name,
            "vram_mib": mib(card.usable),
            "ram_mib": ram if ram is None else mib(ram),
            "unified": card.unified,
            "profiles": [_as_json(intent, plan, room) for intent, plan in plans.items()],
            "unverified": doubts,
            "notes": notes,
        }
        print_json(result | (_shortfall(closest, room) if closest else {}))
    else:
        say(f"{profile.model_file} on {_hardware(card, ram)}")
        say(*(_refusal(closest, room) if closest else _described(plans, room)), "")
        say(*(f"Note: {note}" for note in notes), *(f"Unverified: {doubt}" for doubt in doubts))
    return 0 if plans else _NOTHING_FITS


def _hardware(card: Card, ram: float | None) -> str:
    host = "shared with the host" if card.unified else "and as much RAM as it takes"
    if ram is not None:
        host = f"and {in_mib(ram)} of RAM"
    return f"{card.name}: {in_mib(card.usable)}, {host}"


def _as_json(intent: str, plan: Plan, room: Room) -> dict[str, Any]:
    profile = plan.profile
    flags = flags_of(profile, plan.decision.window, room.unified)
    return {
        "key": intent,
        "command": command(profile.model_file, flags),
        "args": flags,
        "ctx": plan.decision.window,
        "cache_type": profile.usable_cache,
        "n_gpu_layers": profile.spill.gpu_layers,
        "n_cpu_moe": profile.spill.experts,
        "price_mib": mib(room.device_use(plan.estimate)),
        **as_json(plan.estimate),
    }


def _summary(profile: Profile, window: int) -> str:
    spill = profile.spill
    parts = [
        (True, f"{window:,} tokens, {profile.usable_cache} cache"),
        (profile.single_slot, "one slot"),
        (profile.prefill, "fast prompts"),
        (profile.mtp, "MTP"),
        (spill.experts, f"experts of {spill.experts} blocks on the host"),
        (spill.gpu_layers != ALL_LAYERS, f"only {spill.gpu_layers} layers on the card"),
    ]
    return ", ".join(text for applies, text in parts if applies)


def _described(plans: dict[str, Plan], room: Room) -> list[str]:
    lines = []
    for intent in _INTENTS:
        if not (plan := plans.get(intent)):
            lines += ["", f"{intent.title()}: does not fit with a q8_0 cache"]
            continue
        profile, window = plan.profile, plan.decision.window
        spare = f"Spare: {in_mib(room.device - room.device_use(plan.estimate))}"
        shown = command(profile.model_file, flags_of(profile, window, room.unified))
        lines += ["", f"{intent.title()}: {_summary(profile, window)}"]
        lines += [f"  {line}" for line in (shown, *totals(plan.estimate), spare)]
    return lines


def _shortfall(closest: Nearest, room: Room) -> dict[str, Any]:
    return {
        "short_mib": mib(closest.device_short),
        "ram_short_mib": mib(closest.host_short),
        "help": _help(closest, room),
    }


def _refusal(closest: Nearest, room: Room) -> list[str]:
    places = (closest.device_short, "the card"), (closest.host_short, "the host")
    short = " and ".join(f"{in_mib(max(size, 2**20))} on {place}" for size, place in places if size)
    return [
        "",
        f"Nothing fits: the smallest launch is short by {short}.",
        f"  It has {_summary(closest.profile, closest.window)}.",
        *(f"  {line}" for line in totals(closest.estimate)),
        "What would help:",
        *(f"  - {advice}" for advice in _help(closest, room)),
    ]


def _help(closest: Nearest, room: Room) -> list[str]:
    def gib(size: float) -> str:
        return f"{math.ceil(size / GIB * 10) / 10:.1f}"

    price, advice = closest.estimate, []
    if closest.host_short:
        advice.append(f"more RAM: --ram {gib(price.host_price)}")
    if closest.device_short:
        advice.append(f"more memory on the card: --vram {gib(room.device_use(price))}")
        roomy = Planner(Room(device=room.device, unified=room.unified, spills_layers=True))
        whole = replace(closest.profile, spill=Spill())
        if spilled := roomy.search([whole], [closest.window], closest.window):
            needed = spilled.estimate.host_price
            advice.append(f"more of the model on the host, which is slow: --ram {gib(needed)}")
    weights = sum(
        a.size for a in price.allocations if a.kind == "model" and a.buffer in price.runtime
    )
    if 0 < closest.device_short < weights * 0.6:
        advice.append(f"a quant that is {math.ceil(100 * closest.device_short / weights)}% smaller")
    return [*advice, "a smaller model"]
