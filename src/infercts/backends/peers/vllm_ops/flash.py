"""vLLM's build of FlashAttention, in the version that vLLM chooses for the card."""

from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from infercts.backends.peers.attention import FP8_DOTS, varlen_arguments
from infercts.backends.peers.chunks import with_chunks
from infercts.backends.peers.library import Adapter, entry
from infercts.protocol import AttentionBatch, Limit, Planning, Scope, Scoring

_ATTENTION = "vllm.vllm_flash_attn.flash_attn_varlen_func"
_VERSION = "vllm.v1.attention.backends.fa_utils.get_flash_attn_version"
_KERNELS = {2: ("torch.ops._vllm_fa2_C.varlen_fwd",), 3: ("torch.ops._vllm_fa3_C.fwd",)}
_HEAD_SIZES = tuple(range(8, 257, 8))
_HEADS_WITH_SINKS = Limit(most=64, when="sinks")
_FP8_HEADS = Limit(multiple_of=16, when="fp8-queries")


def plan_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    batch: AttentionBatch,
    scoring: Scoring,
    planning: Planning,
) -> dict[str, Any]:
    """Keywords for the launch. 0 splits leaves their count to FlashAttention."""
    sinks, splits = scoring.sinks, planning.splits or 0
    sizes = {"head_size": q.shape[2], "head_size_v": v_cache.shape[3]}
    version = entry(_VERSION)(**sizes, has_sinks=sinks is not None)
    step = {"fa_version": version, "num_splits": int(splits == 1) if version == 2 else splits}
    if sinks is not None:
        step["s_aux"] = planning.workspace(sinks.shape, torch.bfloat16).copy_(sinks)
    return step


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    batch: AttentionBatch,
    scoring: Scoring,
    step: dict[str, Any],
) -> None:
    arguments = varlen_arguments(q, k_cache, v_cache, out, batch, scoring)
    for name in "q_descale", "k_descale", "v_descale":
        if arguments[name] is not None:
            arguments[name] = arguments[name].expand(len(batch.seq_lens), k_cache.shape[2])
    entry(_ATTENTION)(**arguments, **step, max_seqlen_k=batch.max_seq_len)


def adapter(sinks: bool) -> Adapter:
    """Sinks come in bf16 only, and never with heads of two sizes: a scope of their own."""
    version = entry(_VERSION)()
    if version is None or (sinks and version == 2):
        raise RuntimeError(f"vLLM has no FlashAttention{' with sinks' * sinks} for this GPU")
    # It checks for unit last strides, and reads an fp8 cache only with fp8 queries.
    without: tuple[str, ...] = "odd-strides", "fp8-cache"
    if sinks:
        scope = Scope(
            dtypes=("bfloat16",),
            head_sizes=_HEAD_SIZES,
            sizes={"heads": _HEADS_WITH_SINKS},
            without=(*without, "diffkv"),
        )
    else:
        pairs = {2: (), 3: ((192, 128), (64, 128))}.get(version, ((192, 128),))
        without += ("sinks",) if pairs else ("sinks", "diffkv")
        scope = Scope(head_sizes=(*_HEAD_SIZES, *pairs), without=without)
    if version == 3:
        scope = structs.replace(
            scope,
            formats=("fp8-to-bfloat16",),
            sizes=scope.sizes | {"k_size": _FP8_HEADS},
            opt_in=("fp8-queries",),
            roundings=FP8_DOTS,
        )
    calls = _ATTENTION, *_KERNELS.get(version, ())
    return with_chunks(Adapter(paged_attention, calls, scope, plan_attention))
