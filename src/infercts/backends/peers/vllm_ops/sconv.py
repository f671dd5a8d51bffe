"""vLLM's short convolution and its sequence metadata."""

from typing import Any

from torch import Tensor

from infercts.backends.peers.library import Adapter, entry
from infercts.protocol import SconvBatch, SconvStream, Scope

_METADATA = "vllm.models.inkling.nvidia.ops.sconv.sconv_seq_metadata"
_CONVOLUTION = "vllm.models.inkling.nvidia.ops.sconv.fused_sconv"


def sconv_seq_metadata(*arguments: Tensor | int) -> None:
    entry(_METADATA)(*arguments)


def sconv(
    x: Tensor, weight: Tensor, state: Tensor, out: Tensor, batch: SconvBatch, stream: SconvStream
) -> Any:
    return entry(_CONVOLUTION)(
        x,
        weight,
        state,
        positions=batch.positions,
        block_table=batch.block_table,
        seq_idx=batch.seq_idx,
        slot_mapping=batch.slot_mapping,
        query_start=batch.query_start,
        off_s=stream.offset,
        ws=stream.width,
        block_size=state.shape[2],
        activation=stream.activation,
        use_residual=stream.residual,
    )


# Neither takes a stride for its index vectors, and the convolution asserts that x is contiguous.
METADATA = Adapter(sconv_seq_metadata, (_METADATA,), Scope(without=("odd-strides",)))
CONVOLUTION = Adapter(sconv, (_CONVOLUTION,), Scope(without=("odd-strides", "strided-io")))
