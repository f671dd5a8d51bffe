"""The backend `torch`: every operation in plain torch, for a GPU or a CPU."""

from infercts.backends.plain.attention import paged_attention
from infercts.backends.plain.indexer import indexer_layer, indexer_logits, topk
from infercts.backends.plain.indexer_writers import indexer_k_store, indexer_q_quantize
from infercts.backends.plain.mxfp4 import mxfp4_quantize
from infercts.backends.plain.sconv import sconv, sconv_seq_metadata
from infercts.protocol import OPERATIONS, Scope

__all__ = [
    "indexer_k_store",
    "indexer_layer",
    "indexer_logits",
    "indexer_q_quantize",
    "mxfp4_quantize",
    "paged_attention",
    "sconv",
    "sconv_seq_metadata",
    "supports",
    "topk",
]

# These read lengths or masks on the host, which no graph can hold.
_WAITING = "paged_attention", "sconv", "indexer_k_store", "indexer_logits", "indexer_layer"
supports = {
    name: Scope(without=("graph",) * (name in _WAITING), opt_in=contract.opt_in)
    for name, contract in OPERATIONS.items()
    if name in __all__
}
