# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The work-balanced split: blocks of rows lie in one line, which is cut into equal shares.

A block takes one place in the line for each key tile of its request. Every program works this out
from the lengths on the device, so a graph can replay with any. A share may cut two blocks, its
first and its last. Their partial results go to its two scratch segments.

`blocking` is None if no request has more than one block. Otherwise it holds the query heads of a KV
head, the rows of a block, and how many blocks fill the card twice. `reach` holds the size of the
window or the chunk, and whether it is a chunk.
"""

import triton
import triton.language as tl

# Starting and ending a large block takes about as long as this many tiles.
_BLOCK_PLACES = tl.constexpr(2)


@triton.jit
def first_visible(position, reach):
    span, is_chunked = reach
    first = position * 0
    if span is not None:
        # No branch: behind one, Triton 3.9 forgets that the caches are aligned.
        chunk_start = tl.maximum(position, 0) // span * span
        first = tl.where(is_chunked, chunk_start, tl.maximum(position - span + 1, 0))
    return first


@triton.jit
def measure(new_tokens, keys, reach, blocking, KEYS: tl.constexpr):
    """A request's first tile, the places of each of its blocks, and its blocks in and off the line.

    Rows with no key still take a place, since they need their zeros.
    """
    first_key = first_visible(keys - new_tokens, reach)
    first_tile = first_key // KEYS
    places = tl.maximum(tl.cdiv(keys, KEYS) - first_tile, 1)
    blocks = (new_tokens > 0).to(tl.int32)
    lined = blocks
    if blocking is not None:
        group, rows, many_blocks = blocking
        places += _BLOCK_PLACES
        blocks = tl.cdiv(new_tokens * group, rows)
        # Blocks stay off the line where they fill the card by themselves, because they then read
        # the same keys at the same time, and where their lengths differ by more than half.
        is_narrow = (blocks < many_blocks) & (keys - first_key >= 2 * new_tokens)
        lined = tl.where((blocks == 1) | is_narrow, blocks, 0)
    return first_tile, places, lined, blocks - lined


@triton.jit
def measure_all(request, lengths, reach, blocking, KEYS: tl.constexpr):
    """`measure` for a vector of requests, which may run past the last one."""
    starts, stride_starts, seq_lens, stride_seq_lens, requests = lengths
    exists = request < requests
    first_token = tl.load(starts + request * stride_starts, mask=exists, other=0)
    end_token = tl.load(starts + (request + 1) * stride_starts, mask=exists, other=0)
    keys = tl.load(seq_lens + request * stride_seq_lens, mask=exists, other=0)
    return measure(end_token - first_token, keys, reach, blocking, KEYS)


@triton.jit
def share_size(all_places, shares, blocking):
    return tl.maximum(tl.cdiv(all_places, shares), 1 if blocking is None else 2 * _BLOCK_PLACES)


@triton.jit
def first_after(passed, places):
    """The first request that is not `passed`, and where it begins in the line."""
    return tl.sum(passed.to(tl.int32)), tl.sum(tl.where(passed, places, 0))


@triton.jit
def segment_of(share, is_first_part):
    return 2 * share + tl.cast(is_first_part, tl.int32)
