"""aiter's Triton attention, which chooses its own splits and allocates their scratch."""

from torch import Tensor

from infercts.backends.peers.attention import FP8_DOTS, varlen_arguments
from infercts.backends.peers.chunks import with_chunks
from infercts.backends.peers.library import Adapter, entry
from infercts.protocol import AttentionBatch, Scope, Scoring

_ATTENTION = "aiter.ops.triton.attention.unified_attention.unified_attention"


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    batch: AttentionBatch,
    scoring: Scoring,
    step: None,
) -> None:
    arguments = varlen_arguments(q, k_cache, v_cache, out, batch, scoring)
    entry(_ATTENTION)(**arguments, sinks=scoring.sinks, max_seqlen_k=batch.max_seq_len)


# The kernel has one head size, and takes no stride for a head's elements. In a decode step it
# takes row n for request n's. Its launcher asserts that a page divides a tile.
_SCOPE = Scope(
    page_sizes=(16, 32, 64, 128, 256),
    without=("diffkv", "odd-strides", "empty-requests"),
    opt_in=("fp8-queries",),
    roundings=FP8_DOTS,
)
ADAPTER = with_chunks(Adapter(paged_attention, (_ATTENTION,), _SCOPE))
