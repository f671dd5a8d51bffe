# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment, var-annotated"
"""The work of `multiply_in_turn`, and the warps that fetch its operands."""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from infercts.kernels.gluon_names import load_tile, start_copy


class Work(NamedTuple):
    listed: Any  # as `list_slots` leaves it
    slot_pairs: Any
    blocks: Any  # of a matrix's rows
    tiles: Any
    in_runs: Any  # whether a program's tiles are neighbours, whose slot is then in its cache
    steps: Any
    size: Any
    gated: Any


class Ring(NamedTuple):
    """Shared memory. Each buffer has a stage for each of several steps."""

    weights: Any
    weight_scales: Any
    tokens: Any  # two buffers, since a slot's size is the sum of two powers of two
    token_scales: Any
    full: Any
    empty: Any


def described(w: Tensor, units: int, *, gated: bool) -> TensorDescriptor:
    """Of w [matrices, rows, columns]. Gate and up rows take turns by 8, so one lane gets both."""
    (count, rows, columns), (by_matrix, by_row, _) = w.shape, w.stride()
    by_group, by_half = (8, rows // 2) if gated else (16, 8)
    strides = [by_matrix, by_group * by_row, by_half * by_row, by_row, 1]
    run, item = 128 if w.is_floating_point() else 64, w.element_size()
    shape, box = [count, rows // 16, 2, 8, columns], [1, units // 16, 2, 8, run // item]
    return TensorDescriptor(w, shape, strides, box, gl.NVMMASharedLayout(run, 8 * item, rank=5))


@gluon.jit
def tile_of(number, work):
    """Its slot, expert, count of pairs and block of rows."""
    own, programs = gl.program_id(0), gl.num_programs(0)
    start = own * (work.tiles // programs) + gl.minimum(own, work.tiles % programs)
    number = gl.where(work.in_runs != 0, start + number // programs, number)
    entry = work.listed + 1 + 3 * (gl.minimum(number, work.tiles - 1) // work.blocks)
    return gl.load(entry), gl.load(entry + 1), gl.load(entry + 2), number % work.blocks


@gluon.jit
def weight_rows(block, work, UNITS: gl.constexpr, LAYOUT: gl.constexpr):
    """In the order of `described`."""
    place, last = gl.arange(0, UNITS, LAYOUT), work.size - 1
    unit = block * (UNITS // 2) + place // 16 * 8 + place % 8
    gate_or_up = gl.minimum(unit, last) + place // 8 % 2 * work.size
    return gl.where(work.gated != 0, gate_or_up, gl.minimum(block * UNITS + place, last))


@gluon.jit
def _rows(pairs, pairs_per_row, COUNT: gl.constexpr, LAYOUT: gl.constexpr):
    pair = gl.load(pairs + gl.arange(0, COUNT, LAYOUT))
    return gl.where(pair < 0, -1, (pair.to(gl.uint32) // pairs_per_row.to(gl.uint32)).to(gl.int32))


@gluon.jit
def fetch(ring, work, activations, weights, KIND: gl.constexpr):
    """Weights come by bulk copies. The activations' rows are scattered, so threads copy those."""
    a, stride_a, a_scales, pairs_per_row, depth = activations
    w, scales, stride_scales_expert, stride_scales_row, stride_scales_step, row_shift = weights
    STAGES: gl.constexpr = ring.full.shape[0]
    TOKENS: gl.constexpr = ring.tokens[0].shape[1]
    EXTRA: gl.constexpr = ring.tokens[1].shape[1]
    DEPTH: gl.constexpr = ring.tokens[0].shape[2]
    UNITS: gl.constexpr = ring.weight_scales.shape[1]
    WORDS: gl.constexpr = ring.weight_scales.shape[0] // STAGES
    LINES: gl.constexpr = gl.BlockedLayout([1, 16 if KIND == "fp8" else 8], [4, 8], [4, 1], [1, 0])
    EACH: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    count, column = 0, gl.arange(0, DEPTH, gl.SliceLayout(0, LINES))[None, :]
    for number in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        slot, expert, _pairs, block = tile_of(number, work)
        pairs = work.slot_pairs + slot * (TOKENS + EXTRA)
        rows = (
            _rows(pairs, pairs_per_row, TOKENS, gl.SliceLayout(1, LINES))[:, None],
            _rows(pairs + TOKENS, pairs_per_row, EXTRA, gl.SliceLayout(1, LINES))[:, None],
        )
        scale_rows = (
            _rows(pairs, pairs_per_row, TOKENS, EACH),
            _rows(pairs + TOKENS, pairs_per_row, EXTRA, EACH),
        )
        own_scales = scales + expert * stride_scales_expert
        own_scales += (weight_rows(block, work, UNITS, EACH) >> row_shift) * stride_scales_row
        for step in range(work.steps):
            stage = count % STAGES
            mbarrier.wait(ring.empty.index(stage), count // STAGES & 1 ^ 1)
            landed = ring.full.index(stage)
            mbarrier.expect(landed, w.block_type.nbytes)
            if KIND == "unpacked":
                corner = [expert * work.steps + step, block * (UNITS // 16), 0, 0, 0]
            else:
                corner = [expert, block * (UNITS // 16), 0, 0, step * DEPTH]
            load_tile(w, corner, landed, ring.weights.index(stage))
            for n in gl.static_range(2):
                mask = rows[n] >= 0
                if KIND == "plain":
                    mask &= step * DEPTH + column < depth
                    start = rows[n].to(gl.int64) * stride_a + step * DEPTH
                else:  # `prepare` leaves whole steps, and counting those takes fewer registers
                    start = (rows[n] * work.steps + step).to(gl.int64) * DEPTH
                start_copy(ring.tokens[n].index(stage), a + start + column, mask)
                if KIND == "fp8":
                    places = a_scales + (scale_rows[n] * work.steps + step)
                    start_copy(ring.token_scales[n].index(stage), places, scale_rows[n] >= 0)
            if KIND != "plain":
                for word in gl.static_range(WORDS):
                    places = own_scales + (step * WORDS + word) * stride_scales_step
                    start_copy(ring.weight_scales.index(stage * WORDS + word), places)
            async_copy.mbarrier_arrive(landed, increment_count=False)
            count += 1
