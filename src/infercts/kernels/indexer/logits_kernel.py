# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Indexer logits, straight from the pages in either layout."""

import triton
import triton.language as tl

from infercts.kernels.hopper import follow_previous_kernel, unpack_pairs
from infercts.kernels.indexer.page_kernel import scale_offset, value_offset
from infercts.kernels.pieces_kernel import split_pairs


@triton.jit
def _load_scales(page, entry, ENTRIES: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr):
    """Each entry's scale bytes in one int32, the first group's lowest.

    Whole words are loaded, since single bytes cannot be fetched ahead.
    """
    GROUPS: tl.constexpr = SIZE // 32
    LANES: tl.constexpr = 1 if TILE is None else 64 // TILE
    packed = tl.zeros_like(entry)
    for lane in tl.static_range(LANES):
        offset = scale_offset(entry, lane, ENTRIES, SIZE, TILE)
        word = tl.load((page + (offset & -4)).to(tl.pointer_type(tl.int32))) >> (offset & 3) * 8
        for place in tl.static_range(GROUPS // LANES):
            packed |= (word >> 8 * place & 255) << 8 * (place * LANES + lane)
    return packed


@triton.jit
def _scale_bytes(packed, group):
    return packed[:, None] >> (8 * group)[None, :] & 255


@triton.jit
def _unpack(words, scales, NIBBLE: tl.constexpr):
    """One nibble of each 16-bit word, times its scale, in bf16. Exact."""
    code = words >> 4 * NIBBLE
    # In the low end of a bf16, an e2m1 code means its value times 2^-126, the subnormal one too.
    tiny = ((code & 7) << 6 | (code & 8) << 12).to(tl.bfloat16, bitcast=True)
    undo = tl.full([1, 1], 253 << 7, tl.uint16).to(tl.bfloat16, bitcast=True)
    return tiny * undo * scales


@triton.jit
def _unpack_all(words, packed_scales, HOPPER: tl.constexpr):
    """[rows, dimensions] in bf16, with the dimensions in an order of its own.

    In that order, the 32 that one lane unpacks are those that it gives to Hopper's matrix unit.
    """
    exponents = _scale_bytes(packed_scales, tl.arange(0, words.shape[1]) // 8).to(tl.uint16)
    scales = (exponents << 7).to(tl.bfloat16, bitcast=True)
    if HOPPER:
        first, second, third, fourth = unpack_pairs(words, scales)
    else:
        first, second = _unpack(words, scales, 0), _unpack(words, scales, 1)
        third, fourth = _unpack(words, scales, 2), _unpack(words, scales, 3)
    nibbles = tl.join(tl.join(first, second), tl.join(third, fourth)).to(tl.uint16, bitcast=True)
    by_group = nibbles.reshape(words.shape[0], words.shape[1] // 8, 4, 2, 4)
    dims = by_group.permute(0, 2, 4, 1, 3).reshape(words.shape[0], words.shape[1] * 4)
    return dims.to(tl.bfloat16, bitcast=True)  # Triton 3.6 can fail on a dot of a bare reshape


@triton.jit
def _regroup(tile, OUTER: tl.constexpr):
    """Runs of 8 rows, in OUTER groups, are interleaved. That moves no data."""
    runs = tile.reshape(OUTER, tile.shape[0] // OUTER // 8, 8, tile.shape[1])
    return runs.permute(1, 0, 2, 3).reshape(tile.shape)


@triton.jit
def _load_queries(
    values, values_column, scales, scales_column, mask, SIZE: tl.constexpr, SCALED: tl.constexpr,
    HOPPER: tl.constexpr,
):  # fmt: skip
    """What `_products` multiplies by, from a pointer to each head's values and scales."""
    group = tl.arange(0, SIZE // 32)[None, :]
    scale = tl.load(scales[:, None] + group.to(tl.int64) * scales_column, mask[:, None], other=127)
    byte = tl.arange(0, SIZE // 2)[None, :]
    q = tl.load(values[:, None] + byte.to(tl.int64) * values_column, mask[:, None], other=0)
    if SCALED:
        operands = (q, scale)
    else:
        low, high = split_pairs(q.to(tl.uint16))
        operands = _unpack_all(low | high << 8, tl.sum(scale.to(tl.int32) << 8 * group, 1), HOPPER)
    return operands


@triton.jit
def _products(
    q, page, entry, ENTRIES: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr,
    SCALED: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """[keys, heads]. Keys are the rows, so an unwritten one's NaN stays in its own."""
    scales = _load_scales(page, entry, ENTRIES, SIZE, TILE)
    if SCALED:
        byte = tl.arange(0, SIZE // 2)[None, :]
        k = tl.load(page[:, None] + value_offset(entry[:, None], byte, SIZE, TILE))
        k_scales = _scale_bytes(scales, tl.arange(0, SIZE // 32)).to(tl.uint8)
        products = tl.dot_scaled(k, k_scales, "e2m1", q[0].T, q[1], "e2m1")
    else:
        word = tl.arange(0, SIZE // 4)[None, :]
        # Offsets are counted in words from each run of 16 bytes, so that loads stay that wide.
        runs = page[:, None] + value_offset(entry[:, None], word // 8 * 16, SIZE, TILE)
        k = _unpack_all(tl.load(runs.to(tl.pointer_type(tl.uint16)) + word % 8), scales, HOPPER)
        # A warp loads 8 keys from each half of the tile, and multiplies 16 neighbouring rows.
        products = _regroup(tl.dot(_regroup(k, 2), q.T), k.shape[0] // 16)
    return products


@triton.jit
def _fp8_products(q, page, entry, ENTRIES: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr):
    """[keys, heads], and each key's scale, which is positive and so can wait for the sum."""
    scales = tl.load((page + ENTRIES * SIZE).to(tl.pointer_type(tl.float32)) + entry)
    places = value_offset(entry[:, None], tl.arange(0, SIZE)[None, :], 2 * SIZE, TILE)
    return tl.dot(tl.load(page[:, None] + places), q.T), scales


@triton.jit
def _sum_heads(weighted, ROWS: tl.constexpr):
    """[keys, ROWS]. On Hopper, each is summed in one order for any ROWS."""
    by_row = weighted.reshape(weighted.shape[0], weighted.shape[1] // ROWS // 8, 4, ROWS, 2)
    quarters = by_row.permute(0, 3, 2, 1, 4).reshape(
        weighted.shape[0], ROWS, 2, 2, weighted.shape[1] // ROWS // 4
    )
    return tl.sum(tl.sum(tl.sum(quarters, 4), 3), 2)


@triton.jit
def _flat(tile):
    return tile.reshape(tile.shape[0] * tile.shape[1])


# No wide load depends on these, and their alignment varies with the rows of a launch.
_UNSPECIALISED = (
    *("scales", "scales_token", "scales_head", "weights", "weights_token", "heads", "schedule"),
    *("table", "table_row", "ends", "ends_token", "out", "out_row", "blocks", "blocks_row"),
)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def score(
    values, values_token, values_head, values_column,
    scales, scales_token, scales_head, scales_column,
    weights, weights_token, weights_head, cache, cache_page, table, table_row, table_column,
    ends, ends_token, schedule, out, out_row, out_column, blocks, blocks_row, heads,
    SIZE: tl.constexpr, ENTRIES: tl.constexpr, TILE: tl.constexpr,
    SCALED: tl.constexpr, ROLE: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, WIDE_HEADS: tl.constexpr, KEYS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """A program scores one slice of the keys for up to ROWS rows of one request.

    ROLE "source" also writes each candidate block's maximum to `blocks`. "masked" reads there
    which blocks count. For "gather", `table` holds each row's slots of its candidate blocks,
    `ends` its count of columns, and the logits are compact. With fp8, `scales` is None and `cache`
    has the queries' type.
    """
    task = schedule + tl.program_id(0) * 5
    first_row, rows, request = tl.load(task), tl.load(task + 1), tl.load(task + 2)
    start, stop = tl.multiple_of(tl.load(task + 3), KEYS), tl.load(task + 4)
    follow_previous_kernel(HOPPER)  # no kernel writes the schedule
    if rows == 0:
        return
    row = (first_row + tl.arange(0, ROWS)).to(tl.int64)
    end = tl.load(ends + row * ends_token, tl.arange(0, ROWS) < rows, other=0)
    table += (first_row if ROLE == "gather" else request).to(tl.int64) * table_row

    # Rows take turns by pairs of columns, as lanes do. With four, a lane sums a row by itself.
    column = tl.arange(0, ROWS * WIDE_HEADS).to(tl.int64)
    token, head = first_row + column // 2 % ROWS, column // (2 * ROWS) * 2 + column % 2
    live = (token < first_row + rows) & (head < heads)
    weight = tl.load(weights + token * weights_token + head * weights_head, live, other=0)
    values += token * values_token + head * values_head
    if scales is None:
        dimension = tl.arange(0, SIZE)[None, :].to(tl.int64)
        q = tl.load(values[:, None] + dimension * values_column, live[:, None], other=0.0)
    else:
        q = _load_queries(
            values, values_column, scales + token * scales_token + head * scales_head,
            scales_column, live, SIZE, SCALED, HOPPER,
        )  # fmt: skip

    for first_key in range(start, stop, KEYS):
        key = first_key + tl.arange(0, KEYS)
        if ROLE == "gather":
            slot = tl.load(table + key // BLOCK, key < stop, other=0) + key % BLOCK
            page, entry = slot // ENTRIES, slot % ENTRIES
        elif ENTRIES % KEYS == 0:
            page = tl.load(table + first_key // ENTRIES * table_column) + tl.zeros_like(key)
            entry = tl.arange(0, KEYS) + (first_key % ENTRIES if ENTRIES > KEYS else 0)
        else:
            page = tl.load(table + key // ENTRIES * table_column, key < stop, other=0)
            entry = key % ENTRIES
        page = cache + page.to(tl.int64) * cache_page
        if scales is None:
            products, key_scales = _fp8_products(q, page, entry, ENTRIES, SIZE, TILE)
        else:
            products = _products(q, page, entry, ENTRIES, SIZE, TILE, SCALED, HOPPER)
        logits = _sum_heads(tl.maximum(products, 0) * weight[None, :], ROWS)
        if scales is None:
            logits *= key_scales[:, None]

        visible = key[:, None] < end[None, :]
        if ROLE == "masked":
            marks = blocks + row[None, :] * blocks_row + key[:, None] // BLOCK
            logits = tl.where(tl.load(marks, visible, other=0) > 0, logits, -float("inf"))
        elif ROLE == "source":
            seen = tl.where(visible, logits, -float("inf")).reshape(KEYS // BLOCK, BLOCK, ROWS)
            block = (first_key // BLOCK + tl.arange(0, KEYS // BLOCK))[:, None]
            newest = (block + 1) * BLOCK >= end[None, :]
            maxima = tl.where(newest, float("inf"), tl.max(seen, 1))
            tl.store(
                blocks + row[None, :] * blocks_row + block, maxima, block * BLOCK < end[None, :]
            )
        places = row[None, :] * out_row + key[:, None].to(tl.int64) * out_column
        # Flat, each lane stores what it summed. For AMD, Triton 3.6 cannot reshape pointers.
        tl.store(out + _flat(places), _flat(logits), _flat(visible))
