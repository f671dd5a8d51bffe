"""Tile sizes, by rule from the shapes and the target's shared memory."""

from dataclasses import dataclass, replace
from functools import cache

from torch import Tensor

from infercts.errors import InputError
from infercts.kernels.arguments import ceil_div, power_of_two_above
from infercts.protocol import AttentionBatch
from infercts.targets import Target

MIN_DOT = 16  # the least extent that tl.dot takes on every target
# The least that any target gives a block, for steps that come with no plan.
_PORTABLE_SHARED_BYTES = 65536
_ROOMY_SHARED_BYTES = 128 * 1024
# fp32 sums that one program keeps in registers.
_ACCUMULATORS = 128 * 128
_MOST_ROWS, _WARPGROUP_ROWS = 128, 64
SLAB = 64  # 16-bit columns in one swizzled row of Hopper's shared memory
_STORE_BYTES = 128  # of a row, that pass through shared memory at a time in Hopper's loop
_BARRIER_BYTES = 1024  # and its other small buffers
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
    # Tiles of keys, and blocks of queries, that Hopper's own loop keeps in shared memory.
    slots: int = 0  # 0 for the portable loop
    q_slots: int = 0
    fetchers: int = 4  # its warps that copy
    pairs: bool = False  # whether fp8 values are read two at a time
    registers: int | None = None  # the most for a thread, on Hopper


def block_tokens(longest_query: int, group: int) -> int:
    """The most tokens that have a row in one block."""
    return min(longest_query, ceil_div(_MOST_ROWS - 1, group) + 1)


def tiles_for(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, batch: AttentionBatch, target: Target | None,
    small: bool = False,
) -> Tiles:  # fmt: skip
    """With `small`, more programs with smaller tiles, at the shapes where those begin sooner."""
    rows = int(min(batch.max_query_len, len(q))) * (q.shape[1] // k_cache.shape[2])
    sizes, is_fp8 = (q.shape[2], v_cache.shape[3]), k_cache.element_size() == 1
    tiles = _choose(rows, *sizes, is_fp8, target)
    is_aligned = all(map(_is_aligned, (q, k_cache, v_cache)))
    if target is None or target.arch != "sm_90" or not is_aligned:
        return tiles
    return _for_hopper(tiles, rows, is_fp8, small, target.shared_memory_bytes)


def _is_aligned(heads: Tensor) -> bool:
    """Whether Triton can tell that each head is whole multiples of 16 bytes, with no gaps."""
    *strides, last = heads.stride()
    head_bytes = heads.element_size() * heads.shape[-1]
    return last == 1 and not any(n % 16 for n in (*strides, heads.data_ptr(), head_bytes))


@cache
def _for_hopper(
    tiles: Tiles, request_rows: int, is_fp8: bool, small: bool, shared_bytes: int
) -> Tiles:
    k_width, v_width = ceil_div(tiles.k_main + tiles.k_tail, SLAB) * SLAB, tiles.v_width
    has_few_rows = request_rows <= _WARPGROUP_ROWS // 2
    if is_fp8 and has_few_rows:
        # Triton 3.6 gives wrong sums for narrow pairs under Hopper's 64-row instruction.
        tiles = replace(tiles, pairs=v_width >= 2 * MIN_DOT)
        if max(k_width, v_width) > 128:
            return tiles
        # Widening is bound by instructions, which further programs give more turns to issue.
        keys, stages = (128, _NVIDIA_STAGES[1]) if tiles.rows == MIN_DOT else (64, tiles.stages)
        resident = 4 if tiles.rows == MIN_DOT and max(k_width, v_width) <= 64 else 3
        registers = {3: 168, 4: 128}[resident]
        return replace(
            tiles, keys=keys, stages=stages, programs_per_unit=resident, registers=registers
        )
    if small and request_rows <= MIN_DOT and k_width == v_width == 128:
        return replace(tiles, keys=64, programs_per_unit=3, registers=168)
    if request_rows <= MIN_DOT or v_width < SLAB or max(k_width, v_width) > 256:
        return tiles
    rows = _WARPGROUP_ROWS if request_rows <= _WARPGROUP_ROWS else _MOST_ROWS
    query_bytes = 2 * rows * k_width
    room = shared_bytes - query_bytes - _STORE_BYTES * rows - _BARRIER_BYTES
    for keys in (128, 64, 32) if v_width <= 128 else (64, 32):
        tile_bytes = 2 * keys * (k_width + v_width)
        spare = room - 2 * tile_bytes - is_fp8 * tile_bytes // 2  # fp8 waits to be widened
        if spare >= 0:
            return Tiles(
                rows, keys, tiles.k_main, tiles.k_tail, v_width, warps=rows // 16, stages=2,
                programs_per_unit=1, q_slots=2 if spare >= query_bytes else 1,
                slots=3 if spare >= query_bytes + tile_bytes else 2,
            )  # fmt: skip
    return tiles  # a rehearsal on a smaller card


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
    most_rows = min(_MOST_ROWS if is_roomy else 64, _ACCUMULATORS // widest)
    if target and target.is_amd and widest >= 256:  # 64 rows spill in the loop
        most_rows = min(most_rows, 32)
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
