"""A llama-swap configuration: each model's command, and which models stay loaded together."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from infercts.errors import InputError
from infercts.memory.configs.command import Command, Config, assignments, read_command, shell_words
from infercts.memory.configs.swap_matrix import combinations

_MACRO = re.compile(r"\$\{([\w.-]+)\}")
_MAX_COMMAND, _MAX_NESTING = 2**16, 16
_PORT = "8080"  # which sizes nothing


class _Model(Struct):
    cmd: str = ""
    macros: dict[str, str | None] | None = None
    env: list[str] | None = None


class _Group(Struct):
    members: list[str] | None = None
    swap: str = "true"
    exclusive: str = "true"
    persistent: str = "false"


class _Matrix(Struct):
    sets: dict[str, str]
    vars: dict[str, str] | None = None


class _Rules(Struct):
    groups: dict[str, _Group] | None = None
    matrix: _Matrix | None = None


class _Router(Struct):
    use: str = "group"
    settings: _Rules | None = None


class _Routing(Struct):
    router: _Router | None = None


class _File(_Rules, kw_only=True):
    models: dict[str, Any]
    macros: dict[str, str | None] | None = None
    routing: _Routing | None = None


def read_swap(path: Path, fields: Mapping[str, Any]) -> Config:
    """Raises InputError or msgspec.ValidationError, neither of which names the file."""
    file, commands = msgspec.convert(fields, _File), {}
    for name, entry in file.models.items():
        try:
            commands[name] = _command(name, msgspec.convert(entry, _Model), file.macros or {}, path)
        except (InputError, msgspec.ValidationError) as problem:
            raise InputError(f"model {name}: {problem}") from None
    rules: _Rules = file
    if (router := file.routing and file.routing.router) and router.settings:
        is_matrix = router.use == "matrix"
        rules = replace(router.settings, **{"groups" if is_matrix else "matrix": None})
    if rules.matrix:
        sets = combinations(rules.matrix.sets, rules.matrix.vars or {}, commands)
        sets += [[name] for name in commands]
        return Config(
            commands,
            lambda sizes: max(sets, key=lambda names: sum(sizes[name] for name in names)),
            "its matrix says which models stay loaded together",
        )
    groups = _groups(rules.groups or {}, list(commands))
    rule = "its groups say which models stay loaded together"
    if not rules.groups:
        rule = "it has no groups, so one model is loaded at a time"
    return Config(commands, lambda sizes: _heaviest(groups, sizes), rule)


def _command(
    name: str, model: _Model, macros: Mapping[str, str | None], path: Path
) -> Command | None:
    known = {"MODEL_ID": name, "PORT": _PORT, **macros, **(model.macros or {})}
    command = read_command(shell_words(_expanded(model.cmd, known)))
    if not command:
        return None
    variables = assignments([_expanded(line, known) for line in model.env or ()])
    if command.mounts is not None:  # they reach the container's launcher, and not the server
        variables = {}
    return replace(command, variables=variables | command.variables, folder=path.parent)


def _expanded(text: str, macros: Mapping[str, str | None]) -> str:
    size = 0

    def value(found: re.Match[str]) -> str:
        nonlocal size
        name, variable = found[1], found[1].removeprefix("env.")
        if name != variable:  # an unset one may be a key, which sizes nothing
            return os.environ.get(variable, f"${variable}")
        if name not in macros:
            raise InputError(f"the macro ${{{name}}} is not defined")
        if (size := size + len(macros[name] or "")) > _MAX_COMMAND:
            raise InputError(f"its macros expand to over {_MAX_COMMAND} characters, the limit")
        return macros[name] or ""

    for _ in range(_MAX_NESTING):
        text, count = _MACRO.subn(value, re.sub(r"(?m)^[ \t]*#.*", "", text))
        if not count:
            return text
    raise InputError(f"its macros refer to themselves, or nest over {_MAX_NESTING} deep")


def _groups(declared: Mapping[str, _Group], models: list[str]) -> list[_Group]:
    """With the default group, of the models that are in no other."""
    grouped = [member for group in declared.values() for member in group.members or ()]
    for member in grouped:
        if member not in models:
            raise InputError(f"a group has the member {member!r}, which is no model of this file")
        if grouped.count(member) > 1:
            raise InputError(f"{member} is a member of more than one group")
    return [*declared.values(), _Group([name for name in models if name not in grouped])]


def _is_set(value: str) -> bool:
    return value.lower() in ("true", "yes", "on")


def _heaviest(groups: list[_Group], sizes: Mapping[str, float]) -> list[str]:
    """An exclusive group unloads all but the persistent ones, and the others can join it later."""
    rivals: list[list[str]] = [[]]
    joining = []
    for group in groups:
        members = sorted(group.members or (), key=lambda name: -sizes[name])
        loaded = members[:1] if _is_set(group.swap) else members
        if _is_set(group.exclusive) and not _is_set(group.persistent):
            rivals.insert(-1, loaded)
        else:
            joining += loaded
    return max(rivals, key=lambda names: sum(sizes[name] for name in names)) + joining
