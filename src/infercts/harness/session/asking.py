"""What the command line asks for: which targets, subjects and files."""

import ast
from collections.abc import Collection, Iterator

import pytest

from infercts.errors import OptionError, unknown
from infercts.harness.cases.machine import Machine
from infercts.protocol import FAMILIES
from infercts.results.records import OTHER_SUBJECTS, Selection
from infercts.targets import target_named

REHEARSED_BY_DEFAULT = ("sm120", "cdna4")
SUBJECTS = [*FAMILIES, *OTHER_SUBJECTS]
QUICK_TIER = "smoke"


def selection_of(config: pytest.Config, machine: Machine, targets: Collection[str]) -> Selection:
    """Also leaves pytest's own options as a command means them."""
    option, root = config.option, config.rootpath.resolve()
    if option.command and len(config.args) > 1:
        del config.args[0]  # the whole suite, beside which the user's paths would not narrow
    paths = [path for path in _paths(config) if path not in (".", "suite")]
    if not (paths or option.markexpr or option.keyword or option.case):
        is_quick = option.command == "check" or (option.quick_without_gpu and not machine.card)
        option.markexpr = ("own" if option.cases else QUICK_TIER) * is_quick
    if option.command == "check" and option.case and not paths:  # it then starts sooner
        files = {case.partition("::")[0] for case in option.case}
        config.args[:] = sorted(str(root / file) for file in files if (root / file).is_file())
    wanted = [name for name, is_wanted in _names_in(option.markexpr) if is_wanted]
    named = [name for name in wanted if name in targets]
    if option.target:
        named = [target_named(option.target).name]
    elif option.command == "qualify" or (option.command == "check" and not named):
        named = [machine.card.target.name] if machine.card else [*REHEARSED_BY_DEFAULT]
    return Selection(
        targets=named,
        markers=option.markexpr,
        keywords=option.keyword,
        paths=paths,
        cases=sorted(option.case),
        subjects=[name for name in SUBJECTS if name in wanted],
    )


def _paths(config: pytest.Config) -> Iterator[str]:
    """From the suite's root, so that they read alike on every machine."""
    root = config.rootpath.resolve()
    for argument in config.args:
        path, colons, name = argument.partition("::")
        whole = (config.invocation_params.dir / path).resolve()
        if not whole.exists() and not config.option.pyargs:
            raise OptionError(f"file or directory not found: {argument}")
        yield f"{whole.relative_to(root) if whole.is_relative_to(root) else path}{colons}{name}"


def _names_in(expression: str) -> list[tuple[str, bool]]:
    """Each marker in a -m expression, and whether it selects cases or leaves them out."""

    def walk(node: ast.AST, is_wanted: bool) -> Iterator[tuple[str, bool]]:
        if isinstance(node, ast.Name):
            yield node.id, is_wanted
        for child in ast.iter_child_nodes(node):
            yield from walk(child, is_wanted != isinstance(node, ast.UnaryOp))

    try:
        return list(dict.fromkeys(walk(ast.parse(expression.strip()), True)))
    except (SyntaxError, ValueError, RecursionError):
        return []  # pytest says what is wrong with it


def check_markers(config: pytest.Config) -> None:
    """A mistyped one would select nothing, in silence."""
    known = [line.partition(":")[0].partition("(")[0].strip() for line in config.getini("markers")]
    for name, is_wanted in _names_in(config.option.markexpr):
        if is_wanted and name not in known:
            raise OptionError(f"-m: {unknown('marker', name, known)}")
    # In an xdist worker, a bad -m or -k would be an internal error.
    config.pluginmanager.get_plugin("mark").pytest_collection_modifyitems([], config)  # type: ignore[union-attr]


def collects_whole_suite(config: pytest.Config) -> bool:
    option = config.option
    overrides = [setting.strip() for setting in option.override_ini or []]
    return any(path in (".", "suite") for path in _paths(config)) and not (
        option.ignore
        or option.ignore_glob
        or getattr(option, "lf", False)
        or getattr(option, "stepwise", False)
        or any(setting.startswith(("python_", "norecursedirs")) for setting in overrides)
    )
