# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Where a block's rows and keys are, and which keys each row sees.

A row is a (token, head) pair of one KV head, so any GQA ratio fills a tile. Page numbers and token
rows are widened to 64 bits before they meet a stride.
"""

import triton
import triton.language as tl

from infercts.kernels.attention.share_kernel import first_visible


@triton.jit
def locate_rows(block, offs):
    """The token and head of each of a block's rows, and whether the request has that row."""
    first_token, new_tokens, _, kv_head, group, first_row = block
    row = first_row + offs
    token = (first_token + row // group).to(tl.int64)
    return token, kv_head * group + row % group, row < new_tokens * group


@triton.jit
def rows_left(block):
    """The request's rows from this block on."""
    _, new_tokens, _, _, group, first_row = block
    return new_tokens * group - first_row


@triton.jit
def locate_queries(queries, block, offs, offs_dim, SIZE: tl.constexpr):
    q, stride_token, stride_head, stride_dim = queries
    token, head, mask_row = locate_rows(block, offs)
    rows = q + token * stride_token + head * stride_head
    mask = mask_row[:, None] & (offs_dim < SIZE)[None, :]
    return rows[:, None] + offs_dim[None, :].to(tl.int64) * stride_dim, mask


@triton.jit
def seen_by(block, offs, reach):
    """The first and last key that rows see. Rows past the request's end repeat its last."""
    _, new_tokens, cached, _, group, first_row = block
    position = cached + tl.minimum((first_row + offs) // group, new_tokens - 1)
    return first_visible(position, reach), position


@triton.jit
def load_pages(part, offs_key, PAGE: tl.constexpr):
    """Keys of one page share their mask too, so that a thread looks each page up once."""
    pages, stride_page, _, end_key = part
    offs_page = (offs_key.to(tl.uint32) // PAGE).to(tl.int32)  # a signed division takes longer
    mask_page = offs_page < tl.cdiv(end_key, PAGE)
    return tl.load(pages + offs_page * stride_page, mask=mask_page, other=0)


@triton.jit
def head_of(cache, block):
    base, stride_page, stride_slot, stride_head, stride_dim = cache
    return base + block[3] * stride_head, stride_page, stride_slot, stride_dim


@triton.jit
def locate_keys(cache, part, page, offs_key, offs_dim, PAGE: tl.constexpr, SIZE: tl.constexpr):
    """Pointers to the columns `offs_dim` of keys or values, and their mask.

    Only keys that some row sees are loaded: others may hold NaN, which no weight cancels.
    """
    base, stride_page, stride_slot, stride_dim = cache
    _, _, first_key, end_key = part
    tl.assume(stride_page >= 0)  # with no signs, a 64-bit product is one instruction
    tl.assume(stride_slot >= 0)
    slot = (offs_key.to(tl.uint32) % PAGE).to(tl.int64)
    rows = base + slot * stride_slot + page.to(tl.uint32).to(tl.int64) * stride_page
    mask_key = (offs_key - first_key).to(tl.uint32) < (end_key - first_key).to(tl.uint32)
    mask = mask_key[:, None] & (offs_dim < SIZE)[None, :]
    return rows[:, None] + offs_dim[None, :].to(tl.int64) * stride_dim, mask
