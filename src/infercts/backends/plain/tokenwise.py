"""The per-token steps."""

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from infercts.backends.plain.latent_cache import fields
from infercts.protocol.latent import PACKINGS
from infercts.protocol.tokenwise import Activation, Gating, Norm, Rotation

_LEAST_SCALE = {"v32": 1e-4, "v4": 1e-4 / 448}


def _write(cache: Tensor, slot_mapping: Tensor, rows: Tensor) -> None:
    is_real, page_size = slot_mapping >= 0, cache.shape[1]
    slots, bits = slot_mapping[is_real], torch.uint8 if cache.element_size() == 1 else cache.dtype
    cache.view(bits)[slots // page_size, slots % page_size] = rows.view(bits)[is_real]


def _encoded(x: Tensor, dtype: torch.dtype, descale: Tensor | None) -> Tensor:
    if dtype == x.dtype:
        return x
    most = torch.finfo(dtype).max
    return (x.float() / (1 if descale is None else descale)).clamp(-most, most).to(dtype)


def kv_store(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
) -> None:
    _write(k_cache, slot_mapping, _encoded(k, k_cache.dtype, k_descale))
    _write(v_cache, slot_mapping, _encoded(v, v_cache.dtype, v_descale))


def latent_store(
    x: Tensor, cache: Tensor, format: str, slot_mapping: Tensor, descale: Tensor | None
) -> None:
    if format == "plain":
        _write(cache, slot_mapping, _encoded(x, cache.dtype, descale))
        return
    packing = PACKINGS[format]
    groups = torch.unflatten(x[:, : packing.quantized].float(), 1, (-1, packing.group))
    # In float64, since a GPU divides by a constant through its inexact inverse.
    ratio = (groups.abs().amax(-1).double() / 448).float().clamp(min=_LEAST_SCALE[format])
    half, exponent = ratio.frexp()
    exponent = exponent - (half == 0.5).int() + 127
    scale = (exponent << 23).view(torch.float32)
    codes = (groups / scale[..., None]).to(torch.float8_e4m3fn).flatten(1)
    parts = codes, scale if format == "v32" else exponent.byte(), x[:, packing.quantized :]
    for field, rows in zip(fields(cache, format), parts, strict=True):
        _write(field, slot_mapping, rows)


def rope(
    q: Tensor, k: Tensor | None, positions: Tensor, cos_sin: Tensor, rotation: Rotation
) -> None:
    cos, sin = cos_sin[positions][:, None].float().chunk(2, -1)
    if rotation.inverse:
        sin = -sin
    for x in (q,) if k is None else (q, k):
        first, second = _pairs(x.narrow(2, rotation.offset, cos_sin.shape[1]), rotation.interleaved)
        a, b = first.float(), second.float()
        first.copy_(a * cos - b * sin)
        second.copy_(b * cos + a * sin)


def _pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    half = x.shape[-1] // 2
    return (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])


def _normalized(z: Tensor, weight: Tensor, norm: Norm) -> Tensor:
    if norm.centered:
        z = z - z.mean(-1, keepdim=True)
    z = z * (z.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    z = z * (weight.float() + norm.weight_offset)
    return z if norm.bias is None else z + norm.bias


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, out: Tensor, norm: Norm
) -> None:
    z = x.float()
    if residual is not None:
        z += residual
        residual.copy_(z)
    out.copy_(_normalized(z, weight, norm))


def gated_norm(
    x: Tensor, gate: Tensor, weight: Tensor, out: Tensor, norm: Norm, gating: Gating
) -> None:
    factor = silu(gate.float()) if gating.function == "silu" else gate.float().sigmoid()
    if gating.gate_first:
        out.copy_(_normalized(x * factor, weight, norm))
    else:
        out.copy_(_normalized(x.float(), weight, norm) * factor)


def gated_activation(x: Tensor, out: Tensor, activation: Activation) -> None:
    (gate, up), glu = _pairs(x.float(), activation.interleaved), activation.glu
    if glu.limit is not None:
        gate, up = gate.clamp(max=glu.limit), up.clamp(-glu.limit, glu.limit)
    if activation.function == "silu":
        activated = gate * (glu.alpha * gate).sigmoid()
    else:
        activated = gelu(gate, approximate="none" if activation.function == "gelu" else "tanh")
    out.copy_(activated * (up + glu.beta))


def gated_add(x: Tensor, gate: Tensor | None, addend: Tensor | None, out: Tensor) -> None:
    gated = x.float() if gate is None else x * gate.float().sigmoid()
    out.copy_(gated if addend is None else gated + addend)


def top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    ordered, order = logits.sort(descending=True)
    if k is not None:
        rank = torch.arange(logits.shape[1], device=logits.device)
        ordered.masked_fill_(rank >= k[:, None], -torch.inf)
    if p is not None:
        reached = (ordered.softmax(1).cumsum(1) >= p[:, None]) & (p[:, None] < 1)
        ordered[:, 1:].masked_fill_(reached[:, :-1], -torch.inf)
    logits.copy_(torch.empty_like(ordered).scatter_(1, order, ordered))
