"""Turns a case of --cases into its operation's record, or says what is wrong with it."""

import math
import random
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import msgspec
import torch
from msgspec import inspect

from infercts.backends import load_backend
from infercts.errors import InputError, unknown
from infercts.harness.cases.isolation import IsolatedBackend
from infercts.harness.cases.stage import Stage
from infercts.protocol import Scope
from infercts.results.own_cases import OwnCase
from infercts.targets import all_targets
from suite.common.case import Context, ServingCase
from suite.common.operation import Operation
from suite.families import OPERATIONS

MOST_NUMBER, MOST_ITEMS, MOST_ELEMENTS, MOST_PRODUCTS = 2**24, 4096, 2**28, 2**37
MOST_SIZE = 2**16  # of a field that is not one of these:
_LONG = {"requests", "lengths", "shape", "width", "window", "shared_prefix", "first_page", "seed"}
_LONG |= {"m", "n"}
_LONG |= {"chunk_starts", "logits_budget"}
_SWITCHES = {"yes": "true", "on": "true", "no": "false", "off": "false"}
_DRAWS = 100


def case_of(own: OwnCase) -> Any:
    operation = OPERATIONS[own.operation]
    try:
        case = _converted(type(operation.typical), own.fields)
        case = _with_usual_words(operation, case, own.fields)
        _check_numbers(operation, case)
        _check_words(operation, case)
        _check_size(case.settled(_plain()))
    except (ValueError, msgspec.ValidationError) as problem:
        raise InputError(f"{own.place}: {problem}") from None
    return case


@cache
def _plain() -> Context:
    """No choice that a case leaves open changes its size much."""
    backend = IsolatedBackend(load_backend("torch").implementation)
    return Context(backend, Scope(), all_targets()["sm120"])


def _converted(kind: type[ServingCase], given: dict[str, Any]) -> Any:
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    values = {}
    for name, value in given.items():
        if name not in fields:
            raise ValueError(unknown("field", name, fields))
        if value is None and not fields[name].required:
            continue
        choices = [*_choices(inspect.type_info(fields[name].type))]
        for word in _scalars(value) if choices else ():
            if word not in choices:
                raise ValueError(f"`{name}`: {unknown('value', str(word), choices)}")
        try:
            is_switch = isinstance(value, str) and fields[name].type in (bool, bool | None)
            value = _SWITCHES.get(value.lower(), value) if is_switch else value
            values[name] = msgspec.convert(value, fields[name].type, strict=False)
        except msgspec.ValidationError as problem:
            cause = str(problem).replace("`$", f"`{name}").replace("got `str`", "got other text")
            raise ValueError(f"`{name}`: {cause}") from None
    if absent := [name for name, field in fields.items() if field.required and name not in values]:
        raise ValueError(f"it needs `{absent[0]}`")
    return kind(**values)


def _choices(kind: inspect.Type) -> Iterator[str]:
    if isinstance(kind, inspect.LiteralType):
        yield from (value for value in kind.values if isinstance(value, str))
    elif isinstance(kind, inspect.EnumType):
        yield from (member.value for member in kind.cls)
    elif isinstance(kind, inspect.VarTupleType):
        yield from _choices(kind.item_type)
    elif isinstance(kind, inspect.UnionType):
        yield from (choice for part in kind.types for choice in _choices(part))


