"""Per-token steps that make each choice which their contracts allow, and the others do not."""

import math

import torch

from infercts import Scope
from infercts.backends import plain


def rope(q, k, positions, cos_sin, rotation):
    """Every product is rounded, and so is an fp32 table."""
    cos, sin = cos_sin[positions].to(q.dtype)[:, None].chunk(2, -1)
    sin = -sin if rotation.inverse else sin
    for x in filter(torch.is_tensor, (q, k)):
        x = x.narrow(2, rotation.offset, cos_sin.shape[1])
        a, b = x.unflatten(2, (-1, 2)).unbind(3) if rotation.interleaved else x.chunk(2, 2)
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin


def add_rms_norm(x, residual, weight, out, norm):
    """It normalises the rounded sum, rounds that, and finds a variance in one pass."""
    z = (x if residual is None else residual.add_(x)).float()
    mean = z.mean(-1, keepdim=True) * norm.centered
    variance = (z.square().mean(-1, keepdim=True) - mean**2).clamp(min=0)
    z = ((z - mean) / (variance + norm.eps).sqrt()).to(x.dtype) * (
        weight.float() + norm.weight_offset
    )
    out.copy_(z if norm.bias is None else z + norm.bias)


def gated_activation(x, out, activation):
    """Its tanh is as wrong as the instruction tanh.approx may be."""
    gate, up = x.unflatten(1, (-1, 2)).unbind(2) if activation.interleaved else x.chunk(2, 1)
    glu, limit = activation.glu, activation.glu.limit or math.inf
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation.function == "silu":
        share = (glu.alpha * gate).sigmoid()
    else:
        g = gate.float()
        share = 0.5 + 0.5 * (1 - 2**-11) * (0.7978845608 * (g + 0.044715 * g**3)).tanh()
    out.copy_((gate * share).to(x.dtype) * (up + glu.beta))


def gated_add(x, gate, addend, out):
    gated = x if gate is None else x * gate.sigmoid()
    out.copy_(gated if addend is None else gated + addend)


def pack_kv_cache(k, v):
    """Heads first, and the columns reversed."""
    return tuple(
        x.view(torch.uint8 if x.itemsize == 1 else x.dtype).transpose(1, 2).flip(3).view(x.dtype)
        for x in (k, v)
    )


def kv_store(k, v, k_cache, v_cache, slot_mapping, *descales):
    """In that layout. It multiplies by the inverse of a descale."""
    k, v = (
        x if descale is None else (x.float() * (1 / descale)).clamp(-448, 448).to(k_cache.dtype)
        for x, descale in zip((k, v), descales, strict=True)
    )
    rows = (
        x.view(torch.uint8 if x.itemsize == 1 else x.dtype).flip(2).view(x.dtype) for x in (k, v)
    )
    plain.kv_store(
        *rows, k_cache.transpose(1, 2), v_cache.transpose(1, 2), slot_mapping, None, None
    )


def top_k_top_p(logits, k, p):
    """It keeps all that tie with the k-th, and sums the masses from the least up."""
    ordered, order = logits.sort()
    if k is not None:
        ordered[ordered < ordered.gather(1, logits.shape[1] - k[:, None].long())] = -math.inf
    if p is not None:
        ordered[:, :-1][ordered.softmax(1).cumsum(1)[:, :-1] <= 1 - p[:, None]] = -math.inf
    logits.copy_(torch.empty_like(ordered).scatter(1, order, ordered))


class Undeclared:
    rope, gated_activation = staticmethod(rope), staticmethod(gated_activation)


supports = {
    "rope": Scope(roundings=("16-bit-products",)),
    "add_rms_norm": Scope(opt_in=("layer-norm",)),
    "gated_activation": Scope(roundings=("16-bit-products", "fast-tanh"), without=("gelu",)),
}
