"""Checks the arguments of the two cache stores, and launches them."""

import torch
from torch import Tensor

from infercts.kernels import hopper
from infercts.kernels.arguments import (
    HALF_TYPES,
    Operands,
    ceil_div,
    require,
    require_runnable,
)
from infercts.kernels.attention.validate import FP8_TYPES
from infercts.kernels.tokenwise.launching import programs, require_choice, strided
from infercts.kernels.tokenwise.store_kernel import store_packed, store_rows
from infercts.protocol.latent import PACKINGS

_TILE = {"ROWS": 32, "COLUMNS": 64}
_PACKED_TOKENS = 4


def kv_store(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> None:
    """Write k and v [T, H, D] to their slots in the caches [pages, page size, H, D]."""
    operands, pool = Operands(), "pages, page size, heads"
    operands.check("k", k, "tokens, heads, K head size", HALF_TYPES)
    operands.check("v", v, "tokens, heads, V head size", (k.dtype,))
    operands.check("k_cache", k_cache, f"{pool}, K head size", (k.dtype, *FP8_TYPES))
    operands.check("v_cache", v_cache, f"{pool}, V head size", (k_cache.dtype,))
    _check_slots(operands, slot_mapping, k_cache)
    _check_descale(operands, "k_descale", k_descale, k_cache)
    _check_descale(operands, "v_descale", v_descale, v_cache)
    _store_rows(k, k_cache, k_descale, slot_mapping, v, v_cache, v_descale)


def latent_store(
    x: Tensor, cache: Tensor, format: str, slot_mapping: Tensor, descale: Tensor | None = None
) -> None:
    """Write the keys x [T, Dk] to their slots in a latent cache of that format."""
    require_choice("format", format, "plain", *PACKINGS)
    operands, packing = Operands(), PACKINGS.get(format)
    operands.check("x", x, "tokens, key size", (torch.bfloat16,) if packing else HALF_TYPES)
    if packing:
        operands.check("cache", cache, "pages, page size, bytes", (torch.uint8,))
    else:
        operands.check("cache", cache, "pages, page size, key size", (x.dtype, *FP8_TYPES))
    _check_slots(operands, slot_mapping, cache)
    _check_descale(operands, "descale", descale, cache)
    if not packing:
        _store_rows(x[:, None], cache[:, :, None], descale, slot_mapping)
        return
    require(
        (x.shape[1], cache.shape[2]) == (packing.key_size, packing.key_bytes),
        f"{format} packs {packing.key_size} columns into {packing.key_bytes} bytes, "
        f"but x has {x.shape[1]} columns and the cache {cache.shape[2]} bytes",
    )
    require(
        cache[:1].is_contiguous() and cache.stride(0) % 4 == cache.storage_offset() % 4 == 0,
        f"each page of a {format} cache must be contiguous, and begin at a multiple of 4 bytes",
    )
    require_runnable(x)
    if len(x):
        store_packed[(ceil_div(len(x), _PACKED_TOKENS),)](
            *strided(x), cache, cache.stride(0), slot_mapping, *slot_mapping.stride(),
            len(x), cache.shape[1],
            V4=format == "v4", TOKENS=_PACKED_TOKENS, **hopper.launch_options(),
        )  # fmt: skip


def _check_slots(operands: Operands, slot_mapping: Tensor, cache: Tensor) -> None:
    operands.check("slot_mapping", slot_mapping, "tokens", (torch.int64,))
    require(cache.shape[1] > 0, "the cache's page size cannot be 0")


def _check_descale(operands: Operands, name: str, descale: Tensor | None, cache: Tensor) -> None:
    if cache.dtype not in FP8_TYPES:
        require(descale is None, f"{name} is for fp8 caches, and this one is {cache.dtype}")
    elif isinstance(descale, Tensor) and descale.numel() == 1:
        operands.check(name, descale.view(1), "one", (torch.float32,))
    else:
        require(descale is None, f"{name} must be a tensor of one element, or None")


def _store_rows(
    k: Tensor,
    k_cache: Tensor,
    k_descale: Tensor | None,
    slots: Tensor,
    v: Tensor | None = None,
    v_cache: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> None:
    require_runnable(k)
    (tokens, heads, k_width), v_width = k.shape, 0 if v is None else v.shape[2]
    width = max(k_width, v_width)
    if count := programs(tokens, heads, width, _TILE):
        store_rows[(count,)](
            *strided(k, k_cache), k_descale, k_width, *strided(v, v_cache), v_descale, v_width,
            slots, *slots.stride(), tokens, heads, width, k_cache.shape[1],
            MOST=torch.finfo(k_cache.dtype).max if k_cache.dtype in FP8_TYPES else None,
            **_TILE, **hopper.launch_options(),
        )  # fmt: skip
