"""What the memory commands' command lines share."""

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence

from infercts.cli.start import MEMORY_COMMANDS
from infercts.memory.planning.cards import CARDS, Card, card_named
from infercts.memory.units import GIB

MODEL_HELP = "a GGUF (any of its shards), or a catalog id"


def parser_for(command: str, usage: str) -> ArgumentParser:
    return ArgumentParser(
        prog=f"infercts {command}",
        usage=f"%(prog)s {usage}",
        description=MEMORY_COMMANDS[command],
        allow_abbrev=False,
    )


def parse_with_flags(parser: ArgumentParser, words: Sequence[str]) -> tuple[Namespace, list[str]]:
    """Our own arguments, and llama-server's after `--`."""
    end = words.index("--") if "--" in words else len(words)
    options, strays = parser.parse_known_intermixed_args(words[:end])
    if strays:
        parser.error(f"unknown argument {strays[0]}; llama-server's flags go after `--`")
    flags = list(words[end + 1 :])
    is_whole_command = flags and re.search(r"(^|[/\\])llama-server(\.exe)?$", flags[0])
    return options, flags[1:] if is_whole_command else flags


def gibibytes(text: str) -> float:
    """In bytes."""
    try:
        size = float(re.sub(r"(?i) ?g(i?b)?$", "", text)) * GIB
    except ValueError:
        size = math.nan
    if not 0 <= size < math.inf:
        raise ArgumentTypeError(f"expected GiB such as 24 or 15.9, not {text!r}")
    return size


def add_card_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--vram", type=gibibytes, metavar="GIB", help="memory that the card has free"
    )
    parser.add_argument("--card", metavar="NAME", help=f"one of {', '.join(CARDS)}")


def chosen_card(options: Namespace) -> Card | None:
    named = card_named(options.card) if options.card else None
    if options.vram is None:
        return named
    kind = named or Card("a CUDA card", 0)
    return Card(kind.name, options.vram, kind.device, kind.unified)
