"""What the family's wrappers share."""

import math
from numbers import Real

from torch import Tensor

from infercts.kernels.arguments import ceil_div, require


def programs(tokens: int, heads: int, width: int, tile: dict[str, int]) -> int:
    """For `locate`, which counts runs in 32 bits."""
    runs = tokens * heads * ceil_div(width, tile["COLUMNS"])
    require(runs < 2**31 - tile["ROWS"], f"{tokens:,} tokens are too many for one call")
    return ceil_div(runs, tile["ROWS"])


def strided(*tensors: Tensor | None) -> list[Tensor | tuple[int, ...] | None]:
    """Each tensor, and then its strides."""
    return [part for x in tensors for part in (x, None if x is None else x.stride())]


def finite(name: str, value: float) -> float:
    is_number = isinstance(value, Real) and math.isfinite(value)
    require(is_number, f"{name} must be a finite number, not {value!r}")
    return float(value)


def require_choice(name: str, value: str, *choices: str) -> None:
    require(value in choices, f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
