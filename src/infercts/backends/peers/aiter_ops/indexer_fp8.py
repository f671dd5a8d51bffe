"""aiter's K store and paged logits for the fp8 cache, in the preshuffled order that vLLM uses."""

from torch import Tensor

from infercts.backends.peers.indexer import SCALE_FORMAT, WRITERS_OPT_IN, k_store_with, kept, owners
from infercts.backends.peers.library import Adapter, entry
from infercts.backends.plain.indexer_fp8 import dtype_of
from infercts.protocol import (
    IndexerBatch,
    IndexerQueries,
    Limit,
    PageLayout,
    Planning,
    Scope,
    Selection,
)

_K_STORE = "aiter.ops.cache.indexer_k_quant_and_cache"
_LOGITS = "aiter.ops.triton.attention.pa_mqa_logits.deepgemm_fp8_paged_mqa_logits"


def _store(keys: Tensor, cache: Tensor, slots: Tensor, layout: PageLayout) -> None:
    typed = cache.view(dtype_of(layout))
    entry(_K_STORE)(keys, typed, slots, keys.shape[1], SCALE_FORMAT, preshuffle=True)


def plan_indexer(
    queries: IndexerQueries,
    cache: Tensor,
    layout: PageLayout,
    batch: IndexerBatch,
    selection: Selection | None,
    planning: Planning,
) -> tuple[Tensor, Tensor]:
    """Each row is a request of its own, with its end and its pages."""
    return kept(planning, batch.ends), kept(planning, batch.block_table[owners(batch)])


def indexer_logits(
    queries: IndexerQueries,
    cache: Tensor,
    layout: PageLayout,
    out: Tensor,
    batch: IndexerBatch,
    step: tuple[Tensor, Tensor],
) -> None:
    if out.numel():
        operands = queries.values.unsqueeze(1), cache.unsqueeze(2), queries.weights
        entry(_LOGITS)(
            *operands, out, *step, out.shape[1], Preshuffle=True, KVBlockSize=cache.shape[1]
        )


_WITHOUT = "mxfp4-cache", "natural"
# The store takes no stride for the pages. vLLM gathers a prefill's keys for another kernel.
K_STORE = Adapter(
    k_store_with(_store),
    (_K_STORE,),
    Scope(head_sizes=(128,), without=(*_WITHOUT, "strided-cache"), opt_in=WRITERS_OPT_IN),
)
LOGITS = Adapter(
    indexer_logits,
    (_LOGITS,),
    Scope(
        head_sizes=(128,),
        sizes={"heads": Limit(one_of=(32, 64))},
        without=(*_WITHOUT, "prefill", "odd-strides"),
        opt_in=("fp8-cache",),
    ),
    plan_indexer,
)
