"""llama.cpp's INI files, in which each key is a flag: router presets, and `config.ini`."""

import re
from collections.abc import Mapping
from pathlib import Path

from infercts.errors import InputError
from infercts.memory.configs.variables import flag_of, opposite_of
from infercts.memory.flag_names import OPTIONS, SWITCHES
from infercts.memory.flag_settings import FIRST_SPELLING, MODELLED, ON_OFF, takes_value
from infercts.memory.units import MIB

_MAX_BYTES = 2 * MIB
_FLAGS = {name.lstrip("-"): name for name in sorted((*MODELLED, *OPTIONS, *SWITCHES))}
_NO_FLAGS = ("version", "load-on-startup", "stop-timeout", "dedup-cache-models")
KEYS = (*_FLAGS, *_NO_FLAGS)
UNNAMED = "default"  # the section of the keys that come before any heading

# Each flag's words under its first spelling, so that a later layer replaces it however it is spelt.
Layer = dict[str, list[str]]


def read_sections(path: Path) -> dict[str, dict[str, str]]:
    import configparser  # only here, since few commands read such a file

    parser = configparser.RawConfigParser(delimiters=("=",), strict=False)
    parser.optionxform = str  # type: ignore[assignment, method-assign]
    lines = [f"[0 {UNNAMED}]"]
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {_MAX_BYTES // MIB} MiB")
        for number, line in enumerate(data.decode("utf-8-sig").splitlines(), 1):
            # A comment may start anywhere, and a heading that is repeated starts its section anew.
            line = re.split("[;#]", line)[0].strip()
            if line and not re.fullmatch(r"\[[^]]+\]|[A-Za-z_][\w.-]*\s*=.*", line):
                raise ValueError(f"line {number} is neither `[name]` nor `key = value`")
            lines.append(re.sub(r"^\[", f"[{number} ", line))
        parser.read_file(lines)
    except OSError as problem:
        raise InputError(f"{path}: {problem.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path}: it is not UTF-8 text, which llama-server needs") from None
    except ValueError as problem:
        raise InputError(f"{path}: {problem}") from None
    return {name.partition(" ")[2].strip(): dict(parser[name]) for name in parser.sections()}


def unknown_keys(section: Mapping[str, str]) -> list[str]:
    return [key for key in section if key not in KEYS and not flag_of(key)]


def layer_of(section: Mapping[str, str]) -> Layer:
    layer = {}
    for key, value in section.items():
        if not (flag := _FLAGS.get(key) or flag_of(key)):
            continue
        words = [flag, value] if takes_value(flag) else [flag]
        if not takes_value(flag) and ON_OFF.get(value) == "off":
            words = [opposite] if (opposite := opposite_of(flag)) else []
        layer[option_of(flag)] = words
    return layer


def option_of(flag: str) -> str:
    """One name for all of a flag's spellings, and for its opposite."""
    pair = (flag, opposite_of(flag) or flag)
    return min(FIRST_SPELLING.get(name, name) for name in pair)


def words_of(layer: Layer) -> list[str]:
    return [word for words in layer.values() for word in words]
