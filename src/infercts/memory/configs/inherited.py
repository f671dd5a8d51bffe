"""The flags that llama-server takes before its command line's: from config.ini, then variables."""

import os
from collections.abc import Mapping
from pathlib import Path

from infercts.errors import InputError
from infercts.memory.configs.command import Command
from infercts.memory.configs.ini import UNNAMED, layer_of, read_sections, words_of
from infercts.memory.configs.variables import flags_from
from infercts.memory.flag_settings import bears_on_memory
from infercts.memory.flags import split_flags, value_of

SYSTEM_CONFIG = Path(os.environ.get("PROGRAMDATA", "/etc")) / "llama.cpp" / "config.ini"


def config_files(environment: Mapping[str, str]) -> list[Path]:
    """A later one overrides an earlier one."""
    home = environment.get("HOME") and f"{environment['HOME']}/.config"
    own = environment.get("XDG_CONFIG_HOME") or environment.get("APPDATA") or home
    return [SYSTEM_CONFIG, *([Path(own) / "llama.cpp" / "config.ini"] if own else [])]


def inherited_flags(
    files: list[Path], environment: Mapping[str, str], warnings: list[str]
) -> dict[str, list[str]]:
    """Those that bear on memory, from each source that has any, in the server's order."""
    sources = {}
    for path in filter(os.path.isfile, files):
        sections = read_sections(path)
        layers = (layer_of(sections.get(name, {})) for name in ("*", UNNAMED))
        sources[str(path)] = [word for layer in layers for word in words_of(layer)]
    sources |= flags_from(environment, warnings)
    kept = {}
    for source, words in sources.items():
        try:
            flags = [flag for flag in split_flags(words) if bears_on_memory(flag.name)]
            for flag in (flag for flag in flags if flag.setting):
                value_of(flag)  # so that a bad value is reported with its source
        except InputError as problem:
            raise InputError(f"{source}: {problem}") from None
        if flags:
            kept[source] = [word for flag in flags for word in flag.words]
    return kept


def inherited_by(command: Command, warnings: list[str]) -> dict[str, list[str]]:
    """A container sees this machine's files only where they are mounted."""
    environment, mounts = command.environment, command.mounts
    files = [
        Path(command.local(str(path)))
        for path in config_files(environment)
        if mounts is None or any(map(path.is_relative_to, mounts))
    ]
    return inherited_flags(files, environment, warnings)
