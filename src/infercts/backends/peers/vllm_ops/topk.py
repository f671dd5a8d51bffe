"""vLLM's top-k kernels, through the class with which its indexer chooses among them."""

import functools
from typing import Any, Literal

from torch import Tensor

from infercts.backends.peers.library import Adapter, entry
from infercts.backends.peers.vllm_ops.workspace import ensure_workspace
from infercts.protocol import Scope

_CHOOSER = "vllm.model_executor.layers.indexer_topk.SparseIndexerTopk"
_COOPERATIVE, _PERSISTENT = "torch.ops._C.cooperative_topk", "torch.ops._C.persistent_topk"
_ROW, _PREFILL = "torch.ops._C.top_k_per_row_decode", "torch.ops._C.top_k_per_row_prefill"
# vLLM clamps lengths at 0 before it calls a kernel, and passes no stride for them.
_NEVER = "negative-lengths", "odd-strides"
# Each choice's kernels, and what else it is without. No kernel takes a stride for its output,
# which only the per-row path copies into place.
_DECODE = {
    "auto": ((_COOPERATIVE, _PERSISTENT, _ROW), ("strided-io",)),
    "persistent": ((_PERSISTENT,), ("strided-io", "any-k")),
    "per_row": ((_ROW,), ()),
}


@functools.cache
def _chooser(choice: str) -> Any:
    return entry(_CHOOSER)(choice)


def decode_adapter(choice: Literal["auto", "persistent", "per_row"]) -> Adapter:
    def topk(logits: Tensor, lengths: Tensor, out: Tensor) -> None:
        ensure_workspace(logits.device)
        _chooser(choice).forward(logits, lengths[:, None], 1, out, out.shape[1], logits.shape[1])

    kernels, without = _DECODE[choice]
    return Adapter(topk, (_CHOOSER, *kernels), Scope(without=(*_NEVER, *without)))


def prefill_adapter() -> Adapter:
    def topk(logits: Tensor, lengths: Tensor, out: Tensor) -> None:
        _chooser("auto").forward_prefill(logits, None, lengths, out, out.shape[1])

    return Adapter(topk, (_CHOOSER, _PREFILL), Scope(without=(*_NEVER, "strided-io")))
