# mypy: disable-error-code="untyped-decorator"
"""Triton 3.6's `tl.cat` has no `dim`, which vLLM's kernels for gfx950 pass."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from unittest.mock import patch

import triton
import triton.language as tl


@triton.jit
def _side_by_side(left: tl.tensor, right: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    tl.static_assert(dim == 1)
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


def cat_with_dim() -> AbstractContextManager[object]:
    has_dim = "dim" in inspect.signature(getattr(tl.cat, "fn", tl.cat)).parameters
    return nullcontext() if has_dim else patch.object(tl, "cat", _side_by_side)
