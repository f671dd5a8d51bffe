"""The project's own Triton kernels, as a backend."""

from torch import Tensor

from infercts.kernels.attention.launch import paged_attention
from infercts.kernels.attention.plan import Plan, Scratch, SegmentPlanner
from infercts.kernels.sconv.launch import sconv, sconv_seq_metadata
from infercts.protocol import AttentionBatch, Planning, Scoring

__all__ = ["paged_attention", "plan_attention", "sconv", "sconv_seq_metadata"]


def plan_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    batch: AttentionBatch,
    scoring: Scoring,
    planning: Planning,
) -> Plan:
    """The segments that `planning` asks for, or else the segment policy's."""
    tokens, query_heads, k_size = q.shape
    kv_heads, v_size = v_cache.shape[2:]
    if planning.splits == 1:
        return Plan(planning.target)
    if planning.splits is not None:
        scratch = Scratch.allocate(planning.workspace, tokens, query_heads, planning.splits, v_size)
        return Plan(planning.target, scratch)
    requests = len(batch.seq_lens)
    planner = SegmentPlanner(
        planning.target,
        planning.workspace,
        query_heads=query_heads,
        kv_heads=kv_heads,
        k_size=k_size,
        v_size=v_size,
        max_requests=requests,
        drafts=max(batch.max_query_len - 1, 0),
    )
    return planner.plan(requests, tokens, batch.max_query_len, windowed=scoring.window is not None)
