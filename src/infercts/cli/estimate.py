"""`infercts estimate`."""

from collections.abc import Sequence

from infercts.cli.arguments import (
    MODEL_HELP,
    add_card_options,
    add_host_options,
    chosen_cards,
    parser_for,
    split_at_flags,
)
from infercts.cli.breakdown import print_json, say, warn
from infercts.cli.config_report import report_config
from infercts.cli.launch_report import launch_as_json, launch_described
from infercts.memory.configs.command import Command, read_command, shell_words
from infercts.memory.configs.files import read_config
from infercts.memory.startup import Machine, start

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
        return report_config(config, machine, options.json)
    started = start(options.model, command, machine)
    warn(started.warnings)
    if options.json:
        print_json(launch_as_json(started, machine))
    else:
        say(*launch_described(started, machine))
    return 0


def _command(words: list[str]) -> Command:
    """The flags alone, or a whole command, which may have been pasted as one quoted word."""
    words = shell_words(words[0]) if len(words) == 1 and " " in words[0] else words
    is_whole = words and not words[0].startswith("-")
    return (read_command(words) if is_whole else None) or Command(words)
