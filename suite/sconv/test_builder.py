"""The builder's static buffers, filled by the backend, and the convolution that they feed."""

import random
from functools import partial

import pytest
import torch

from infercts.harness.checks import Mismatch, assert_identical, assert_within
from infercts.harness.explore import explore
from infercts.kernels.sconv.builder import SconvBatchBuilder
from infercts.protocol import Condition
from suite.batching import assign_pages, int32, locate_positions, starts_of
from suite.drawing import Draws, ServingCase
from suite.naming import named
from suite.sconv.case import SconvCase
from suite.sconv.step import Problem, output_of, place_state

pytestmark = pytest.mark.sconv


@named("steps", {"longer": [(1, 2), (2, 3)], "shorter": [(3, 4), (1, 1)]})
def test_buffers_stay_put_and_padding_is_zeroed(rig, steps):
    rig.scope("sconv_seq_metadata")

    def attempt(stage):
        builder = SconvBatchBuilder(rig.backend.sconv_seq_metadata, 8, stage.device)
        buffers = builder.seq_idx_buffer.fill_(-1), builder.query_start_buffer.fill_(-1)
        table = torch.zeros(2, 2, dtype=torch.int32, device=stage.device)
        slots, positions = torch.zeros(2, 8, dtype=torch.int64, device=stage.device)
        addresses = [tensor.data_ptr() for tensor in (table, slots, *buffers)]
        for first, second in steps:
            padding = 8 - first - second
            want_slots = torch.tensor([*range(first + second), *[-1] * padding])
            slots.copy_(want_slots)
            starts = starts_of([first, second])

            batch = builder.build(starts.to(stage.device), starts, positions, table, slots)

            built = batch.block_table, batch.slot_mapping, batch.seq_idx, batch.query_start
            if [tensor.data_ptr() for tensor in built] != addresses:
                raise Mismatch("a tensor moved between builds")
            seq_idx = int32([0] * first + [1] * second + [0] * padding)
            assert_identical("seq_idx", batch.seq_idx.cpu(), seq_idx)
            assert_identical("query_start", batch.query_start.cpu(), seq_idx * first)
            assert_identical("slot_mapping", batch.slot_mapping.cpu(), want_slots)

    rig.trial(f"steps of {steps} tokens, in buffers of 8", attempt, frozenset())


class Generation(ServingCase, frozen=True, kw_only=True):
    steps: tuple[tuple[int, int], ...]  # the new tokens of two requests, step by step


def draw_generation(choose):
    sizes = [1, 0, 2, 3, 5, 9]
    later = [(choose(sizes), choose(sizes)) for _ in range(choose([1, 2, 4]))]
    return Generation(steps=((choose([1, 2, 6]), choose([1, 3, 9])), *later))


def check_generation(rig, generation):
    """The state that one step leaves is the history of the next."""
    rig.scope("sconv_seq_metadata")
    scope = rig.scope("sconv")
    totals = [sum(tokens) for tokens in zip(*generation.steps, strict=True)]
    case = SconvCase(requests=tuple((total, total) for total in totals)).settled(scope)
    rig.require_in_scope(case.outside(scope))
    problem, rows = Problem(case, rig.seed), 2 + max(map(sum, generation.steps))

    def attempt(stage):
        table, pages = assign_pages(stage, Draws(rig.seed), problem.spans, case.page_size)
        shape = pages, case.heads, case.page_size, problem.columns
        state, first_page = place_state(stage, case, stage.blank(shape, problem.dtype))
        table += first_page
        weight = stage.input("weight", problem.weight)
        builder = SconvBatchBuilder(rig.backend.sconv_seq_metadata, rows, stage.device)
        done, shares = [0, 0], []
        for step in generation.steps:
            spans = [range(start, start + new) for start, new in zip(done, step, strict=True)]
            done = [span.stop for span in spans]

            def packed(per_request, fill=0, spans=spans):
                real = torch.cat([x[list(s)] for x, s in zip(per_request, spans, strict=True)])
                return torch.cat([real, real.new_full((rows - len(real), *real.shape[1:]), fill)])

            places = map(locate_positions, table, problem.spans, [case.page_size] * 2)
            slots = packed([page * case.page_size + slot for page, slot in places], fill=-1)
            positions, starts = packed([torch.arange(total) for total in totals]), starts_of(step)
            tensors = (x.to(stage.device) for x in (positions, table, slots))
            batch = builder.build(starts.to(stage.device), starts, *tensors)
            x = stage.input("x", packed(problem.inputs))
            out = stage.output("out", x.shape, x.dtype)
            returned = rig.backend.sconv(x, weight, state, out, batch, problem.stream)
            want, bound = map(packed, zip(*problem.answers, strict=True))
            shares.append(
                assert_within(f"step {len(shares)}", output_of(stage, returned), want, bound)
            )
        return max(shares)

    rig.trial(generation, attempt, generation.conditions - {Condition.GRAPH})


@pytest.mark.parametrize("draw", range(4))
def test_seeded_generation(rig, draw):
    check_generation(rig, draw_generation(random.Random(rig.seed).choice))


def test_result_does_not_depend_on_how_steps_cut_a_request(rig):
    explore(rig, Generation, draw_generation, partial(check_generation, rig))
