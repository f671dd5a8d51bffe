"""aiter's Triton products and quantisers."""

from typing import Any

from torch import Tensor

from infercts.backends.peers import matmul as shared
from infercts.backends.peers.library import Adapter, Requirement, entry
from infercts.protocol import Limit, Quantized, Scope

_PLAIN, _ROWS, _BLOCKS, _FP4 = (
    f"aiter.ops.triton.gemm.basic.{name}.{name}"
    for name in ("gemm_a16w16", "gemm_a8w8", "gemm_a8w8_blockscale", "gemm_afp4wfp4")
)
_QUANTIZERS = "aiter.ops.triton.quant.quant"
_STATIC, _PER_TENSOR, _PER_ROW = (
    f"{_QUANTIZERS}.{kind}_quant_fp8_i8"
    for kind in ("static_per_tensor", "dynamic_per_tensor", "dynamic_per_token")
)
_QUANTIZE_FP4 = f"{_QUANTIZERS}.dynamic_mxfp4_quant"
_RELEASE = "an aiter as new as commit e4048607"


def scaled_matmul(a: Any, w: Any, bias: Tensor | None, out: Tensor) -> Any:
    if isinstance(w, Tensor):
        return entry(_PLAIN)(a, w, bias, out.dtype, out)
    if w.format in ("fp8-tensor", "fp8-row"):
        scales = (x.scales.expand(len(x.values), 1).contiguous() for x in (a, w))
        return entry(_ROWS)(a.values, w.values, *scales, bias, out.dtype, out)
    product = entry(_FP4 if w.format == "mxfp4" else _BLOCKS)
    return shared.biased(product(a.values, w.values, a.scales, w.scales, out.dtype, out), bias)


def quantize(x: Tensor, out: Quantized) -> None:
    if out.format == "mxfp4":
        shared.fill(out, *entry(_QUANTIZE_FP4)(x))
    elif out.format == "fp8-row":
        entry(_PER_ROW)(out.values, x, out.scales)
    elif out.scale_rule == "given":
        entry(_STATIC)(out.values, x, out.scales)
    else:  # its kernel only ever raises the scale
        entry(_PER_TENSOR)(out.values, x, out.scales.zero_())


def adapters(has_fp4: bool) -> tuple[Adapter, Adapter]:
    products = (_PLAIN, _ROWS, _BLOCKS) + (_FP4,) * has_fp4
    # The block kernel works out the blocks' sides from the shape of the scales.
    sizes = {"n": Limit(least=128, multiple_of=16), "k": Limit(multiple_of=128)}
    product = Scope(
        formats=("fp8-block", "fp8-tensor", "fp8-row", "16-bit") + ("mxfp4",) * has_fp4,
        sizes=shared.SOME_ROWS | sizes,
        without=(*shared.DENSE_ONLY, "weight-only"),
        roundings=("bias-after-rounding",),
    )
    quantizer = Scope(
        formats=("fp8-row", "fp8-tensor", "mxfp4"),
        sizes=shared.SOME_ROWS,
        without=("strided-io", "odd-strides", "power-of-two-scales"),
        roundings=("mxfp4-scale-nearest",),
    )
    modules = tuple(name.rpartition(".")[0] for name in products)
    return (
        Adapter(scaled_matmul, products, product, requires=Requirement(modules, _RELEASE)),
        Adapter(
            quantize,
            (_STATIC, _PER_TENSOR, _PER_ROW, _QUANTIZE_FP4),
            quantizer,
            requires=Requirement((_QUANTIZERS,), _RELEASE),
        ),
    )
