"""Reads a file that lists several models, whichever kind it is."""

from pathlib import Path

import msgspec

from infercts.errors import InputError
from infercts.memory.configs.command import Command, Config
from infercts.memory.configs.inherited import inherited_by
from infercts.memory.configs.preset import read_preset, router_settings

_MAX_MODELS = 256
_PRESET, _YAML = (".ini", ".conf", ".cfg"), (".yaml", ".yml")


def read_config(name: str | None, command: Command) -> Config | None:
    """None unless `name` is such a file, or there is no `name` and the command starts a router."""
    suffix = Path(name or "").suffix.lower()
    if name and suffix in _YAML:
        if command.flags:
            raise InputError(f"{name} holds each model's whole command, so it takes no flags")
        config = _from_yaml(Path(name))
    elif not name or suffix in _PRESET:
        inherited = [word for words in inherited_by(command, []).values() for word in words]
        settings = router_settings([*inherited, *command.flags])
        if not name and "--models-preset" in settings:
            name = command.local(settings["--models-preset"])
        if not name and "--models-dir" not in settings:
            return None
        config = read_preset(Path(name) if name else None, command, settings)
    else:
        return None
    source = name or "--models-dir"
    if not any(config.commands.values()):
        raise InputError(f"{source}: it has no model that llama-server serves")
    if len(config.commands) > _MAX_MODELS:
        raise InputError(f"{source}: it has more models than the limit of {_MAX_MODELS}")
    return config


def _from_yaml(path: Path) -> Config:
    # Only here, since they are slow to import.
    from infercts.memory.configs.compose import read_compose
    from infercts.memory.configs.swap import read_swap
    from infercts.yaml_files import read_foreign_yaml

    fields = read_foreign_yaml(path)
    if not fields.keys() & {"models", "services"}:
        raise InputError(f"{path}: it has neither llama-swap's `models` nor Compose's `services`")
    try:
        return (read_compose if "services" in fields else read_swap)(path, fields)
    except (InputError, msgspec.ValidationError) as problem:
        raise InputError(f"{path}: {problem}") from None
