"""Builds a step's convolution metadata in buffers that never move, as captured graphs need."""

from collections.abc import Callable

import torch
from torch import Tensor

from infercts.kernels.arguments import require, require_count
from infercts.protocol import SconvBatch


class SconvBatchBuilder:
    def __init__(
        self,
        fill: Callable[[Tensor, int, int, Tensor, Tensor, int], None],
        max_tokens: int,
        device: torch.device,
    ) -> None:
        """`fill` is a backend's `sconv_seq_metadata`."""
        require_count("max_tokens", max_tokens)
        self._fill = fill
        self.seq_idx_buffer = torch.empty(max_tokens, dtype=torch.int32, device=device)
        self.query_start_buffer = torch.empty_like(self.seq_idx_buffer)

    def build(
        self,
        query_start_loc: Tensor,
        query_start_loc_cpu: Tensor,
        positions: Tensor,
        block_table: Tensor,
        slot_mapping: Tensor,
    ) -> SconvBatch:
        """The padded token count is slot_mapping's length; its padding rows must be negative."""
        require(
            query_start_loc_cpu.device.type == "cpu",
            "query_start_loc_cpu must be on the host, or reading it would wait for the device",
        )
        require(
            query_start_loc_cpu.shape == query_start_loc.shape and len(query_start_loc) > 0,
            "query_start_loc and its host copy must both have one element a request, plus one",
        )
        requests, actual = len(query_start_loc_cpu) - 1, int(query_start_loc_cpu[-1])
        padded = len(slot_mapping)
        seq_idx, query_start = self.seq_idx_buffer, self.query_start_buffer
        self._fill(query_start_loc, requests, actual, seq_idx, query_start, padded)
        return SconvBatch(
            positions=positions,
            block_table=block_table,
            slot_mapping=slot_mapping,
            seq_idx=seq_idx[:padded],
            query_start=query_start[:padded],
        )
