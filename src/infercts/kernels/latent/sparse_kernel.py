# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Sparse attention: one block of a token's heads against one part of its listed keys."""

import triton
import triton.language as tl

from infercts.kernels.hopper import follow_previous_kernel
from infercts.kernels.latent import softmax_kernel as softmax
from infercts.kernels.latent.keys_kernel import divide, load_pieces, load_v4, load_v32
from infercts.kernels.latent.softmax_kernel import LOG2_E

_OF_A_SOURCE = (
    "slots", "stride_slots_token", "stride_slots_key", "k", "lengths", "stride_lengths", "entries",
    "reciprocal", "shift",
)  # fmt: skip


@triton.jit(
    do_not_specialize=[
        "lse", "stride_lse_token", "stride_lse_head", "has_lse", "sinks", "stride_sinks",
        "has_sinks", "statistics", "heads", "parts", "descale",
        *(f"{source}_{name}" for source in "ab" for name in _OF_A_SOURCE),
    ]
)  # fmt: skip
def attend_sparse(
    q, q_strides, out, out_strides,
    lse, stride_lse_token, stride_lse_head, has_lse, sinks, stride_sinks, has_sinks,
    partial, statistics,
    a_cache, a_strides, a_entries, a_reciprocal, a_shift,
    a_slots, a_stride_slots_token, a_stride_slots_key, a_k, a_lengths, a_stride_lengths,
    b_cache, b_strides, b_entries, b_reciprocal, b_shift,
    b_slots, b_stride_slots_token, b_stride_slots_key, b_k, b_lengths, b_stride_lengths,
    scale, descale, heads, parts,
    FORMAT: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, EDGES: tl.constexpr,
    HOPPER: tl.constexpr,
):  # fmt: skip
    """One loop runs over both sources, so that loading never stops between them."""
    follow_previous_kernel(HOPPER)
    blocks = tl.cdiv(heads, ROWS)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    head = (tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    mask_row = head < heads
    a_length = tl.minimum(tl.load(a_lengths + token * a_stride_lengths), a_k)
    b_length = tl.minimum(tl.load(b_lengths + token * b_stride_lengths), b_k)
    a_slots += token * a_stride_slots_token
    b_slots += token * b_stride_slots_token
    q_rows = q + token * q_strides[0] + head * q_strides[1]
    queries = load_pieces(q_rows, mask_row, q_strides[2], q.dtype.element_ty, EDGES)
    descale = 1.0 if descale is None else tl.load(descale)
    scale *= descale * LOG2_E

    a_tiles = tl.cdiv(a_length, KEYS)
    tiles, part = a_tiles + tl.cdiv(b_length, KEYS), tl.program_id(1)
    maximum, weights, totals = softmax.begin(ROWS, KEYS, EDGES)
    for tile in tl.range(tiles * part // parts, tiles * (part + 1) // parts, disable_licm=True):
        in_a = tile < a_tiles
        listed = tl.where(in_a, tile, tile - a_tiles) * KEYS + tl.arange(0, KEYS)
        offs = listed * tl.where(in_a, a_stride_slots_key, b_stride_slots_key)
        is_listed = listed < tl.where(in_a, a_length, b_length)
        slot = tl.load(tl.where(in_a, a_slots, b_slots) + offs, mask=is_listed)
        visible = is_listed & (slot >= 0)

        entries = tl.where(in_a, a_entries, b_entries)
        number = divide(
            slot, tl.where(in_a, a_reciprocal, b_reciprocal), tl.where(in_a, a_shift, b_shift)
        )
        entry = slot - number * entries
        page = tl.where(in_a, a_cache, b_cache)
        page += number.to(tl.int64) * tl.where(in_a, a_strides[0], b_strides[0])
        if FORMAT == "v4":
            keys = load_v4(page, entry, entries, visible, EDGES)
        elif FORMAT == "v32":
            keys = load_v32(page, entry, visible, EDGES)
        else:
            rows = page + entry.to(tl.int64) * tl.where(in_a, a_strides[1], b_strides[1])
            stride = tl.where(in_a, a_strides[2], b_strides[2])
            keys = load_pieces(rows, visible, stride, q.dtype.element_ty, EDGES)
        score = softmax.scores(queries, keys, scale)
        score = tl.where(visible[None, :], score, float("-inf"))
        maximum, weights, totals = softmax.advance(maximum, weights, totals, score, keys)

    extras = lse, stride_lse_token, stride_lse_head, has_lse, sinks, stride_sinks, has_sinks
    part_row = (token * parts + part) * heads + head
    softmax.finish(
        maximum, weights, totals, descale, token, head, mask_row, parts == 1, part_row,
        out, out_strides, extras, partial, statistics, EDGES,
    )  # fmt: skip
