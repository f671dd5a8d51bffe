"""What the indexer's operations require of their arguments."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infercts.kernels.arguments import (
    INDEX_TYPES,
    Operands,
    power_of_two_above,
    require,
    require_count,
)
from infercts.protocol import IndexerBatch, IndexerQueries, PageLayout, Selection

HEAD_SIZES = (64, 128)
MOST_HEADS = 128
MOST_K = 8192
_MOST_BLOCK, _MOST_POOL = 32, 8192
BYTES, INT32 = (torch.uint8,), (torch.int32,)
_KEY_TYPES = {None: torch.uint8, "e4m3fn": torch.float8_e4m3fn, "e4m3fnuz": torch.float8_e4m3fnuz}


@dataclass(frozen=True)
class Pages:
    """A cache's geometry, as the kernels take it."""

    entries: int
    head_size: int
    tile: int | None
    dtype: torch.dtype  # of the values: an fp8 type, or uint8 for MXFP4


def strides_of(scales: Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0) if scales is None else scales.stride()


def require_head_size(name: str, size: int) -> None:
    require(size in HEAD_SIZES, f"{name} has heads of {size} elements, not of 64 or 128")


def check_cache(operands: Operands, cache: Tensor, layout: PageLayout, head_size: int) -> Pages:
    operands.check("cache", cache, "pages, entries, entry bytes", BYTES)
    _, entries, entry_bytes = cache.shape
    require(
        layout.fp8 in _KEY_TYPES,
        f"the layout's fp8 must be None, 'e4m3fn' or 'e4m3fnuz', not {layout.fp8!r}",
    )
    wanted = head_size + 4 if layout.fp8 else head_size // 2 + head_size // 32
    require(
        entry_bytes == wanted,
        f"cache has {entry_bytes} bytes an entry, but a head of {head_size} takes {wanted}",
    )
    require(
        entries >= 2 and entries == power_of_two_above(entries),
        f"cache has {entries} entries a page, but must have a power of two from 2 on",
    )
    require(
        cache.stride()[1:] == (entry_bytes, 1),
        f"each page of cache must be contiguous, but its strides are {cache.stride()}",
    )
    require(
        cache.stride(0) % 4 == 0 and cache.storage_offset() % 4 == 0,
        "each page of cache must start at a multiple of 4 bytes",
    )
    require(
        layout.kind in ("natural", "preshuffled"),
        f"the layout must be 'natural' or 'preshuffled', not {layout.kind!r}",
    )
    tile = layout.tile(head_size)
    require(
        entries % (tile or 1) == 0,
        f"preshuffled pages need a multiple of {tile} entries, but cache has {entries}",
    )
    return Pages(entries, head_size, tile, _KEY_TYPES[layout.fp8])


def check_queries(operands: Operands, queries: IndexerQueries) -> int:
    """Returns the head size."""
    operands.check("values", queries.values, "tokens, heads, value bytes", _KEY_TYPES.values())
    operands.check("weights", queries.weights, "tokens, heads", (torch.float32,))
    _, heads, value_bytes = queries.values.shape
    require(1 <= heads <= MOST_HEADS, f"there must be 1 to {MOST_HEADS} heads, not {heads}")
    if queries.values.dtype != torch.uint8:
        require(queries.scales is None, "scales must be None with fp8 values")
        require_head_size("values", value_bytes)
        return value_bytes
    require(queries.scales is not None, "uint8 values are MXFP4, which needs scales")
    assert queries.scales is not None
    operands.check("scales", queries.scales, "tokens, heads, groups", BYTES)
    groups = queries.scales.shape[2]
    require_head_size("values", 2 * value_bytes)
    require(
        groups * 16 == value_bytes,
        f"scales has {groups} bytes a head, but values has {value_bytes // 16} groups",
    )
    return 2 * value_bytes


def check_step(
    operands: Operands,
    queries: IndexerQueries,
    cache: Tensor,
    layout: PageLayout,
    batch: IndexerBatch,
) -> Pages:
    pages = check_cache(operands, cache, layout, check_queries(operands, queries))
    require(
        queries.values.dtype == pages.dtype,
        f"values has dtype {queries.values.dtype}, but the layout's keys need {pages.dtype}",
    )
    operands.check("ends", batch.ends, "tokens", INT32)
    operands.check("block_table", batch.block_table, "requests, table width", INDEX_TYPES)
    operands.check("query_start_loc", batch.query_start_loc, "requests + 1", INDEX_TYPES)
    requests, starts = len(batch.block_table), len(batch.query_start_loc)
    require(
        starts == requests + 1,
        f"query_start_loc has {starts} elements, but block_table has {requests} requests",
    )
    require_count("ratio", batch.ratio, least=1)
    for name in "num_decodes", "max_query_len", "max_seq_len":
        require_count(name, getattr(batch, name))
    require(
        batch.num_decodes <= requests,
        f"num_decodes is {batch.num_decodes}, but there are {requests} requests",
    )
    return pages


def require_k(k: int) -> None:
    require(0 <= k <= MOST_K, f"k must be from 0 to {MOST_K}, not {k}")


def check_selection(operands: Operands, selection: Selection, pages: Pages) -> None:
    require_k(selection.k)
    if selection.candidates is None:
        return
    operands.check("candidates", selection.candidates, "tokens, pool", INT32)
    pool, block = selection.candidates.shape[1], selection.block
    require(
        pool == power_of_two_above(pool) <= _MOST_POOL,
        f"the pool of candidates must be a power of two up to {_MOST_POOL}, not {pool}",
    )
    require_count("the candidate block", block, least=1)
    require(
        pages.entries % block == 0 and block <= _MOST_BLOCK,
        f"the candidate block must divide a page's {pages.entries} entries and be at most "
        f"{_MOST_BLOCK}, not {block}",
    )
