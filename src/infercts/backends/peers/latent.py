"""What the adapters of latent attention have in common."""

import torch
from torch import Tensor

from infercts.backends.peers.attention import running_total
from infercts.protocol import AttentionBatch, Limit, Planning

# Only v4 comes with a second source, and it alone of the packed formats has 512 columns.
SECOND_SOURCE_IN_V4 = {"key_size": Limit(one_of=(512,), when="two-sources")}


def in_workspace(planning: Planning, *tensors: Tensor) -> list[Tensor]:
    """Copies that a captured graph will find renewed."""
    return [planning.workspace(x.shape, x.dtype).copy_(x) for x in tensors]


def row_by_row(batch: AttentionBatch, tokens: int) -> tuple[Tensor, Tensor]:
    """Each row as a request of its own: its block table, and its keys. Padding rows have none."""
    ends, row = batch.query_start_loc[1:], torch.arange(tokens, device=batch.seq_lens.device)
    request = (row[:, None] >= ends[:-1]).sum(1)
    lengths = batch.seq_lens[request] - (ends[request] - 1 - row)
    return batch.block_table[request], (lengths * (row < ends[-1])).int()


def listed_only(slots: Tensor, lengths: Tensor) -> Tensor:
    """For a kernel that takes no lengths: -1 past each."""
    return slots.where(torch.arange(slots.shape[1], device=slots.device) < lengths[:, None], -1)


def ragged(slots: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The visible slots of all rows in one list, and where each row's begin. It does not wait."""
    is_visible = listed_only(slots, lengths) >= 0
    place = (is_visible.flatten().cumsum(0) - 1).where(is_visible.flatten(), slots.numel())
    flat = slots.new_zeros(slots.numel() + 1).scatter_(0, place, slots.flatten())
    return flat[:-1], running_total(is_visible.sum(1))
