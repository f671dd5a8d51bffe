"""`infercts plan`."""

import math
import shlex
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from infercts.cli.arguments import (
    MODEL_HELP,
    add_card_options,
    add_host_options,
    chosen_cards,
    parser_for,
)
from infercts.cli.breakdown import as_json, command, in_mib, print_json, say, totals, warn
from infercts.errors import InputError
from infercts.memory.caveats import unverified
from infercts.memory.configs.command import Command
from infercts.memory.configs.inherited import inherited_by
from infercts.memory.flags import read_flags
from infercts.memory.launch import ALL_LAYERS
from infercts.memory.lookup import find_files, find_model
from infercts.memory.planning.cards import Card, available_ram, detected_cards
from infercts.memory.planning.intents import Nearest, nearest, plan_intents, postures_or_no_head
from infercts.memory.planning.profile import Profile, Spill, flags_of, launch_of
from infercts.memory.planning.search import Plan, Planner, Room
from infercts.memory.refusals import refused_flags
from infercts.memory.units import GIB, mib

_NOTHING_FITS = 1
_INTENTS = ("quality", "balanced", "speed")
_CHAT_CHECKPOINTS = 2  # the server makes two near a prompt's end, and the next turn resumes there


def run(arguments: Sequence[str]) -> int:
    parser = parser_for("plan", "MODEL [--card NAME | --vram GIB] [--ram GIB] [--unified] [--json]")
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_card_options(parser)
    add_host_options(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(arguments)
    notes: list[str] = []
    profile = _with_inherited_flags(find_model(options.model, notes), notes)
    cards, ram = chosen_cards(options), options.ram
    if not cards:
        cards = [replace(c, unified=c.unified or options.unified) for c in detected_cards()]
        ram = available_ram() if ram is None else ram
    room = _room(cards, ram)
    if room.unified and options.ram is not None:
        notes.append("--ram adds nothing, since the card and the host share one pool")
    if (options.card or options.vram) and len({card.usable for card in cards}) > 1:
        notes.append("give the cards in the order of `llama-server --list-devices`")
    profile = replace(profile, devices=(cards[0].device,), present=len(cards), unified=room.unified)
    plans = plan_intents([], profile, [], postures_or_no_head, room)
    closest = (
        None if plans else nearest(postures_or_no_head(replace(profile, cache="q4_0"))[-1], room)
    )
    shown = [closest.profile] if closest else [plan.profile for plan in plans.values()]
    doubts = list(dict.fromkeys(d for one in shown for d in unverified(*launch_of(one, 1))))
    if options.json:
        result = {
            "card": ", ".join(card.name for card in cards),
            "vram_mib": mib(room.device),
            "cards": {card.device: mib(card.usable) for card in cards},
            "ram_mib": None if room.host == math.inf else mib(room.host),
            "unified": room.unified,
            "profiles": [_as_json(intent, plan, room, cards[0]) for intent, plan in plans.items()],
            "unverified": doubts,
            "notes": notes,
        }
        print_json(result | (_shortfall(closest, room) if closest else {}))
    else:
        say(f"{profile.model_file} on {_hardware(cards, room)}")
        say(*(_refusal(closest, room) if closest else _described(plans, room, cards[0])), "")
        say(*(f"Note: {note}" for note in notes), *(f"Unverified: {doubt}" for doubt in doubts))
    return 0 if plans else _NOTHING_FITS


def _with_inherited_flags(profile: Profile, notes: list[str]) -> Profile:
    """The commands will run with this shell's variables and this machine's config.ini."""
    warnings: list[str] = []
    sources = inherited_by(Command([]), warnings)
    words = [word for flags in sources.values() for word in flags]
    launch, flag_warnings = read_flags(words)
    if launch.repository:
        warnings.append(f"llama-server will load {launch.repository}, and not the model of -m")
    warn(warnings + refused_flags(words) + flag_warnings)
    notes += [
        f"{source} adds {shlex.join(flags)}, which counts unless a command overrides it"
        for source, flags in sources.items()
    ]
    own, added = profile.files, find_files(profile.files.model, launch, notes)
    files = replace(own, draft=own.draft or added.draft, projector=own.projector or added.projector)
    return replace(profile, files=files, inherited=tuple(words))


def _room(cards: Sequence[Card], ram: float | None) -> Room:
    if not cards:
        raise InputError("no GPU was detected, so name one with --card, or give --vram GIB")
    unified = any(card.unified for card in cards)
    if unified and len(cards) > 1:
        raise InputError(
            "a GPU that shares the host's memory is planned for alone; "
            "`infercts estimate` can price a launch that spans it and other cards"
        )
    ram = None if unified else ram
    return Room(
        device=sum(card.usable for card in cards),
        cards=tuple(cards) if len(cards) > 1 else (),
        unified=unified,
        host=math.inf if ram is None else ram,
        spills_layers=ram is not None,
        checkpoints=_CHAT_CHECKPOINTS,
    )


def _hardware(cards: Sequence[Card], room: Room) -> str:
    host = "shared with the host" if room.unified else "and as much RAM as it takes"
    if room.host < math.inf:
        host = f"and {in_mib(room.host)} of RAM"
    named = (f"{card.device} ({card.name})" if room.cards else card.name for card in cards)
    sized = (f"{name}: {in_mib(card.usable)}" for name, card in zip(named, cards, strict=True))
    return ", ".join([*sized, host])


def _command(plan: Plan, room: Room, card: Card) -> str:
    flags = flags_of(plan.profile, plan.decision.window, room.unified)
    return f"{card.variable} {command(plan.profile.model_file, flags)}".lstrip()


def _as_json(intent: str, plan: Plan, room: Room, card: Card) -> dict[str, Any]:
    profile, price = plan.profile, plan.estimate
    return {
        "key": intent,
        "command": _command(plan, room, card),
        "args": flags_of(profile, plan.decision.window, room.unified),
        "ctx": plan.decision.window,
        "cache_type": profile.usable_cache,
        "n_gpu_layers": profile.spill.gpu_layers,
        "n_cpu_moe": profile.spill.experts,
        "price_mib": mib(room.device_use(price)),
        "spare_mib": mib(_spare(plan, room)),
        **as_json(price),
    }


def _spare(plan: Plan, room: Room) -> float:
    return room.spare(plan.estimate) - plan.estimate.growth.total * room.unified


def _summary(profile: Profile, window: int) -> str:
    spill = profile.spill
    parts = [
        (True, f"{window:,} tokens, {profile.usable_cache} cache"),
        (profile.single_slot, "one slot"),
        (profile.prefill, "fast prompts"),
        (profile.mtp, "MTP"),
        (profile.present > 1, f"{len(profile.devices)} of {profile.present} cards"),
        (spill.experts, f"experts of {spill.experts} blocks on the host"),
        (spill.gpu_layers != ALL_LAYERS, f"only {spill.gpu_layers} layers on the GPU"),
    ]
    return ", ".join(text for applies, text in parts if applies)


def _described(plans: dict[str, Plan], room: Room, card: Card) -> list[str]:
    lines = []
    for intent in _INTENTS:
        if not (plan := plans.get(intent)):
            lines += ["", f"{intent.title()}: does not fit with a q8_0 cache"]
            continue
        profile, window = plan.profile, plan.decision.window
        spare = f"Spare: {in_mib(_spare(plan, room))}" + " on the fullest card" * bool(
            profile.split
        )
        shown = _command(plan, room, card)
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
    card = "each card" if closest.profile.split else "the card"
    places = (closest.device_short, card), (closest.host_short, "the host")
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
        sizes = [card.usable for card in room.cards] or [room.device]
        enough = ",".join(gib(size + closest.device_short) for size in sizes)
        advice.append(f"more GPU memory: --vram {enough}")
        roomy = Planner(replace(room, host=math.inf, spills_layers=True))
        whole = replace(
            closest.profile, spill=Spill(), devices=closest.profile.devices[:1], split=()
        )
        if spilled := roomy.search([whole], [closest.window], closest.window):
            needed = spilled.estimate.host_price
            advice.append(f"more of the model on the host, which is slow: --ram {gib(needed)}")
    weights = sum(
        a.size for a in price.allocations if a.kind == "model" and a.buffer in price.runtime
    )
    if 0 < (short := closest.device_short * len(price.runtime)) < weights * 0.6:
        advice.append(f"a quant that is {math.ceil(100 * short / weights)}% smaller")
    return [*advice, "a smaller model"]
