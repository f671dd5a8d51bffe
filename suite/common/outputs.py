"""Finds an operation's output, which it may have allocated itself."""

from typing import Any

from torch import Tensor

from infercts.harness.cases.checks import Mismatch


def output_of(out: Tensor, returned: Any) -> Tensor:
    """An operation that must allocate its output returns it, in place of writing `out`."""
    if not isinstance(returned, Tensor):
        return out
    if (returned.dtype, returned.shape) != (out.dtype, out.shape):
        found, wanted = (f"{x.dtype} {list(x.shape)}" for x in (returned, out))
        raise Mismatch(f"the operation returned {found}, not {wanted}")
    return returned.to(out.device)
