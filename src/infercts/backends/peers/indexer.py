"""What the adapters of the indexer's fp8 cache share."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from infercts.backends.plain.indexer_writers import normalize, rotate
from infercts.protocol import OPERATIONS, IndexerBatch, PageLayout, Planning
from infercts.protocol.indexer import Rotary

WRITERS_OPT_IN = OPERATIONS["indexer_k_store"].opt_in
SCALE_FORMAT = "ue8m0"  # a power of two, which is stored as an fp32


def k_store_with(
    store: Callable[[Tensor, Tensor, Tensor, PageLayout], None],
) -> Callable[..., None]:
    """`store(keys, cache, slots, layout)` only quantises and stores, so torch does the rest."""

    def indexer_k_store(
        k: Tensor,
        positions: Tensor,
        cos_sin: Tensor,
        norm_weight: Tensor,
        eps: float,
        cache: Tensor,
        layout: PageLayout,
        slot_mapping: Tensor,
        ratio: int,
        *,
        rotary: Rotary = "last-pairs",
        norm_bias: Tensor | None = None,
    ) -> None:
        if len(k):
            normal = normalize(k, norm_weight, norm_bias, eps).bfloat16()
            keys = rotate(normal, cos_sin[positions // ratio * ratio], rotary).bfloat16()
            slots = slot_mapping.masked_fill((positions + 1) % ratio != 0, -1)
            store(keys.contiguous(), cache, slots, layout)

    return indexer_k_store


def kept(planning: Planning, values: Tensor) -> Tensor:
    """A contiguous copy, at the same address in every step."""
    return planning.workspace(values.shape, values.dtype).copy_(values)


def owners(batch: IndexerBatch) -> Tensor:
    """Each row's request. Padding rows, which see no entry, get the first."""
    spans = enumerate(pairwise(batch.query_start_loc.tolist()))
    requests = [request for request, (first, last) in spans for _ in range(first, last)]
    requests += [0] * (len(batch.ends) - len(requests))
    return torch.tensor(requests, dtype=torch.int64, device=batch.ends.device)
