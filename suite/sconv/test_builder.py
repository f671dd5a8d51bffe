"""The builder's static buffers, filled by the backend."""

from functools import partial

import pytest
import torch

from infercts.harness.cases.checks import Mismatch, assert_identical
from infercts.harness.cases.steps import PlainStep
from infercts.kernels.sconv.builder import SconvBatchBuilder
from infercts.protocol import Condition, Needs
from suite.common.batching import int32, starts_of
from suite.common.case import CHECKING
from suite.naming import named

pytestmark = pytest.mark.sconv


@named("steps", {"longer": [(1, 2), (2, 3)], "shorter": [(3, 4), (1, 1)]})
def test_buffers_stay_put_and_padding_is_zeroed(rig, steps):
    rig.require("sconv_seq_metadata", Needs(["padding"], sizes={"requests": 2}))

    def builds(stage):
        builder = SconvBatchBuilder(rig.backend.sconv_seq_metadata, 8, stage.device)
        buffers = builder.seq_idx_buffer.fill_(-1), builder.query_start_buffer.fill_(-1)
        table = stage.unguarded((2, 2), torch.int32).zero_()
        slots, positions = stage.unguarded((2, 8), torch.int64).zero_()
        addresses = [tensor.data_ptr() for tensor in (table, slots, *buffers)]

        def check(first, seq_idx, want_slots, batch):
            built = batch.block_table, batch.slot_mapping, batch.seq_idx, batch.query_start
            if [tensor.data_ptr() for tensor in built] != addresses:
                raise Mismatch("a tensor moved between builds")
            assert_identical("seq_idx", batch.seq_idx.cpu(), seq_idx)
            assert_identical("query_start", batch.query_start.cpu(), seq_idx * first)
            assert_identical("slot_mapping", batch.slot_mapping.cpu(), want_slots)

        for first, second in steps:
            padding = 8 - first - second if Condition.PADDING in stage else 0
            want_slots = torch.tensor([*range(first + second), *[-1] * padding])
            seq_idx = int32([0] * first + [1] * second + [0] * padding)
            starts, step_slots = (
                starts_of([first, second]),
                slots[: len(want_slots)].copy_(want_slots),
            )
            arguments = stage.input("query_start_loc", starts), starts, positions, table, step_slots
            yield PlainStep(
                partial(builder.build, *arguments), partial(check, first, seq_idx, want_slots)
            )

    shown = f"steps of {steps} tokens, in buffers of 8"
    rig.trial("sconv_seq_metadata", shown, builds, CHECKING | {Condition.PADDING})
