# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The work-balanced split: all requests' key tiles lie in one line, which is cut into equal shares.

Every program works this out from the lengths on the device, so a graph can replay with any. A share
may cut two requests, its first and its last. Their partial results go to its two scratch segments.
"""

import triton
import triton.language as tl


@triton.jit
def tile_range(first_position, end_key, window, KEYS: tl.constexpr):
    """For queries from `first_position` on: the first key that they see, and their tiles' range."""
    first_key = 0
    if window is not None:
        first_key = tl.maximum(first_position - window + 1, 0)
    return first_key, first_key // KEYS, tl.cdiv(end_key, KEYS)


@triton.jit
def request_tiles(new_tokens, keys, window, KEYS: tl.constexpr):
    """A request's first tile, and how many it has. Rows with no key still need their zeros."""
    _, first_tile, end_tile = tile_range(keys - new_tokens, keys, window, KEYS)
    return first_tile, tl.where(new_tokens > 0, tl.maximum(end_tile - first_tile, 1), 0)


@triton.jit
def line_up(
    starts, stride_starts, seq_lens, stride_seq_lens, requests, window,
    KEYS: tl.constexpr, REQUESTS: tl.constexpr,
):  # fmt: skip
    """Each request's count of tiles, and where they end in the line."""
    request = tl.arange(0, REQUESTS)
    exists = request < requests
    first_token = tl.load(starts + request * stride_starts, mask=exists, other=0)
    end_token = tl.load(starts + (request + 1) * stride_starts, mask=exists, other=0)
    keys = tl.load(seq_lens + request * stride_seq_lens, mask=exists, other=0)
    _, tiles = request_tiles(end_token - first_token, keys, window, KEYS)
    return tiles, tl.cumsum(tiles, 0)


@triton.jit
def first_after(passed, tiles):
    """The first request that is not `passed`, and where its tiles begin in the line."""
    return tl.sum(passed.to(tl.int32)), tl.sum(tl.where(passed, tiles, 0))


@triton.jit
def segment_of(share, is_first_part):
    return 2 * share + is_first_part.to(tl.int32)
