"""The short convolution and its metadata."""

import torch
from torch import Tensor

from infercts.protocol import SconvBatch, SconvStream


def sconv_seq_metadata(
    query_start_loc: Tensor,
    num_reqs: int,
    actual: int,
    seq_idx: Tensor,
    query_start: Tensor,
    padded: int,
) -> None:
    room = min(len(seq_idx), len(query_start))
    if not actual <= padded <= room:
        raise ValueError(f"the padded count, {padded}, must be from {actual} to {room}")
    starts = query_start_loc[: num_reqs + 1]
    # A token's request is the count of later requests that start at or before it.
    begun = torch.zeros(actual + 1, dtype=torch.int64, device=starts.device)
    later = starts[1:num_reqs].long()
    request = begun.index_add(0, later, torch.ones_like(later)).cumsum(0)[:actual]
    seq_idx[:actual], query_start[:actual] = request, starts[request]
    seq_idx[actual:padded].zero_()
    query_start[actual:padded].zero_()


def sconv(
    x: Tensor, weight: Tensor, state: Tensor, out: Tensor, batch: SconvBatch, stream: SconvStream
) -> None:
    """Stores the new inputs, and then reads every tap from the state."""
    (_, heads, size, _), taps = state.shape, weight.shape[1]
    own, is_real = state.narrow(3, stream.offset, stream.width), batch.slot_mapping >= 0
    slots = batch.slot_mapping[is_real]
    own[slots // size, :, slots % size] = torch.unflatten(x[is_real], 1, (heads, -1))
    total = torch.zeros(x.shape, device=x.device)
    for tap in range(taps):
        position = batch.positions - (taps - 1 - tap)
        counts = is_real & (position >= 0)
        position = position[counts]
        pages = batch.block_table[batch.seq_idx[counts].long(), position // size].long()
        total[counts] += own[pages, :, position % size].flatten(1).float() * weight[:, tap].float()
    if stream.activation:
        total = torch.nn.functional.silu(total)
    out.copy_(total + x if stream.residual else total)
