"""How a family lists its operations, and the names that a scope may use for each."""

from collections.abc import Mapping
from dataclasses import dataclass


class Unsupported(Exception):
    """Raised by an operation for input it cannot take. The run is then `incomplete`."""


@dataclass(frozen=True)
class Contract:
    features: tuple[str, ...] = ()  # tested unless a scope is `without` them
    opt_in: tuple[str, ...] = ()  # tested only where a scope's `opt_in` names them
    sizes: tuple[str, ...] = ()  # that a scope may limit
    formats: tuple[str, ...] = ()  # of quantized operands
    roundings: tuple[str, ...] = ()  # that the bound allows for where a scope declares them


@dataclass(frozen=True)
class Family:
    description: str
    operations: Mapping[str, Contract]
    hooks: tuple[str, ...] = ()  # optional functions that a backend may define beside them
    has_common_names: bool = False  # so a helper may resemble one, as `dequantize` does
