"""What the adapters of the delta rule do around the libraries' kernels."""

import ast
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from infercts import Gates, SlotBatch
from infercts.backends.peers import delta
from infercts.backends.peers.flashinfer_ops import delta as flashinfer
from infercts.backends.peers.vllm_ops.delta import _chunks
from suite.common.batching import int32
from suite.naming import named
from suite.selftest.peers.stand_ins import PEERS_VARIABLE

pytestmark = pytest.mark.selftest

FOLDER = os.environ.get(PEERS_VARIABLE)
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
    other = replace(BATCH, query_start_loc=int32([0, 1, 1, 1, 1]))
    assert _chunks(other, 73)[0].shape == chunks.shape


@pytest.mark.skipif(not FOLDER, reason=f"{PEERS_VARIABLE} is not set")
@named("step", {"decode": None, "prefill": BATCH.has_state})
def test_flashinfers_calls_fit_the_signatures(monkeypatch, step):
    def entry(dotted):
        *module, name = dotted.split(".")
        tree = ast.parse(Path(FOLDER, *module).with_suffix(".py").read_text())
        (node,) = (it for it in tree.body if getattr(it, "name", None) == name)

        def call(*arguments, **keywords):
            names = [argument.arg for argument in node.args.args]
            given.update(zip(names, arguments, strict=False), **keywords)
            assert given.keys() <= {*names}
            return given["v"], given["initial_state"]

        return call

    given, batch = {}, replace(BATCH, has_state=step)
    monkeypatch.setattr(flashinfer, "entry", entry)
    q, v, state = torch.ones(73, 1, 8), torch.ones(73, 2, 4), torch.zeros(4, 2, 4, 8)
    a, b, gates = v[..., 0] * -99, v[..., 0] * 0, Gates(torch.zeros(2), torch.ones(2), 0.5)
    assert torch.equal(flashinfer.delta_rule(q, q, v, a, b, state, v, batch, gates), v)
    want = {"a": -99, "b": 0, "A_log": 0, "dt_bias": 1} if step is None else {"g": 1, "beta": 0.5}
    assert {name: given[name].unique().item() for name in want} == want
    assert given["scale"] == 0.5
