# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment"
"""Sparse attention: one block of a token's heads against one part of its listed keys."""

import triton
import triton.language as tl

from infercts.kernels.hopper import follow_previous_kernel
from infercts.kernels.latent.keys_kernel import divide, place_keys
from infercts.kernels.latent.softmax_kernel import LOG2_E, finish

_OF_A_SOURCE = (
    "slots", "stride_slots_token", "stride_slots_key", "k", "lengths", "stride_lengths", "entries",
    "reciprocal", "shift",
)  # fmt: skip
UNSPECIALISED = [
    "lse", "stride_lse_token", "stride_lse_head", "has_lse", "sinks", "stride_sinks", "has_sinks",
    "statistics", "heads", "parts", "descale",
    *(f"{source}_{name}" for source in "ab" for name in _OF_A_SOURCE),
]  # fmt: skip


@triton.jit
def _either(is_first, first, second):
    chosen = ()
    for i in tl.static_range(len(first)):
        chosen += (tl.where(is_first, first[i], second[i]),)
    return chosen


@triton.jit
def _locate(source, tile, offs_key, FORMAT: tl.constexpr):
    """The second source's tiles follow the first's, so that loading never stops between them."""
    a, b, a_tiles = source
    in_a = tile < a_tiles
    slots, stride_slots, length = _either(in_a, a[0], b[0])
    cache, entries, reciprocal, shift = _either(in_a, a[1], b[1])
    stride_page, stride_entry, stride_column = _either(in_a, a[2], b[2])
    listed = tl.where(in_a, tile, tile - a_tiles) * offs_key.shape[0] + offs_key
    slot = tl.load(slots + listed * stride_slots, mask=listed < length)
    number = divide(slot, reciprocal, shift)
    page, entry = cache + number.to(tl.int64) * stride_page, slot - number * entries
    places = place_keys(page, entry, entries, stride_entry, stride_column, FORMAT)
    return places, (listed < length) & (slot >= 0)


@triton.jit
def _hide(score, source, tile, offs_row, offs_key, exists):
    return tl.where(exists[None, :], score, float("-inf"))


@triton.jit(do_not_specialize=UNSPECIALISED)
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
    INDICES: tl.constexpr, SWEEP: tl.constexpr, STORE: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    follow_previous_kernel(HOPPER)
    blocks = tl.cdiv(heads, ROWS)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    head = (tl.program_id(0) % blocks * ROWS + INDICES(ROWS)).to(tl.int64)
    mask_row = head < heads
    a_length = tl.minimum(tl.load(a_lengths + token * a_stride_lengths), a_k)
    b_length = tl.minimum(tl.load(b_lengths + token * b_stride_lengths), b_k)
    a_slots += token * a_stride_slots_token
    b_slots += token * b_stride_slots_token
    q_rows = q + token * q_strides[0] + head * q_strides[1]
    descale = 1.0 if descale is None else tl.load(descale)
    scale *= descale * LOG2_E

    a_tiles = tl.cdiv(a_length, KEYS)
    tiles, part = a_tiles + tl.cdiv(b_length, KEYS), tl.program_id(1)
    a_list = a_slots, a_stride_slots_key, a_length
    b_list = b_slots, b_stride_slots_key, b_length
    a = a_list, (a_cache, a_entries, a_reciprocal, a_shift), a_strides
    b = b_list, (b_cache, b_entries, b_reciprocal, b_shift), b_strides
    sums = SWEEP(
        q_rows, q_strides[2], mask_row, (a, b, a_tiles),
        tiles * part // parts, tiles * (part + 1) // parts, scale,
        _locate, _hide, FORMAT, KEYS, EDGES,
    )  # fmt: skip

    extras = lse, stride_lse_token, stride_lse_head, has_lse, sinks, stride_sinks, has_sinks
    part_row = (token * parts + part) * heads + head
    finish(
        sums, descale, token, head, mask_row, parts == 1, part_row,
        out, out_strides, extras, partial, statistics, STORE, EDGES,
    )  # fmt: skip
