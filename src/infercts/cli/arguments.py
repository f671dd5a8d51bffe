"""What the memory commands' command lines share."""

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence

from msgspec.structs import replace

from infercts.cli import MEMORY_COMMANDS
from infercts.errors import InputError
from infercts.memory.launch import MAX_DEVICES
from infercts.memory.planning.cards import CARD_NAMES, Card, card_named, numbered
from infercts.memory.units import GIB, MIB

MODEL_HELP = "a GGUF (any of its shards), a downloaded OWNER/NAME[:QUANT], or a catalog id"


def parser_for(command: str, usage: str) -> ArgumentParser:
    return ArgumentParser(
        prog=f"infercts {command}",
        usage=f"%(prog)s {usage}",
        description=MEMORY_COMMANDS[command],
        allow_abbrev=False,
    )


def split_at_flags(parser: ArgumentParser, words: Sequence[str]) -> tuple[Namespace, list[str]]:
    """Our own arguments, and the words after `--`."""
    end = words.index("--") if "--" in words else len(words)
    options, strays = parser.parse_known_intermixed_args(words[:end])
    if strays:
        parser.error(f"unknown argument {strays[0]}; llama-server's flags go after `--`")
    return options, list(words[end + 1 :])


def parse_with_flags(parser: ArgumentParser, words: Sequence[str]) -> tuple[Namespace, list[str]]:
    """Our own arguments, and llama-server's after `--`."""
    options, flags = split_at_flags(parser, words)
    is_whole_command = flags and re.search(r"(^|[/\\])llama-server(\.exe)?$", flags[0])
    return options, flags[1:] if is_whole_command else flags


def gibibytes(text: str) -> float:
    """In bytes."""
    unit = MIB if re.search(r"(?i)m(i?b)?$", text) else GIB
    try:
        size = float(re.sub(r"(?i) ?[gm](i?b)?$", "", text)) * unit
    except ValueError:
        size = math.nan
    if not 0 <= size < 2**60:
        raise ArgumentTypeError(f"expected GiB such as 24 or 15.9, or 7495MiB, not {text!r}")
    return size


def add_card_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--vram",
        type=lambda text: [gibibytes(part) for part in text.split(",")],
        action="extend",
        metavar="GIB",
        help="memory that the card has free; for several cards, as in 24,16",
    )
    parser.add_argument(
        "--card",
        type=lambda text: text.split(","),
        action="extend",
        metavar="NAME",
        help=f"one of {', '.join(CARD_NAMES)}; for several, as in rtx4090,rtx3060 or 8xh100",
    )


def add_host_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--ram", type=gibibytes, metavar="GIB", help="memory that the host has free"
    )
    parser.add_argument(
        "--unified", action="store_true", help="the card and the host share one pool of memory"
    )


def chosen_cards(options: Namespace) -> list[Card]:
    """In the order given. One name serves for several sizes, and one size for several names."""
    cards, sizes = [], options.vram or []
    for name in options.card or ():
        repeated = re.fullmatch(r"\s*([1-9]\d?) ?[x*] ?(.+)", name)
        cards += [card_named(repeated[2])] * int(repeated[1]) if repeated else [card_named(name)]
    if sizes:
        cards = cards or [Card("a CUDA card", 0)]
        count = max(len(cards), len(sizes))
        if {len(cards), len(sizes)} - {1, count}:
            raise InputError(f"--card names {len(cards)} cards, and --vram has {len(sizes)} sizes")
        cards = [
            replace(cards[n % len(cards)], usable=sizes[n % len(sizes)], reported=None)
            for n in range(count)
        ]
    if len(cards) > MAX_DEVICES:
        raise InputError(f"{len(cards)} cards are given, and llama-server takes {MAX_DEVICES}")
    if cards and getattr(options, "unified", False):
        cards[0] = replace(cards[0], unified=True)
    return numbered(cards)


def chosen_card(options: Namespace) -> Card | None:
    cards = chosen_cards(options)
    if len(cards) > 1:
        raise InputError(f"{len(cards)} cards are given: name only the one that ran out of memory")
    return cards[0] if cards else None