def _scalars(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [scalar for part in value for scalar in _scalars(part)]
    return [value]


@cache
def _usual(name: str) -> dict[str, set[Any]]:
    """Each field's values in the suite's own cases of an operation."""
    operation, choose = OPERATIONS[name], random.Random(0).choice
    cases = [operation.draw(choose, _plain()) for _ in range(_DRAWS)]
    cases += [it(operation.typical) for axis in operation.axes.values() for it in axis.values()]
    cases += [case.settled(_plain()) for case in (*cases, *operation.unit_tests)]
    return {
        field: {it for case in cases for it in _scalars(getattr(case, field))} - {None}
        for field in operation.typical.__struct_fields__
    }


def _with_usual_words(operation: Operation[Any], case: Any, given: dict[str, Any]) -> Any:
    """Where two operations share a record, its default may be the other one's."""
    open_fields = [name for name in case.__struct_fields__ if given.get(name) is None]
    unusual = [name for name in open_fields if _new_words(operation, case, name)]
    return case.but(**{name: getattr(operation.typical, name) for name in unusual})


def _new_words(operation: Operation[Any], case: ServingCase, field: str) -> list[str]:
    usual = _usual(operation.name)[field]
    return [it for it in _scalars(getattr(case, field)) if type(it) is str and it not in usual]


def _check_numbers(operation: Operation[Any], case: ServingCase) -> None:
    for name, value in msgspec.structs.asdict(case).items():
        if isinstance(value, tuple) and len(value) > MOST_ITEMS:
            raise ValueError(f"`{name}` has {len(value)} items, and the limit is {MOST_ITEMS}")
        if value == () and getattr(operation.typical, name) != ():
            raise ValueError(f"`{name}` is empty")
        # A size is positive, a count may be 0, and the suite's own cases show which a field is.
        usual = [it for it in _usual(operation.name)[name] if type(it) is int]
        least = 1 if (lowest := min(usual, default=0)) > 0 else 0 if lowest == 0 else -MOST_NUMBER
        most = MOST_NUMBER if name in _LONG or max(usual, default=0) > MOST_SIZE // 4 else MOST_SIZE
        for number in (it for it in _scalars(value) if type(it) in (int, float)):
            low = -most if type(number) is float else 0 if name == "requests" else least
            if not low <= number <= most:
                raise ValueError(f"`{name}` holds {number}, outside {low} to {most}")
    for new, end in getattr(case, "requests", ()):
        if new > end:
            raise ValueError(
                f"`requests` holds [{new}, {end}], but a request is [new tokens, all tokens with "
                "the new ones included]"
            )


def _check_words(operation: Operation[Any], case: ServingCase) -> None:
    """A word that the suite's own cases never use is tried in a small case."""
    for name, value in msgspec.structs.asdict(case).items():
        known = {it for it in _usual(operation.name)[name] if type(it) is str}
        if not (new := _new_words(operation, case, name)):
            continue
        is_closed = re.search("dtype|layout|layers|_dot", name)
        if is_closed or why_invalid(operation, operation.typical.but(**{name: value}), build=True):
            raise ValueError(f"`{name}`: {unknown('value', new[0], known)}")


def _check_size(case: Any) -> None:
    elements, products = _cost(case)
    if elements > MOST_ELEMENTS:
        raise ValueError(
            f"a tensor would have {elements:,} elements; the limit is {MOST_ELEMENTS:,}"
        )
    if products > MOST_PRODUCTS:
        raise ValueError(f"its oracle needs {products:,} products; the limit is {MOST_PRODUCTS:,}")


def _cost(case: Any) -> tuple[int, int]:
    """Roughly: the elements of a settled case's largest tensor, and its oracle's products."""
    if own := getattr(case, "cost", None):
        return own
    needs, sizes = case.needs, case.needs.sizes
    if lengths := getattr(case, "lengths", None):
        longest = max(*lengths, *sizes.values(), getattr(case, "width", None) or 0)
        return len(lengths) * longest, 0
    if not (requests := getattr(case, "requests", None)):
        shape = getattr(case, "shape", None)
        return math.prod(shape or sorted(sizes.values())[-2:]), math.prod(sizes.values())
    width = max(_scalars(needs.head_size or 1)) + sum(getattr(case, "others", ()))
    heads = sizes.get("heads", getattr(case, "heads", 1))
    rows = sum(new for new, _ in requests)
    keys = sum(end + (needs.page_size or 0) for _, end in requests)
    if taps := sizes.get("taps"):
        return keys * heads * width, keys * taps * heads * width
    largest = max(rows * heads, keys * sizes.get("kv_heads", 1))
    return largest * width, sum(new * end for new, end in requests) * heads * width


def why_invalid(operation: Operation[Any], case: Any, *, build: bool = False) -> str | None:
    """What goes wrong when plain torch runs it on the CPU, or with `build`, when it is set up."""
    context, stage = _plain(), Stage(frozenset(), torch.device("cpu"), 0)
    try:
        for step in operation.steps_of(case.settled(context), 0, context)(stage):
            if not build:
                step.check(step.launch(step.plan()))
    except Exception as problem:
        return f"{type(problem).__name__}: {problem}".partition("\n")[0]
    return None
