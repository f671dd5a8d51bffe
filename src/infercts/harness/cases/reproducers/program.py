"""The lines and tensors of a reproducer, and how a value is written in them."""

import dataclasses
import keyword
import math
import re
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

import msgspec
import torch
from torch import Tensor

from infercts.harness.cases.reproducers import script

MOST_BYTES = 64 * 2**20


class NotSaved(BaseException):
    """Says why. Not an Exception, which would count as the backend's failure."""


class Program:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.tensors: dict[str, Tensor] = {}
        self._taken = {*vars(script), *keyword.kwlist, "backend", "saved", "device", "float"}
        self._names: dict[int, tuple[Any, str]] = {}  # the value is kept, so that its id is too

    def variable(self, wanted: str, value: Any = None) -> str:
        name = _free(re.sub(r"\W+", "_", wanted), self._taken.__contains__)
        self._taken.add(name)
        if value is not None:
            self.call_it(name, value)
        return name

    def call_it(self, name: str, value: Any) -> None:
        self._names[id(value)] = value, name

    def name_of(self, value: Any) -> str | None:
        return self._names[id(value)][1] if id(value) in self._names else None

    def saved(self, wanted: str, tensor: Tensor) -> str:
        if tensor.nbytes + sum(it.nbytes for it in self.tensors.values()) > MOST_BYTES:
            raise NotSaved(f"its tensors take more than {MOST_BYTES // 2**20} MiB")
        name = _free(wanted, self.tensors.__contains__)
        is_usual = str(tensor.dtype).removeprefix("torch.") in script.TYPES.values()
        stored = tensor if is_usual else script.bits(tensor)
        self.tensors[name] = stored.cpu().clone(memory_format=torch.contiguous_format)
        return f"saved[{name!r}]" + ("" if is_usual else f".view({tensor.dtype})")


def _free(name: str, is_taken: Callable[[str], bool]) -> str:
    names = (f"{name}_{number}" if number > 1 else name for number in range(1, 10**6))
    return next(it for it in names if not is_taken(it))


def fields_of(value: Any) -> dict[str, Any] | None:
    """None unless it is a record."""
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(value):
        return {it.name: getattr(value, it.name) for it in dataclasses.fields(value) if it.init}
    return None


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        yield from (tensor for part in value for tensor in tensors_in(part))
    elif fields := value if isinstance(value, dict) else fields_of(value):
        yield from tensors_in(list(fields.values()))


def as_code(value: Any, other: Callable[[Any], str]) -> str:
    """`other` writes whatever is no plain value and no container of values."""
    if isinstance(value, Enum):
        return as_code(value.value, other)
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or value is Ellipsis:
        return repr(value)
    if isinstance(value, int | float | str | slice | torch.dtype):
        return repr(value)
    if isinstance(value, torch.device):
        return repr(value.type)
    if type(value) in (list, tuple, torch.Size):
        parts = ", ".join(as_code(part, other) for part in value)
        return f"[{parts}]" if type(value) is list else f"({parts}{',' * (len(value) == 1)})"
    if type(value) is dict:
        return "{" + ", ".join(f"{key!r}: {as_code(it, other)}" for key, it in value.items()) + "}"
    return other(value)


def as_arguments(arguments: Any, keywords: dict[str, Any], code: Callable[[Any], str]) -> str:
    return ", ".join([*map(code, arguments), *(f"{k}={code(v)}" for k, v in keywords.items())])
