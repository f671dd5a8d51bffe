# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment, var-annotated, misc"
"""Numbers the tiles of a batch's requests, with no table and no count from the host.

Request r's tiles take the numbers from start // TOKENS + r on. That leaves room for all of them,
and at most one number unused, so the batch needs tokens // TOKENS + requests numbers.
"""

import triton
import triton.language as tl

_SEARCHED = tl.constexpr(128)  # requests at a time


def tile_count(tokens: int, requests: int, tile_tokens: int) -> int:
    return tokens // tile_tokens + requests


@triton.jit
def first_tile(request, start, TOKENS: tl.constexpr):
    return start // TOKENS + request


@triton.jit
def request_of_tile(tile, starts, stride_starts, requests, TOKENS: tl.constexpr):
    request = -1
    for first in range(0, requests, _SEARCHED):
        offs_request = first + tl.arange(0, _SEARCHED)
        mask = offs_request < requests
        start = tl.load(starts + offs_request * stride_starts, mask=mask, other=0)
        request += tl.sum((mask & (first_tile(offs_request, start, TOKENS) <= tile)).to(tl.int32))
    return request
