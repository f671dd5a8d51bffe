"""The backend `torch`: every operation in plain torch, for a GPU or a CPU."""

from infercts.backends.plain.attention import paged_attention
from infercts.backends.plain.delta import causal_conv, delta_rule
from infercts.backends.plain.indexer import indexer_layer, indexer_logits, topk
from infercts.backends.plain.indexer_writers import indexer_k_store, indexer_q_quantize
from infercts.backends.plain.latent import latent_attention, merge_attention, sparse_attention
from infercts.backends.plain.matmul import quantize, scaled_matmul
from infercts.backends.plain.moe import experts, route
from infercts.backends.plain.mxfp4 import mxfp4_quantize
from infercts.backends.plain.sconv import sconv, sconv_seq_metadata
from infercts.backends.plain.tokenwise import (
    add_rms_norm,
    gated_activation,
    gated_add,
    gated_norm,
    kv_store,
    latent_store,
    rope,
    top_k_top_p,
)
from infercts.protocol import OPERATIONS, Scope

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
    "paged_attention",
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

# These read lengths or masks on the host, which no graph can hold.
_WAITING: tuple[str, ...] = (
    "paged_attention",
    "sconv",
    "indexer_k_store",
    "indexer_logits",
    "indexer_layer",
)
_WAITING += "kv_store", "latent_store"
_WAITING += "delta_rule", "causal_conv"
_WAITING += ("experts",)
_WAITING += ("latent_attention",)
supports = {
    name: Scope(without=("graph",) * (name in _WAITING), opt_in=contract.opt_in)
    for name, contract in OPERATIONS.items()
    if name in __all__
}
