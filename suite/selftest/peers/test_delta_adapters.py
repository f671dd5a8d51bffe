"""What the adapters of the delta rule do around the libraries' kernels."""

from types import SimpleNamespace

import pytest
import torch

from infercts import SlotBatch
from infercts.backends.peers import delta
from infercts.backends.peers.vllm_ops.delta import _chunks
from suite.common.batching import int32

pytestmark = pytest.mark.selftest

# The second request is idle, the third is padding, and the last is new.
BATCH = SlotBatch(
    int32([0, 70, 70, 71, 73]),
    int32([[3], [1], [0], [2]]),
    torch.tensor([True, False, True, False]),
    max_query_len=70,
)


def test_views_of_one_row_are_not_copied_and_others_are_joined():
    row = torch.arange(3 * 20.0).view(3, 20)
    q, k, v = (x.unflatten(1, (-1, 2)) for x in row[:, 1:17].split([4, 4, 8], 1))
    assert delta.one_row(q, k, v).data_ptr() == q.data_ptr()
    for parts in (q, k, v), (k, q, v), (q, k.clone(), v):
        assert torch.equal(delta.one_row(*parts), torch.cat(parts, 1).flatten(1))


def test_each_decode_row_gets_its_requests_slot():
    batch = SlotBatch(int32([0, 0, 1, 2, 2, 3]), int32([[5], [4], [0], [9], [7]]))
    assert delta.row_slots(batch, 5).tolist() == [4, 0, 7, 0, 0]


def test_only_real_requests_store_a_state_and_new_ones_start_from_zeros():
    state = torch.tensor([10.0, 11.0, torch.nan, 13.0]).view(4, 1, 1, 1)
    delta.on_gathered_states(state, BATCH, lambda first: (None, first + 100))
    assert state.flatten().tolist() == [10, 11, 100, 113]


def test_table_of_chunks_has_one_size_for_all_steps_that_a_graph_replays():
    chunks, firsts = _chunks(BATCH, 73)
    assert chunks.tolist() == [[0, 0], [0, 1], [2, 0], [3, 0], [0, 2]]
    assert firsts.tolist() == [0, 2, 2, 3, 4]
    other = SimpleNamespace(query_start_loc=int32([0, 1, 1, 1, 1]), max_query_len=70)
    assert _chunks(other, 73)[0].shape == chunks.shape
