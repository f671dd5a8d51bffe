"""The project's own Triton kernels, as a backend."""

from torch import Tensor

from infercts.kernels.arguments import Operands
from infercts.kernels.attention.launch import paged_attention
from infercts.kernels.attention.plan import Plan, Scratch
from infercts.kernels.attention.shares import plan_shares
from infercts.kernels.attention.validate import validate_inputs
from infercts.kernels.delta.launch import causal_conv, delta_rule, plan_delta
from infercts.kernels.indexer import plan as indexer_plan
from infercts.kernels.indexer.layers import indexer_layer, indexer_logits
from infercts.kernels.indexer.quantize import indexer_k_store, indexer_q_quantize, mxfp4_quantize
from infercts.kernels.indexer.topk import topk
from infercts.kernels.indexer.validate import check_selection, check_step
from infercts.kernels.latent.launch import latent_attention, merge_attention, sparse_attention
from infercts.kernels.latent.plan import plan_latent, plan_sparse
from infercts.kernels.matmul.launch import scaled_matmul
from infercts.kernels.matmul.quantize import quantize
from infercts.kernels.moe.experts import experts
from infercts.kernels.moe.packing import pack_experts
from infercts.kernels.moe.plan import plan_experts
from infercts.kernels.moe.route import route
from infercts.kernels.sconv.launch import sconv, sconv_seq_metadata
from infercts.kernels.tokenwise.gates import gated_activation, gated_add
from infercts.kernels.tokenwise.norms import add_rms_norm, gated_norm
from infercts.kernels.tokenwise.rope import rope
from infercts.kernels.tokenwise.sampling import top_k_top_p
from infercts.kernels.tokenwise.stores import kv_store, latent_store
from infercts.protocol import (
    OPERATIONS,
    AttentionBatch,
    IndexerBatch,
    IndexerQueries,
    PageLayout,
    Planning,
    Scope,
    Scoring,
    Selection,
)

__all__ = [
    "add_rms_norm",
    "causal_conv",
    "delta_rule",
    "experts",
    "gated_activation",
    "gated_add",
    "gated_norm",
    "indexer_k_store",
    "indexer_layer",
    "indexer_logits",
    "indexer_q_quantize",
    "kv_store",
    "latent_attention",
    "latent_store",
    "merge_attention",
    "mxfp4_quantize",
    "pack_experts",
    "paged_attention",
    "plan_attention",
    "plan_delta",
    "plan_experts",
    "plan_indexer",
    "plan_latent",
    "plan_sparse",
    "quantize",
    "rope",
    "route",
    "scaled_matmul",
    "sconv",
    "sconv_seq_metadata",
    "sparse_attention",
    "supports",
    "top_k_top_p",
    "topk",
]

supports = {
    name: Scope(opt_in=contract.opt_in) for name, contract in OPERATIONS.items() if contract.opt_in
}
supports["experts"] = Scope(roundings=("quantized-activations", "fp4-activations"))


def plan_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    batch: AttentionBatch,
    scoring: Scoring,
    planning: Planning,
) -> Plan:
    """The segments that `planning` asks for, or else shares of equal work."""
    target, workspace, splits = planning.target, planning.workspace, planning.splits
    validate_inputs(Operands(), q, k_cache, v_cache, batch, scoring)
    if splits is None:
        return plan_shares(q, k_cache, v_cache, batch, scoring, target, workspace)
    if splits == 1:
        return Plan(target)
    return Plan(target, Scratch.allocate(workspace, len(q), q.shape[1], splits, v_cache.shape[3]))


def plan_indexer(
    queries: IndexerQueries,
    cache: Tensor,
    layout: PageLayout,
    batch: IndexerBatch,
    selection: Selection | None,
    planning: Planning,
) -> indexer_plan.Plan:
    """For the layers that share `batch` and `selection`; with no selection, for logits alone."""
    operands = Operands()
    pages = check_step(operands, queries, cache, layout, batch)
    if selection is not None:
        check_selection(operands, selection, pages)
    planner = indexer_plan.IndexerPlanner(
        planning, queries.weights.shape[1], selection, bool(layout.fp8)
    )
    plan = planner.plan(batch)
    planner.lock()
    return plan
