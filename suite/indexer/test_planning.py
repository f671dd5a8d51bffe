"""The builtin planner's chunks, schedules and memory. Host code alone."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from infercts import IndexerBatch, Planning, Selection
from infercts.kernels.indexer import chunks
from infercts.kernels.indexer.chunks import Piece
from infercts.kernels.indexer.plan import IndexerPlanner
from infercts.kernels.indexer.schedule import KEYS, build_schedule
from infercts.kernels.indexer.workspace import Workspace
from infercts.targets import target_named
from suite.common.batching import int32, starts_of

pytestmark = pytest.mark.indexer

POOL, BLOCK = 16, 8
some_requests = st.lists(
    st.tuples(st.integers(1, 40), st.integers(0, 3000)), min_size=1, max_size=6
)


def allocate(shape, dtype):
    return torch.empty(tuple(shape), dtype=dtype)


def planner(**wishes):
    selection = Selection(32, torch.empty(0, POOL, dtype=torch.int32), BLOCK)
    return IndexerPlanner(Planning(target_named("cdna4"), allocate, **wishes), 32, selection)


def batch_of(new_tokens, contexts, *, decodes=None, rows=None, longest=None):
    ends = [n for new, end in zip(new_tokens, contexts, strict=True) for n in range(end - new, end)]
    return IndexerBatch(
        query_start_loc=starts_of(new_tokens),
        seq_lens=int32(contexts),
        block_table=torch.zeros(len(contexts), 1, dtype=torch.int32),
        ends=int32([end + 1 for end in ends] + [0] * ((rows or len(ends)) - len(ends))),
        ratio=1,
        num_decodes=len(contexts) if decodes is None else decodes,
        max_query_len=max(new_tokens),
        max_seq_len=longest or max(contexts),
    )


def pieces_of(requests):
    starts = starts_of([new for new, _ in requests]).tolist()
    return [
        Piece(n, range(starts[n], starts[n + 1]), new + old)
        for n, (new, old) in enumerate(requests)
    ]


def spans(launches):
    return [(launch.rows.start, launch.rows.stop) for launch in launches]


@pytest.mark.parametrize(
    ("new_tokens", "rows", "unit_rows"),
    [
        ((6, 6, 6, 6), 24, 4),
        ((2, 2, 2), 6, 2),
        ((2, 2, 2, 0), 8, 2),
        ((2, 1, 2), 5, 1),
        ((1, 1), 2, 1),
    ],
    ids=["6x4", "2x3", "padded", "ragged", "one-row"],
)
def test_rows_of_a_native_decode_share_tiles(new_tokens, rows, unit_rows):
    contexts = [900 if new else 0 for new in new_tokens]
    (launch,) = planner().plan(batch_of(new_tokens, contexts, rows=rows)).whole
    assert (launch.unit_rows, spans([launch])) == (unit_rows, [(0, rows)])
    assert int(launch.schedule[:, 1].max()) == unit_rows


def test_decode_keeps_its_launches_and_addresses_as_lengths_change():
    def layout(plan):
        launches = plan.whole + plan.consuming
        tensors = [t for launch in launches for t in (launch.schedule, *plan.scratch(launch))]
        return spans(launches), [(t.data_ptr(), t.shape) for t in tensors]

    reused = planner()
    reused.reserve(max_tokens=64, max_requests=4, drafts=1, max_entries=4096)
    reused.lock()
    first = layout(reused.plan(batch_of((2, 2, 2, 2), (2, 2, 2, 2), longest=4096)))
    later = batch_of((2, 2, 2, 0), (4096, 7, 300, 0), rows=8, longest=4096)
    assert layout(reused.plan(later)) == first
    with pytest.raises(ValueError, match="locked"):
        reused.plan(batch_of((2,) * 5, (9,) * 5, longest=4096))


@given(some_requests, st.sampled_from([1, 2, 4]), st.integers(0, 500))
def test_schedule_covers_each_key_once_in_even_slices(requests, unit_rows, spare):
    pieces = pieces_of(requests)
    ends = np.concatenate([np.arange(old, old + new) for new, old in requests])
    units = sum(-(-new // unit_rows) for new, _ in requests)
    tasks = build_schedule(pieces, ends, unit_rows, units + spare)
    covered = np.zeros((len(ends), ends.max() + 1), int)
    for first_row, rows, request, start, stop in tasks[tasks[:, 1] > 0]:
        assert rows <= unit_rows
        assert start % KEYS == 0
        assert {first_row, first_row + rows - 1} <= set(pieces[request].rows)
        covered[first_row : first_row + rows, start:stop] += 1
    assert (covered[np.arange(covered.shape[1]) < ends[:, None]] == 1).all()
    tiles = -(-(tasks[:, 4] - tasks[:, 3]) // KEYS)
    assert not spare or tiles.max() <= -(-tiles.sum() // spare)


@given(some_requests, st.integers(1, 400_000))
def test_chunks_keep_to_the_budget_and_hold_every_row_once(requests, budget):
    pieces = pieces_of(requests)
    parts = chunks.chunks_within(pieces, budget)
    rows = [(piece.request, row) for part in parts for piece in part for row in piece.rows]
    assert rows == [(piece.request, row) for piece in pieces for row in piece.rows]
    for part in parts:
        count = sum(len(piece.rows) for piece in part)
        assert count == 1 or 4 * count * max(piece.context for piece in part) <= budget


def test_requests_join_while_they_fit_and_a_lone_one_is_cut():
    batch = batch_of((50, 50, 1, 250, 10), (1000, 500, 100, 1000, 10), decodes=0)
    plan = planner(logits_budget=4 * 100 * 1000).plan(batch)
    assert spans(plan.whole) == [
        (0, 100),
        (100, 101),
        (101, 201),
        (201, 301),
        (301, 351),
        (351, 361),
    ]
    assert [launch.width for launch in plan.whole] == [1000, 100, 1000, 1000, 1000, 10]


@pytest.mark.parametrize(
    ("gather_rows", "launches"),
    [(None, [(0, 300), (300, 800)]), (256, [(0, 256), (256, 300), (300, 556), (556, 800)])],
    ids=["joined", "cut"],
)
def test_gather_launches_rejoin_a_request_and_span_no_two(gather_rows, launches):
    wishes = {"chunk_starts": (0, 200, 560), "gather_rows": gather_rows}
    plan = planner(**wishes).plan(batch_of((300, 500), (760, 500), decodes=0))
    assert spans(plan.whole) == [(0, 200), (200, 560), (560, 800)]
    assert spans(plan.consuming) == launches


def test_chunk_that_masks_breaks_a_gather_run():
    plan = planner(chunk_starts=(0, 20, 30)).plan(
        batch_of((10, 30, 10), (900, 100, 900), decodes=0)
    )
    assert [
        (span, bool(x.lists)) for span, x in zip(spans(plan.consuming), plan.consuming, strict=True)
    ] == [
        ((20, 30), False),
        ((0, 10), True),
        ((10, 20), True),
        ((30, 40), True),
        ((40, 50), True),
    ]


@pytest.mark.parametrize(("decodes", "least"), [(1, 3 * POOL * BLOCK), (0, 3 * POOL * BLOCK // 2)])
def test_consumers_gather_from_a_long_enough_context_on(decodes, least):
    plans = (planner().plan(batch_of((2,), (n,), decodes=decodes)) for n in (least - 1, least))
    assert [bool(plan.consuming[0].lists) for plan in plans] == [False, True]


def test_workspace_grows_until_it_is_locked():
    workspace = Workspace(allocate, torch.float32)
    workspace.views((3, 5))
    first, second = workspace.views((3, 50), (7,))
    assert second.data_ptr() - first.data_ptr() == 768
    workspace.lock()
    assert workspace.views((256,))[0].data_ptr() == first.data_ptr()
    with pytest.raises(ValueError, match="1,280 bytes, but it was locked at 1,024"):
        workspace.views((257,))


def test_rows_share_a_tile_only_while_their_heads_fit_it():
    def unit_rows(heads):
        own = IndexerPlanner(Planning(target_named("sm90"), allocate), heads, None)
        batches = batch_of((16,), (900,)), batch_of((16,), (900,), decodes=0)
        return {own.plan(batch).whole[0].unit_rows for batch in batches}

    assert [unit_rows(heads) for heads in (4, 16, 32, 64, 128)] == [{8}, {8}, {4}, {2}, {1}]


def test_decodes_beside_a_prefill_launch_apart_and_idle_requests_not_at_all():
    plan = planner().plan(batch_of((2, 2, 0, 30), (900, 70, 0, 500), decodes=2, rows=40))
    assert spans(plan.whole) == [(0, 4), (4, 34)]
    assert [launch.unit_rows for launch in plan.whole] == [2, 4]
    assert [
        set(launch.schedule[launch.schedule[:, 1] > 0, 2].tolist()) for launch in plan.whole
    ] == [
        {0, 1},
        {3},
    ]
    assert plan.padding == slice(34, 40)


@pytest.mark.parametrize(
    ("requests", "new", "context", "programs"),
    [(1, 1, 128, 1), (3, 1, 129, 6), (1, 1, 2**19, 1536), (2, 4, 2**19, 768), (500, 1, 4096, 2000)],
    ids=["short", "two-slices", "long", "long-verify", "full-grid"],
)
def test_programs_fill_the_card_unless_slices_would_be_tiny(requests, new, context, programs):
    (launch,) = planner().plan(batch_of((new,) * requests, (context,) * requests)).whole
    assert len(launch.schedule) == programs


@pytest.mark.parametrize(("max_tokens", "rows"), [(64, 12), (7, 7)])
def test_reserve_holds_the_largest_step_and_no_more(max_tokens, rows):
    allocated = []

    def counting(shape, dtype):
        allocated.append(allocate(shape, dtype))
        return allocated[-1]

    selection = Selection(32, torch.empty(0, POOL, dtype=torch.int32), BLOCK)
    used = IndexerPlanner(Planning(target_named("cdna4"), counting), 32, selection)
    plan = used.plan(batch_of((1,) * rows, (4096,) * rows))
    reserved = planner()
    reserved.reserve(max_tokens=max_tokens, max_requests=4, drafts=2, max_entries=4096)
    assert reserved.nbytes == used.nbytes == sum(tensor.nbytes for tensor in allocated)
    (gather,) = plan.consuming
    assert [x.numel() for x in plan.scratch(gather)] == [rows * POOL * BLOCK, 0, 0]
