# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Indexer logits, straight from the pages in either layout."""

import triton
import triton.language as tl

from infercts.kernels.indexer.page_kernel import scale_offset, value_offset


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
        word = tl.load((page + offset // 4 * 4).to(tl.pointer_type(tl.int32))) >> offset % 4 * 8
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
def _unpack_all(words, packed_scales):
    """Four bf16 matrices, which hold every fourth dimension each."""
    exponents = _scale_bytes(packed_scales, tl.arange(0, words.shape[1]) // 8).to(tl.uint16)
    scales = (exponents << 7).to(tl.bfloat16, bitcast=True)
    return (
        _unpack(words, scales, 0),
        _unpack(words, scales, 1),
        _unpack(words, scales, 2),
        _unpack(words, scales, 3),
    )


@triton.jit
def _load_queries(
    values, values_column, scales, scales_column, mask, SIZE: tl.constexpr, SCALED: tl.constexpr
):
    """What `_products` multiplies by, from a pointer to each head's values and scales."""
    group = tl.arange(0, SIZE // 32)[None, :]
    scale = tl.load(scales[:, None] + group.to(tl.int64) * scales_column, mask[:, None], other=127)
    byte = tl.arange(0, SIZE // 2)[None, :]
    q = tl.load(values[:, None] + byte.to(tl.int64) * values_column, mask[:, None], other=0)
    if SCALED:
        operands = (q, scale)
    else:
        low, high = q.to(tl.uint16).reshape(q.shape[0], SIZE // 4, 2).split()
        operands = _unpack_all(low | high << 8, tl.sum(scale.to(tl.int32) << 8 * group, 1))
    return operands


@triton.jit
def _products(
    q, page, entry, ENTRIES: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr,
    SCALED: tl.constexpr,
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
        k = _unpack_all(tl.load(runs.to(tl.pointer_type(tl.uint16)) + word % 8), scales)
        products = tl.dot(k[0], q[0].T)
        for nibble in tl.static_range(1, 4):
            products = tl.dot(k[nibble], q[nibble].T, products)
    return products


@triton.jit(do_not_specialize=["out_row", "table_row", "blocks_row"])
def score(
    values, values_token, values_head, values_column,
    scales, scales_token, scales_head, scales_column,
    weights, weights_token, weights_head, cache, cache_page, table, table_row, table_column,
    ends, ends_token, schedule, out, out_row, out_column, blocks, blocks_row,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ENTRIES: tl.constexpr, TILE: tl.constexpr,
    SCALED: tl.constexpr, ROLE: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, WIDE_HEADS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A program scores one slice of the keys for up to ROWS rows of one request.

    ROLE "source" also writes each candidate block's maximum to `blocks`. "masked" reads there
    which blocks count. For "gather", `table` holds each row's slots of its candidate blocks,
    `ends` its count of columns, and the logits are compact.
    """
    task = schedule + tl.program_id(0) * 5
    first_row, rows, request = tl.load(task), tl.load(task + 1), tl.load(task + 2)
    start, stop = tl.multiple_of(tl.load(task + 3), KEYS), tl.load(task + 4)
    if rows == 0:
        return
    row = (first_row + tl.arange(0, ROWS)).to(tl.int64)
    end = tl.load(ends + row * ends_token, tl.arange(0, ROWS) < rows, other=0)
    table += (first_row if ROLE == "gather" else request).to(tl.int64) * table_row

    column = tl.arange(0, ROWS * WIDE_HEADS).to(tl.int64)
    token, head = first_row + column // WIDE_HEADS, column % WIDE_HEADS
    live = (column // WIDE_HEADS < rows) & (head < HEADS)
    weight = tl.load(weights + token * weights_token + head * weights_head, live, other=0)
    q = _load_queries(
        values + token * values_token + head * values_head, values_column,
        scales + token * scales_token + head * scales_head, scales_column, live, SIZE, SCALED,
    )  # fmt: skip

    for first_key in range(start, stop, KEYS):
        key = first_key + tl.arange(0, KEYS)
        if ROLE == "gather":
            slot = tl.load(table + key // BLOCK, key < stop, other=0) + key % BLOCK
            page, entry = slot // ENTRIES, slot % ENTRIES
        elif ENTRIES % KEYS == 0:
            page = tl.load(table + first_key // ENTRIES * table_column) + tl.zeros_like(key)
            entry = key % ENTRIES
        else:
            page = tl.load(table + key // ENTRIES * table_column, key < stop, other=0)
            entry = key % ENTRIES
        page = cache + page.to(tl.int64) * cache_page
        products = _products(q, page, entry, ENTRIES, SIZE, TILE, SCALED)
        weighted = tl.maximum(products, 0) * weight[None, :]
        logits = tl.sum(weighted.reshape(KEYS, ROWS, WIDE_HEADS), 2)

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
        tl.store(
            out + row[None, :] * out_row + key[:, None].to(tl.int64) * out_column, logits, visible
        )
