"""Latent attention with the roundings of FlashInfer's SM12.0 kernels, each of which can be off."""

import torch

from infercts import Scope
from infercts.backends.plain.latent_cache import fields, gather
from infercts.protocol.latent import FAMILY

ROUNDINGS = FAMILY.operations["sparse_attention"].roundings
_TILE, _SPLIT = 64, 128  # keys


def _e4m3(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def rounded_queries(q):
    """All but the rotary columns, with a power-of-two scale for each 64."""
    groups = q[..., :-64].unflatten(-1, (-1, 64))
    scale = (groups.abs().amax(-1, True).clamp(min=1e-4) / 448).log2().ceil().exp2()
    return torch.cat([(_e4m3(groups / scale) * scale).flatten(-2), q[..., -64:]], -1)


def _scales(cache, format, slots):
    """Of each 64 columns of the values: [keys, 8]."""
    if format == "plain":
        return torch.ones(len(slots), 8)
    scales = fields(cache, format)[1][slots // cache.shape[1], slots % cache.shape[1]]
    if format == "v32":
        return scales.repeat_interleave(2, 1)
    return torch.nn.functional.pad((scales - 127.0).exp2(), (0, 1), value=1)


class Rounding:
    def __init__(self, makes=ROUNDINGS, declares=ROUNDINGS):
        self._makes, scope = makes, Scope(without=("graph",), roundings=declares)
        self.supports = {"latent_attention": scope, "sparse_attention": scope}

    def latent_attention(self, q, cache, out, lse, batch, scoring, step):
        starts, size = batch.query_start_loc.tolist(), cache.shape[1]
        for request, length in enumerate(batch.seq_lens.tolist()):
            for row in range(starts[request], starts[request + 1]):
                key = torch.arange(length - starts[request + 1] + row + 1)
                slots = batch.block_table[request, key // size].long() * size + key % size
                self._attend(q, [(cache, "plain", slots)], out, lse, row, scoring)

    def sparse_attention(self, q, sources, out, lse, scoring, step):
        for row in range(len(q)):
            listed = [(x, x.slots[row, : x.lengths[row]].long()) for x in sources]
            seen = [(x.cache, x.format, slots[slots >= 0]) for x, slots in listed]
            self._attend(q, seen, out, lse, row, scoring)

    def _attend(self, q, seen, out, lse, row, scoring):
        keys, scales = (torch.cat([read(*x) for x in seen]) for read in (gather, _scales))
        keys = keys if scoring.k_descale is None else keys * scoring.k_descale
        q = rounded_queries(q[row].float()) if "fp8-queries" in self._makes else q[row].float()
        scores = q @ keys.T * scoring.scale
        total = scores.logsumexp(-1)
        if lse is not None:
            lse[row] = total
        if scoring.sinks is not None:
            total = torch.logaddexp(total, scoring.sinks)
        merged = torch.zeros(len(q), 512)
        for first in range(0, len(keys), _SPLIT):
            own = slice(first, first + _SPLIT)
            part = self._weighed(scores[:, own].softmax(-1), keys[own, :512], scales[own])
            if "16-bit-partials" in self._makes:
                part = part.bfloat16().float()
            merged += part * (scores[:, own].logsumexp(-1) - total).exp()[:, None]
        out[row] = merged

    def _weighed(self, p, values, scales):
        if "fp8-weights" not in self._makes:
            return p @ values
        total = 0
        for own_p, v, scale in zip(
            p.split(_TILE, 1), values.split(_TILE), scales.split(_TILE), strict=True
        ):
            products = own_p * scale.T[:, None]  # [groups, heads, keys]
            unit = (products.amax(-1, True) / 448).clamp(min=1e-37)
            codes = v.unflatten(1, (8, 64)) / scale[..., None]
            total = total + (_e4m3(products / unit) * unit) @ codes.transpose(0, 1)
        return total.transpose(0, 1).flatten(1)


class LosesOneKey(Rounding):
    def _attend(self, q, seen, *rest):
        cache, format, slots = seen[-1]
        super()._attend(
            q,
            [*seen[:-1], (cache, format, slots[slots != slots[len(slots) // 2 :][:1].sum()])],
            *rest,
        )
