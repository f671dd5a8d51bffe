"""Quantisation and the scaled matrix product. docs/matmul.md is the manual."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from infercts.protocol.contract import Contract, Family

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class BlockFormat:
    """Elements in blocks that share a scale. A block's side of None spans the whole matrix."""

    element: Literal["e4m3", "e2m1"]
    rows: int | None
    columns: int | None
    scale: Literal["fp32", "e8m0", "e4m3"]

    @property
    def per_byte(self) -> int:
        return 2 if self.element == "e2m1" else 1

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return (
            -(-rows // self.rows) if self.rows else 1,
            -(-columns // self.columns) if self.columns else 1,
        )


FORMATS = {
    "fp8-tensor": BlockFormat("e4m3", None, None, "fp32"),
    "fp8-row": BlockFormat("e4m3", 1, None, "fp32"),
    "fp8-group": BlockFormat("e4m3", 1, 128, "fp32"),
    "fp8-block": BlockFormat("e4m3", 128, 128, "fp32"),
    "mxfp8": BlockFormat("e4m3", 1, 32, "e8m0"),
    "mxfp4": BlockFormat("e2m1", 1, 32, "e8m0"),
    "nvfp4": BlockFormat("e2m1", 1, 16, "e4m3"),
}
UNQUANTIZED = "16-bit"  # the name in a scope's `formats` of weights that are a plain tensor

FAMILY = Family(
    description="quantisation and scaled matmul",
    has_common_names=True,
    operations={
        "quantize": Contract(
            features=("given-scale", "dynamic-tensor-scale", "power-of-two-scales"),
            sizes=("m", "k"),
            formats=tuple(FORMATS),
            roundings=("mxfp4-scale-nearest", "mxfp4-scale-down", "fnuz-limit-224"),
        ),
        "scaled_matmul": Contract(
            features=(
                "both-quantized",
                "weight-only",
                "bias",
                "any-scales",
                "fp32-output",
                "batched",
            ),
            sizes=("m", "n", "k"),
            formats=(UNQUANTIZED, *FORMATS),
            roundings=(
                "short-accumulator",
                "16-bit-weights",
                "16-bit-partials",
                "bias-after-rounding",
                "quantized-activations",
            ),
        ),
    },
    hooks=("pack_weight", "pack_activation"),
)


@dataclass(frozen=True)
class Quantized:
    """Matrices [..., R, K]. An element means its value times its block's scale and the global one.

    Formats with fp32 scales hold e4m3fnuz where the target has that. All other e4m3 is e4m3fn.
    """

    values: Tensor  # e4m3 [..., R, K]; or uint8 [..., R, K / 2], even elements in the low nibbles
    scales: Tensor  # fp32, e4m3, or e8m0 as uint8: [..., blocks down, blocks across]
    format: str  # a key of FORMATS
    global_scale: Tensor | None = None  # fp32 [...], for nvfp4 alone
    # Where fp32 scales come from: a block's largest magnitude over the type's; the power of two
    # at or above that; or, for fp8-tensor, the caller.
    scale_rule: Literal["amax", "power-of-two", "given"] = "amax"

    @property
    def shape(self) -> tuple[int, ...]:
        """In elements."""
        return *self.values.shape[:-1], self.values.shape[-1] * FORMATS[self.format].per_byte

    def select(self, index: Any) -> Quantized:
        """Indexes the leading dimensions, such as that of experts."""
        whole = None if self.global_scale is None else self.global_scale[index]
        return replace(
            self, values=self.values[index], scales=self.scales[index], global_scale=whole
        )
