"""Reads which operations a backend has, and the scope that it declares for each."""

from collections.abc import Mapping
from typing import Any

import msgspec

from infercts.errors import InputError, unknown
from infercts.protocol import OPERATIONS, Condition, Scope


def read_scopes(name: str, implementation: Any) -> dict[str, Scope]:
    present = [op for op in OPERATIONS if callable(getattr(implementation, op, None))]
    if not present:
        raise InputError(f"backend {name!r} has none of the operations {', '.join(OPERATIONS)}")
    declared = getattr(implementation, "supports", {})
    try:
        if not isinstance(declared, Mapping):
            raise ValueError("it must map operation names to infercts.Scope")
        for operation in declared:
            if operation not in present:
                raise ValueError(unknown("operation", str(operation), present))
        return {op: _checked_scope(op, declared.get(op, Scope())) for op in present}
    except (TypeError, ValueError, msgspec.ValidationError) as problem:
        raise InputError(f"backend {name!r} has a bad `supports`: {problem}") from None


def _checked_scope(operation: str, declared: Scope | Mapping[str, Any]) -> Scope:
    fields = msgspec.structs.asdict(declared) if isinstance(declared, Scope) else dict(declared)
    for field, values in fields.items():
        if values is None or isinstance(values, str):
            continue
        values = sorted(values, key=str) if isinstance(values, set | frozenset) else list(values)
        if not values and field != "without":
            raise ValueError(f"{operation} has empty {field}; None means any")
        if field == "dtypes":
            values = [str(dtype).removeprefix("torch.") for dtype in values]
        fields[field] = values
    scope = msgspec.convert(fields, Scope)
    names = [*OPERATIONS[operation], *(condition.value for condition in Condition)]
    for word in scope.without:
        if word not in names:
            raise ValueError(unknown(f"feature or condition of {operation}", word, names))
    return scope
