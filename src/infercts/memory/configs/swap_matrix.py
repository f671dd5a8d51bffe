"""Expands the sets of llama-swap's matrix, such as `(chat | coder) & +helpers`."""

import ast
import re
from collections.abc import Collection, Mapping
from functools import cache

from infercts.errors import InputError

_MAX_COMBINATIONS = 10_000


def combinations(
    sets: Mapping[str, str], aliases: Mapping[str, str], models: Collection[str]
) -> list[list[str]]:
    """Each is a list of models that may be loaded at once."""

    @cache
    def of_set(name: str) -> set[frozenset[str]]:
        if name not in sets:
            raise InputError(f"its matrix refers to +{name}, which is none of its sets")
        # With its names quoted, a set is a Python expression with the same precedence.
        quoted = re.sub(r"[^\s&|()+]+", lambda word: repr(word[0]), " ".join(sets[name].split()))
        return expand(ast.parse(quoted, mode="eval").body)

    def expand(node: ast.expr) -> set[frozenset[str]]:
        match node:
            case ast.Constant(str(name)):
                if (model := aliases.get(name, name)) not in models:
                    raise InputError(f"its matrix names {model!r}, which is no model of this file")
                return {frozenset([model])}
            case ast.UnaryOp(ast.UAdd(), ast.Constant(str(name))):
                return of_set(name)
            case ast.BinOp(first, ast.BitOr(), second):
                return expand(first) | expand(second)
            case ast.BinOp(first, ast.BitAnd(), second):
                left, right = expand(first), expand(second)
                _check_count(len(left) * len(right))
                return {one | other for one in left for other in right}
        raise SyntaxError

    found: set[frozenset[str]] = set()
    for name in sets:
        try:
            found |= of_set(name)
        except (SyntaxError, RecursionError, MemoryError):
            raise InputError(f"the matrix set {name} is malformed, or refers to itself") from None
        _check_count(len(found))
    return sorted(map(sorted, found))


def _check_count(count: int) -> None:
    if count > _MAX_COMBINATIONS:
        raise InputError(f"its matrix has over {_MAX_COMBINATIONS:,} combinations, the limit")
