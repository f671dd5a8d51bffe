"""The models of a llama-server router: the sections of its preset file, and its models folder."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from infercts.errors import InputError, likely
from infercts.memory.configs import ini
from infercts.memory.configs.command import Command, Config
from infercts.memory.flag_names import ROUTER_OPTIONS
from infercts.memory.flags import split_flags

_MODELS_MAX = 4
_NAMES_A_MODEL = {"-m", "-hf", "-mu", "--model-url", "-dr", "--docker-repo"}
_DRAFTS = ("mtp-", "dspark-", "dflash-")


def router_settings(words: Sequence[str]) -> dict[str, str]:
    return {f.name: f.values[0] for f in split_flags(words) if f.name in ROUTER_OPTIONS}


def names_a_model(words: Sequence[str]) -> bool:
    return any(ini.option_of(flag.name) in _NAMES_A_MODEL for flag in split_flags(words))


def read_preset(path: Path | None, router: Command, settings: Mapping[str, str]) -> Config:
    """The router's own flags beat a model's section, which beats `[*]`."""
    sections = ini.read_sections(path) if path else {}
    for name, section in sections.items():
        for key in ini.unknown_keys(section):
            hint = likely(key, ini.KEYS)
            raise InputError(f"{path}: llama-server refuses the key {key!r} in [{name}]{hint}")
    router = replace(router, folder=path.parent if path else None)
    defaults = ini.layer_of(sections.pop("*", {}))
    own = {
        ini.option_of(flag.name): flag.words
        for flag in split_flags(router.flags)
        if not names_a_model(flag.words)
    }
    folder = settings.get("--models-dir")
    layers = _in_folder(Path(router.local(folder))) if folder else {}
    warnings = []
    for name, section in sections.items():
        layer = layers.get(name, {}) | ini.layer_of(section)
        if (defaults | layer).keys() & _NAMES_A_MODEL and (layer or name != ini.UNNAMED):
            layers[name] = layer
        elif name != ini.UNNAMED:  # then it names a model in the download cache
            layers[name] = layer | ({"-hf": ["-hf", name]} if "/" in name else {})
        elif layer:
            warnings.append("the keys before the first section apply to no model: put them in [*]")
    commands: dict[str, Command | None] = {
        name: replace(router, flags=ini.words_of(defaults | layer | own))
        for name, layer in layers.items()
    }
    if not re.fullmatch(r"-?\d{1,9}", limit := settings.get("--models-max", str(_MODELS_MAX))):
        raise InputError(f"--models-max {limit}: expected a whole number")
    most = int(limit) if int(limit) > 0 else len(commands)

    def heaviest(sizes: Mapping[str, float]) -> list[str]:
        return sorted(commands, key=lambda name: -sizes[name])[:most]

    rule = f"the router keeps up to {most} loaded at once (--models-max)"
    return Config(commands, heaviest, rule, warnings)


def _in_folder(folder: Path) -> dict[str, ini.Layer]:
    """Each GGUF is a model, and so is each subfolder, with its projector and its draft."""
    if not folder.is_dir():
        raise InputError(f"--models-dir {folder}: no such folder")
    layers: dict[str, ini.Layer] = {}
    for entry in sorted(folder.iterdir()):
        layer: ini.Layer = {}
        for file in sorted(entry.glob("*.gguf")) if entry.is_dir() else [entry]:
            flag = (
                "-mm" if "mmproj" in file.name else "-md" if file.name.startswith(_DRAFTS) else "-m"
            )
            if file.suffix == ".gguf":
                layer.setdefault(flag, [flag, str(file)])
        if "-m" in layer:
            layers[entry.name.removesuffix(".gguf")] = layer
    return layers
