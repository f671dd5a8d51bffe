"""vLLM's quantisers, and its products of quantised matrices in Triton, CUTLASS and DeepGEMM."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from infercts.backends.peers import matmul as shared
from infercts.backends.peers.library import Adapter, entry
from infercts.protocol import Limit, Quantized, Scope
from infercts.targets import Target

_OPS, _LAYERS = "vllm._custom_ops", "vllm.model_executor.layers.quantization"
_TRITON_ROWS = f"{_LAYERS}.compressed_tensors.triton_scaled_mm.triton_scaled_mm"
_TRITON_BLOCKS = f"{_LAYERS}.utils.fp8_utils.w8a8_triton_block_scaled_mm"
_CUTLASS, _CUTLASS_FP4 = f"{_OPS}.cutlass_scaled_mm", f"{_OPS}.cutlass_scaled_fp4_mm"
_SWIZZLE = f"{_LAYERS}.utils.nvfp4_utils.swizzle_blockscale"
_DEEPGEMM = "vllm.utils.deep_gemm.fp8_gemm_nt"
_DEEPGEMM_PACKER = f"{_LAYERS}.utils.fp8_utils.deepgemm_post_process_fp8_weight_block"
_QUANTIZE, _QUANTIZE_FP4 = f"{_OPS}.scaled_fp8_quant", f"{_OPS}.scaled_fp4_quant"
_QUANTIZE_GROUPS = f"{_LAYERS}.utils.fp8_utils.per_token_group_quant_fp8"

_BLOCK = 128
_WITHOUT = (*shared.DENSE_ONLY, "weight-only")
_FP8 = "fp8-block", "fp8-tensor", "fp8-row"
# Its kernels for tensors and rows keep the whole sum in Hopper's fp8 accumulator.
_ROUNDINGS = "short-accumulator", "bias-after-rounding"


def triton_adapter() -> Adapter:
    def scaled_matmul(a: Quantized, w: Quantized, bias: Tensor | None, out: Tensor) -> Any:
        if w.format != "fp8-block":
            return entry(_TRITON_ROWS)(a.values, w.values.T, a.scales, w.scales, out.dtype, bias)
        operands = a.values, w.values, a.scales, w.scales
        return shared.biased(entry(_TRITON_BLOCKS)(*operands, [_BLOCK, _BLOCK], out.dtype), bias)

    scope = Scope(formats=_FP8, sizes=shared.SOME_ROWS, without=_WITHOUT, roundings=_ROUNDINGS)
    return Adapter(scaled_matmul, (_TRITON_BLOCKS, _TRITON_ROWS), scope)


def cutlass_adapter(target: Target) -> Adapter:
    def pack_weight(w: Quantized) -> Quantized:
        return replace(w, scales=entry(_SWIZZLE)(w.scales)) if w.format == "nvfp4" else w

    def pack_activation(a: Quantized) -> Quantized:
        return shared.by_column(a) if a.format == "fp8-group" else pack_weight(a)

    def scaled_matmul(a: Quantized, w: Quantized, bias: Tensor | None, out: Tensor) -> Any:
        if w.format == "nvfp4":
            operands = a.values, w.values, a.scales, w.scales, shared.both_global_scales(a, w)
            return shared.biased(entry(_CUTLASS_FP4)(*operands, out.dtype), bias)
        fp8 = a.values, w.values.T, a.scales, w.scales.T, out.dtype
        if w.format == "fp8-block":
            return shared.biased(entry(_CUTLASS)(*fp8), bias)
        return entry(_CUTLASS)(*fp8, bias)

    has_fp4 = shared.has_fp4(target)
    sizes = {"n": Limit(multiple_of=32 if has_fp4 else 16), "k": Limit(multiple_of=_BLOCK)}
    scope = Scope(
        formats=_FP8 + ("nvfp4",) * has_fp4,
        sizes=shared.SOME_ROWS | sizes,
        without=_WITHOUT,
        roundings=_ROUNDINGS,
    )
    calls = (_CUTLASS,) + (_CUTLASS_FP4, _SWIZZLE) * has_fp4
    return Adapter(scaled_matmul, calls, scope, packer=pack_weight, more_hooks=(pack_activation,))


def deepgemm_adapter(target: Target) -> Adapter:
    needs_powers_of_two = shared.has_fp4(target)

    def pack_weight(w: Quantized) -> Quantized:
        """vLLM would requantise the weights here, which a hook may not."""
        values, scales = entry(_DEEPGEMM_PACKER)(w.values, w.scales, (_BLOCK, _BLOCK), False)
        return replace(w, values=values, scales=scales)

    def pack_activation(a: Quantized) -> Quantized:
        return shared.by_column(a, 4)

    def scaled_matmul(a: Quantized, w: Quantized, bias: Tensor | None, out: Tensor) -> None:
        operands = (a.values, a.scales), (w.values, w.scales)
        entry(_DEEPGEMM)(*operands, out, is_deep_gemm_e8m0_used=needs_powers_of_two)
        if bias is not None:
            out += bias

    scope = Scope(
        dtypes=("bfloat16",),
        formats=("fp8-block",),
        sizes=shared.SOME_ROWS | {"n": Limit(multiple_of=64), "k": Limit(multiple_of=_BLOCK)},
        without=_WITHOUT + ("any-scales",) * needs_powers_of_two,
        roundings=("bias-after-rounding",),
    )
    calls = _DEEPGEMM, _DEEPGEMM_PACKER
    return Adapter(scaled_matmul, calls, scope, packer=pack_weight, more_hooks=(pack_activation,))


def quantize(x: Tensor, out: Quantized) -> None:
    if out.format == "nvfp4":
        whole = shared.inverse_global_scale(out)
        results = entry(_QUANTIZE_FP4)(x, whole, is_sf_swizzled_layout=False)
    elif out.format == "fp8-group":
        is_even = out.scale_rule == "power-of-two"
        results = entry(_QUANTIZE_GROUPS)(x, _BLOCK, out_q=out.values, use_ue8m0=is_even)
    else:
        given = out.scales.view(1) if out.scale_rule == "given" else None
        by_row = out.format == "fp8-row"
        results = entry(_QUANTIZE)(x, given, use_per_token_if_dynamic=by_row, output=out.values)
    shared.fill(out, *results)


def quantize_adapter(target: Target) -> Adapter:
    has_fp4 = shared.has_fp4(target)
    scope = Scope(
        formats=("fp8-group", "fp8-tensor", "fp8-row") + ("nvfp4",) * has_fp4,
        sizes=shared.SOME_ROWS | {"k": Limit(multiple_of=_BLOCK, when="fp8-group")},
        without=("strided-io", "odd-strides"),
        roundings=("fnuz-limit-224",) * (target.fp8 == "e4m3fnuz"),
    )
    return Adapter(quantize, (_QUANTIZE, _QUANTIZE_GROUPS) + (_QUANTIZE_FP4,) * has_fp4, scope)
