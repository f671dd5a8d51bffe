"""The llama-server services of a Docker Compose file."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from infercts.errors import InputError
from infercts.memory.configs.command import (
    Command,
    Config,
    assignments,
    mount,
    read_command,
    shell_words,
)

_VARIABLE = re.compile(r"\$\$|\$(\w+)|\$\{(\w+)(?::?(?:-([^}]*)|\?[^}]*))?\}")


class _Volume(Struct):
    target: str
    source: str = ""


class _Service(Struct):
    image: str = ""
    entrypoint: str | list[str] | None = None
    command: str | list[str] | None = None
    environment: dict[str, str | None] | list[str] | None = None
    env_file: str | list[str] | None = None
    volumes: list[str | _Volume] | None = None


class _File(Struct):
    services: dict[str, _Service]


def read_compose(path: Path, fields: Mapping[str, Any]) -> Config:
    """Raises InputError or msgspec.ValidationError, neither of which names the file."""
    dot_env = path.with_name(".env")
    shell = (_env_file(dot_env) if dot_env.is_file() else {}) | dict(os.environ)
    commands: dict[str, Command | None] = {
        name: command
        for name, service in msgspec.convert(fields, _File).services.items()
        if (command := _command(service, shell, path.parent))
    }
    return Config(commands, lambda _: list(commands), "its services run at once")


def _env_file(path: Path) -> dict[str, str]:
    try:
        lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    except OSError as problem:
        raise InputError(f"{path}: {problem.strerror}") from None
    pairs = assignments([line.strip().removeprefix("export ") for line in lines])
    return {name: re.sub(r"\s+#.*", "", value).strip("\"'") for name, value in pairs.items()}


def _command(service: _Service, shell: Mapping[str, str], folder: Path) -> Command | None:
    def filled(text: str) -> str:
        def value(found: re.Match[str]) -> str:
            return "$" if found[0] == "$$" else shell.get(found[1] or found[2]) or found[3] or ""

        return _VARIABLE.sub(value, text)

    def words(given: str | list[str] | None) -> list[str]:
        return shell_words(filled(given)) if isinstance(given, str) else [*map(filled, given or ())]

    inner = read_command(words(service.entrypoint) + words(service.command), filled(service.image))
    if not inner:
        return None
    variables: dict[str, str] = {}
    given = service.environment or []
    for name in [service.env_file] if isinstance(service.env_file, str) else service.env_file or ():
        variables |= _env_file(folder / filled(name))
    if isinstance(given, dict):
        given = [name if value is None else f"{name}={value}" for name, value in given.items()]
    variables |= {name: shell[name] for name in given if name in shell} | assignments(words(given))
    mounts = {}
    for volume in service.volumes or ():
        text = volume if isinstance(volume, str) else f"{volume.source}:{volume.target}"
        for target, source in mount(filled(text)).items():
            mounts[target] = source if source.startswith("~") else str(folder / source)
    return Command(inner.flags, variables | inner.variables, mounts)
