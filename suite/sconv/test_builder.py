"""The builder's static buffers, filled by the backend."""

import pytest
import torch

from infercts.harness.cases.checks import Mismatch, assert_identical
from infercts.kernels.sconv.builder import SconvBatchBuilder
from infercts.protocol import Condition
from suite.batching import int32, starts_of
from suite.drawing import outside
from suite.naming import named

pytestmark = pytest.mark.sconv


@named("steps", {"longer": [(1, 2), (2, 3)], "shorter": [(3, 4), (1, 1)]})
def test_buffers_stay_put_and_padding_is_zeroed(rig, steps):
    rig.require_in_scope(outside(rig.scope("sconv_seq_metadata"), ["padding"]))

    def attempt(stage):
        builder = SconvBatchBuilder(rig.backend.sconv_seq_metadata, 8, stage.device)
        buffers = builder.seq_idx_buffer.fill_(-1), builder.query_start_buffer.fill_(-1)
        table = torch.zeros(2, 2, dtype=torch.int32, device=stage.device)
        slots, positions = torch.zeros(2, 8, dtype=torch.int64, device=stage.device)
        addresses = [tensor.data_ptr() for tensor in (table, slots, *buffers)]
        for first, second in steps:
            padding = 8 - first - second if Condition.PADDING in stage else 0
            want_slots = torch.tensor([*range(first + second), *[-1] * padding])
            step_slots = slots[: len(want_slots)].copy_(want_slots)
            starts = starts_of([first, second])

            batch = builder.build(starts.to(stage.device), starts, positions, table, step_slots)

            built = batch.block_table, batch.slot_mapping, batch.seq_idx, batch.query_start
            if [tensor.data_ptr() for tensor in built] != addresses:
                raise Mismatch("a tensor moved between builds")
            seq_idx = int32([0] * first + [1] * second + [0] * padding)
            assert_identical("seq_idx", batch.seq_idx.cpu(), seq_idx)
            assert_identical("query_start", batch.query_start.cpu(), seq_idx * first)
            assert_identical("slot_mapping", batch.slot_mapping.cpu(), want_slots)

    rig.trial(f"steps of {steps} tokens, in buffers of 8", attempt, frozenset({Condition.PADDING}))
