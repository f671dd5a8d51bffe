"""Comparisons that name the worst element."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

Locator = Callable[[tuple[int, ...]], str]


@dataclass(frozen=True)
class Compared:
    name: str
    got: Tensor
    want: Tensor
    bound: Tensor | None  # None where they must be identical
    wrong: Tensor  # a mask


class Mismatch(AssertionError):
    """A backend did the wrong thing."""

    def __init__(self, message: str = "", compared: Compared | None = None) -> None:
        super().__init__(message)
        self.compared = compared


@contextmanager
def saying(when: str) -> Iterator[None]:
    """Adds a line to a Mismatch."""
    try:
        yield
    except Mismatch as problem:
        problem.args = (f"{problem}\n{when}",)
        raise


def first_true(mask: Tensor) -> tuple[int, ...]:
    return _coordinates(mask.to(torch.uint8))


def _coordinates(scores: Tensor) -> tuple[int, ...]:
    flat, index = int(scores.flatten().argmax()), []
    for size in reversed(scores.shape):
        flat, at = divmod(flat, size)
        index.append(at)
    return tuple(reversed(index))


def _element(name: str, index: tuple[int, ...], locate: Locator | None) -> str:
    return f"{name}{list(index)}" + (f" ({locate(index)})" if locate else "")


def assert_within(
    name: str, got: Tensor, want: Tensor, bound: Tensor, locate: Locator | None = None
) -> float:
    """Returns the largest fraction of its bound that an element used."""
    if got.shape != want.shape:
        raise Mismatch(f"{name} has shape {list(got.shape)}, not {list(want.shape)}")
    if not (want.isfinite().all() and bound.isfinite().all()):
        raise ValueError(f"the oracle for {name} is not finite, so nothing could fail against it")
    if not got.numel():
        return 0.0
    error = (got.double() - want).abs()
    ratio = torch.where(error == 0, 0, error / bound).nan_to_num(nan=torch.inf, posinf=torch.inf)
    worst = _coordinates(ratio)
    if ratio[worst] > 1:
        excess = f" ({float(ratio[worst]):.3g} times over)" if ratio[worst].isfinite() else ""
        raise Mismatch(
            f"{int((ratio > 1).sum())} of {ratio.numel()} elements are out of bounds. The worst is "
            f"{_element(name, worst, locate)}:\n"
            f"  got {float(got[worst]):.8g}, expected {float(want[worst]):.8g}, "
            f"bound {float(bound[worst]):.3g}{excess}",
            Compared(name, got, want, bound, ratio > 1),
        )
    return float(ratio[worst])


def assert_identical(name: str, got: Tensor, want: Tensor, locate: Locator | None = None) -> None:
    """Bit for bit, so NaN equals the same NaN."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        raise Mismatch(
            f"{name} is {got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}"
        )
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[got.element_size()]
    differs = got.view(bits) != want.view(bits)
    if differs.any():
        first = first_true(differs)
        raise Mismatch(
            f"{int(differs.sum())} of {differs.numel()} elements differ. The first is "
            f"{_element(name, first, locate)}:\n"
            f"  got {got[first].item()}, expected {want[first].item()}, bound 0 (exact)",
            Compared(name, got, want, None, differs),
        )
