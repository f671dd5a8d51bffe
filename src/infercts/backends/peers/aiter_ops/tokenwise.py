"""aiter's per-token steps. Its RoPE is in Triton, and the others are HIP kernels."""

from torch import Tensor

from infercts.backends.peers.library import entry
from infercts.backends.peers.tokenwise import (
    CONTIGUOUS,
    adapter,
    flat,
    kv_store_through,
    latent_store_through,
    scope,
)
from infercts.protocol import Activation, Limit, Norm, Rotation

_RELEASE = "aiter's commit e4048607 or a later one"
_ROPE = "aiter.ops.triton.rope.rope.rope_cached_thd_positions_2c_fwd_inplace"
_NORM, _ADD_NORM = "aiter.ops.rmsnorm.rms_norm", "aiter.ops.rmsnorm.rmsnorm2d_fwd_with_add"
_CURVES = {
    "silu": "aiter.ops.activation.silu_and_mul",
    "gelu": "aiter.ops.activation.gelu_and_mul",
    "gelu-tanh": "aiter.ops.activation.gelu_tanh_and_mul",
}


def rope(q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor, rotation: Rotation) -> None:
    """The first tensor's heads must be a multiple of the second's."""
    turning = [x.narrow(2, rotation.offset, cos_sin.shape[1]) for x in (q, k)]
    turning.sort(key=lambda x: -x.shape[1])
    style = {"reuse_freqs_front_part": True, "nope_first": False}
    entry(_ROPE)(*turning, *cos_sin.chunk(2, 1), positions, int(rotation.interleaved), **style)


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, out: Tensor, norm: Norm
) -> None:
    """As vLLM calls it, with outputs of their own."""
    if residual is None:
        flat(out).copy_(entry(_NORM)(flat(x), weight, norm.eps))
    else:
        inputs = flat(x).clone(), flat(residual).clone()
        entry(_ADD_NORM)(flat(out), *inputs, flat(residual), weight, norm.eps)


def gated_activation(x: Tensor, out: Tensor, activation: Activation) -> None:
    limit = activation.glu.limit
    entry(_CURVES[activation.function])(out, x, *([] if limit is None else [limit]))


_POWERS_OF_TWO = {"columns": Limit(one_of=tuple(2**n for n in range(1, 10)))}
# It multiplies in the operands' type.
_ROPE_SCOPE = scope("inverse", "no-keys", sizes=_POWERS_OF_TWO, roundings=("16-bit-products",))
_VECTORS = {"width": Limit(multiple_of=8)}
ROPE = adapter(rope, (_ROPE,), _ROPE_SCOPE, _RELEASE)
COMPILED = (
    kv_store_through("aiter.ops.cache.reshape_and_cache_flash", _RELEASE, "strided-cache"),
    latent_store_through("aiter.ops.cache.concat_and_cache_mla", _RELEASE, "plain"),
    adapter(
        add_rms_norm,
        (_NORM, _ADD_NORM),
        scope("weight-offset", "fp32-weight", *CONTIGUOUS, sizes=_VECTORS),
        _RELEASE,
    ),
    adapter(
        gated_activation,
        tuple(_CURVES.values()),
        scope("gpt-oss-glu", "interleaved", *CONTIGUOUS, sizes=_VECTORS),
        _RELEASE,
    ),
)
