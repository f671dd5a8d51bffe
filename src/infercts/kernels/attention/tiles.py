"""Tile sizes, by rule from the shapes and the target's shared memory."""

from dataclasses import dataclass
from functools import cache

from torch import Tensor

from infercts.errors import InputError
from infercts.kernels.arguments import power_of_two_above
from infercts.protocol import AttentionBatch
from infercts.targets import Target

MIN_DOT = 16  # the least extent that tl.dot takes on every target
# The least that any target gives a block, for steps that come with no plan.
_PORTABLE_SHARED_BYTES = 65536
_ROOMY_SHARED_BYTES = 128 * 1024
# fp32 sums that one program keeps in registers.
_ACCUMULATORS = 128 * 128
_RESIDENT_WARPS = 8  # that a compute unit holds whatever their registers
# (keys in a tile, tiles in shared memory, programs that must fit a unit), fastest first.
_KEY_TILES = (64, 2, 1), (32, 2, 1), (32, 1, 1), (16, 1, 1)
# With few rows, two programs that take turns at memory beat one with two buffers.
_FEW_ROWS_TILES = {16: ((128, 1, 2), (64, 1, 2)), 32: ((64, 1, 2),)}
# The pipeline stages that give so many tiles. For NVIDIA, Triton divides the stages between the
# block table's load and the pages' loads; for AMD it may give the pages all but one.
_NVIDIA_STAGES, _AMD_STAGES = {1: 2, 2: 5}, {1: 2, 2: 3}


@dataclass(frozen=True)
class Tiles:
    rows: int  # (token, head) pairs of one KV head
    keys: int
    k_main: int  # K's head is two powers of two, so that 192 costs 128 + 64 and not 256
    k_tail: int
    v_width: int
    warps: int
    stages: int
    programs_per_unit: int  # that a compute unit holds at once


def tiles_for(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, batch: AttentionBatch, target: Target | None
) -> Tiles:
    rows = int(min(batch.max_query_len, len(q))) * (q.shape[1] // k_cache.shape[2])
    return _choose(rows, q.shape[2], v_cache.shape[3], k_cache.element_size() == 1, target)


@cache
def _choose(
    request_rows: int, k_size: int, v_size: int, is_fp8: bool, target: Target | None
) -> Tiles:
    """`request_rows` is the most (token, head) pairs that a request has for one KV head."""
    shared_bytes = target.shared_memory_bytes if target else _PORTABLE_SHARED_BYTES
    stages = _NVIDIA_STAGES if target and not target.is_amd else _AMD_STAGES
    k_main = max(MIN_DOT, power_of_two_above(k_size + 1) // 2)
    k_tail = max(MIN_DOT, power_of_two_above(k_size - k_main)) if k_size > k_main else 0
    v_width = max(MIN_DOT, power_of_two_above(v_size))
    k_width = k_main + k_tail
    # Widening fp8 takes registers, and so do operands that cannot wait in shared memory.
    is_roomy = not is_fp8 and shared_bytes >= _ROOMY_SHARED_BYTES
    widest = max(v_width, power_of_two_above(k_size))
    most_rows = min(128 if is_roomy else 64, _ACCUMULATORS // widest)
    rows = max(MIN_DOT, min(power_of_two_above(request_rows), most_rows))
    while rows >= MIN_DOT:
        preferred = () if is_fp8 else _FEW_ROWS_TILES.get(rows, ())
        for keys, buffers, least_resident in preferred + _KEY_TILES:
            # Two bytes an element for fp8 too, which is widened before the dots.
            operands = 2 * (rows * k_width + buffers * keys * (k_width + v_width))
            needed = max(operands + 4 * rows * keys, 4 * rows * v_width)
            warps = _warps(rows, v_width, target)
            resident = min(shared_bytes // needed, _RESIDENT_WARPS // warps)
            if resident >= least_resident:
                return Tiles(rows, keys, k_main, k_tail, v_width, warps, stages[buffers], resident)
        rows //= 2
    raise InputError(
        f"head sizes {k_size} (K) and {v_size} (V) do not fit {shared_bytes} bytes of shared memory"
    )


def _warps(rows: int, v_width: int, target: Target | None) -> int:
    """Enough that nothing spills. Hopper's 64-row instruction keeps no operand in registers."""
    is_lean = target is not None and (target.is_amd or (target.arch == "sm_90" and rows >= 64))
    return 8 if rows * v_width >= (_ACCUMULATORS if is_lean else _ACCUMULATORS // 2) else 4
