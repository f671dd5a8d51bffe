"""Reads which operations a backend has, and the scope that it declares for each."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from infercts.backends.names import operations_of
from infercts.errors import InputError, unknown
from infercts.protocol import OPERATIONS, Condition, Limit, Scope

_EMPTY_BY_DEFAULT = "without", "opt_in", "roundings"


def read_scopes(name: str, implementation: Any) -> dict[str, Scope]:
    present = operations_of(implementation)
    if not present:
        raise InputError(f"backend {name!r} has none of the operations {', '.join(OPERATIONS)}")
    declared = getattr(implementation, "supports", {})
    try:
        if not isinstance(declared, Mapping):
            raise ValueError("it must map operation names to infercts.Scope")
        _check_names("operation", declared, present)
        return {op: _checked(op, _as_scope(op, declared.get(op, Scope()))) for op in present}
    except (TypeError, ValueError, msgspec.ValidationError) as problem:
        raise InputError(f"backend {name!r} has a bad `supports`: {problem}") from None


def _as_scope(operation: str, declared: Scope | Mapping[str, Any]) -> Scope:
    """From any collections, and from torch's dtypes as well as their names."""
    fields = msgspec.structs.asdict(declared) if isinstance(declared, Scope) else dict(declared)
    for field, values in fields.items():
        if values is None or isinstance(values, str):
            continue
        if field == "sizes":
            fields[field] = msgspec.to_builtins(values)  # so that each Limit is validated too
            continue
        values = sorted(values, key=str) if isinstance(values, set | frozenset) else list(values)
        if not values and field not in _EMPTY_BY_DEFAULT:
            raise ValueError(f"{operation} has empty {field}; None means any")
        if field == "dtypes":
            values = [str(dtype).removeprefix("torch.") for dtype in values]
        fields[field] = values
    return msgspec.convert(fields, Scope)


def _checked(operation: str, scope: Scope) -> Scope:
    contract = OPERATIONS[operation]
    droppable = [*contract.features, *(condition.value for condition in Condition)]
    combinable = contract.features + contract.opt_in + contract.formats
    for parts in (entry.split("+") for entry in scope.without):
        known = combinable if parts[1:] else droppable
        _check_names(
            f"feature or {'format' if parts[1:] else 'condition'} of {operation}", parts, known
        )
    _check_names(f"opt-in feature of {operation}", scope.opt_in, contract.opt_in)
    _check_names(f"format of {operation}", scope.formats or (), contract.formats)
    _check_names(f"rounding of {operation}", scope.roundings, contract.roundings)
    _check_names(f"size of {operation}", scope.sizes, contract.sizes)
    for size, limit in scope.sizes.items():
        if limit == Limit(when=limit.when):
            raise ValueError(f"the limit on {size} of {operation} limits nothing")
        if limit.least and limit.most and limit.least > limit.most:
            raise ValueError(f"{size} of {operation} cannot be {limit}")
        if limit.when:
            _check_names(f"feature of {operation}", [limit.when], combinable)
    return scope


def _check_names(kind: str, given: Iterable[Any], known: Iterable[str]) -> None:
    for name in given:
        if name not in known:
            raise ValueError(unknown(kind, str(name), known) if known else f"there is no {kind}")
