"""FlashInfer's sparse attention over packed keys, which exists for SM12.0 and SM12.1 alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from infercts.backends.peers.latent import SECOND_SOURCE_IN_V4
from infercts.backends.peers.library import Adapter, Requirement, entry
from infercts.protocol import Keys, Limit, Planning, Scope, Scoring
from infercts.protocol.latent import ROTARY_SIZE, VALUE_SIZE

_V4 = "flashinfer.mla.trtllm_batch_decode_sparse_mla_dsv4"
_V32 = "flashinfer.mla.trtllm_batch_decode_with_kv_cache_mla"
_WORKSPACE_BYTES = 128 * 2**20
_UNUSED_HEAD_SIZE = 128  # before the up-projection was folded into q


def plan_sparse(q: Tensor, sources: Sequence[Keys], scoring: Scoring, planning: Planning) -> Tensor:
    return planning.workspace((_WORKSPACE_BYTES,), torch.uint8).zero_()


def sparse_attention(
    q: Tensor, sources: Sequence[Keys], out: Tensor, lse: None, scoring: Scoring, step: Tensor
) -> None:
    (first, *others), sinks = sources, scoring.sinks
    if first.format == "v32":
        k = first.slots.shape[1]
        entry(_V32)(
            q[:, None], first.cache, step, _UNUSED_HEAD_SIZE, VALUE_SIZE, ROTARY_SIZE,
            first.slots[:, None], first.lengths, k, sparse_mla_top_k=k, out=out[:, None],
            bmm1_scale=scoring.scale, sinks=None if sinks is None else [sinks],
        )  # fmt: skip
        return
    extra = {}
    for second in others:
        extra = {
            "compressed_kv_cache": second.cache[:, :, None],
            "extra_sparse_indices": second.slots,
            "extra_sparse_topk_lens": second.lengths,
        }
    entry(_V4)(
        q, first.cache[:, :, None], step, first.slots, out=out, bmm1_scale=scoring.scale,
        sinks=sinks, kv_layout="NHD", swa_topk_lens=first.lengths, **extra,
    )  # fmt: skip


# As vLLM calls it. Other scales than powers of two must be announced, which a call cannot know.
_TILES = Limit(multiple_of=64)
_SCOPE = Scope(
    formats=("v4", "v32"),
    page_sizes=(64,),
    sizes={"heads": Limit(one_of=(16, 32, 64, 128)), "k": _TILES, "second_k": _TILES}
    | {"second_page_size": Limit(one_of=(64, 2), when="two-sources")}
    | SECOND_SOURCE_IN_V4,
    without=("fp8-cache", "any-scales", "lse", "strided-io", "odd-strides"),
    roundings=("fp8-queries", "fp8-weights", "16-bit-partials"),
)
ADAPTER = Adapter(
    sparse_attention,
    (_V4, _V32),
    _SCOPE,
    plan_sparse,
    requires=Requirement(("flashinfer.mla._sparse_mla_sm120",), "FlashInfer 0.7.6 or later"),
)
