"""Reads a file that lists several models, whichever kind it is."""

import re
from collections.abc import Mapping
from pathlib import Path

import msgspec

from infercts.errors import InputError
from infercts.memory.configs.command import Command, Config
from infercts.memory.configs.inherited import inherited_by
from infercts.memory.configs.preset import names_a_model, read_preset, router_settings

_MAX_MODELS = 256
_PRESET, _YAML = (".ini", ".conf", ".cfg"), (".yaml", ".yml")


def read_config(name: str | None, command: Command) -> Config | None:
    """None unless `name` is such a file, or there is no `name` and the command starts a router."""
    suffix = Path(name or "").suffix.lower()
    if name and suffix in _YAML:
        if command.flags:
            raise InputError(f"{name} holds each model's whole command, so it takes no flags")
        config: Config | None = _with_routers(_from_yaml(Path(name)))
    else:
        config = _router(name, command) if not name or suffix in _PRESET else None
    source = name or "the router"
    if config and not any(config.commands.values()):
        raise InputError(f"{source}: it has no model that llama-server serves")
    if config and len(config.commands) > _MAX_MODELS:
        raise InputError(f"{source}: it has more models than the limit of {_MAX_MODELS}")
    return config


def _router(preset: str | None, command: Command) -> Config | None:
    sources = (*inherited_by(command, []).values(), command.flags)
    words = [word for flags in sources for word in flags]
    settings = router_settings(words)
    if not preset:
        if names_a_model(words) or not settings.keys() & {"--models-preset", "--models-dir"}:
            return None
        preset = command.local(settings.get("--models-preset", ""))
    return read_preset(Path(preset) if preset else None, command, settings)


def _may_be_router(command: Command) -> bool:
    """Without reading its flags, whose mistakes must not keep the other models from a price."""
    return any(
        re.match("--models-|LLAMA_ARG_MODELS_", w) for w in (*command.flags, *command.variables)
    )


def _with_routers(outer: Config) -> Config:
    """A service that is a router stands for its models, each named SERVICE/MODEL."""
    routers: dict[str, Config] = {}
    commands: dict[str, Command | None] = {}
    for name, command in outer.commands.items():
        if command and _may_be_router(command) and (router := _router(None, command)):
            routers[name] = router
            commands |= {f"{name}/{model}": own for model, own in router.commands.items()}
        else:
            commands[name] = command

    def heaviest(sizes: Mapping[str, float]) -> list[str]:
        parts = {name: [name] for name in outer.commands}
        for name, router in routers.items():
            own = {model: sizes[f"{name}/{model}"] for model in router.commands}
            parts[name] = [f"{name}/{model}" for model in router.heaviest(own)]
        totals = {name: sum(sizes[model] for model in part) for name, part in parts.items()}
        return [model for name in outer.heaviest(totals) for model in parts[name]]

    rule = ", and ".join(dict.fromkeys(config.rule for config in (outer, *routers.values())))
    warnings = [text for router in routers.values() for text in router.warnings]
    return Config(commands, heaviest, rule, warnings)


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
