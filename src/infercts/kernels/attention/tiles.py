"""Tile sizes, by rule from the shapes and the target's shared memory."""

from dataclasses import dataclass

from infercts.errors import InputError
from infercts.kernels.arguments import power_of_two_above
from infercts.targets import Target

MIN_DOT = 16  # the least extent that tl.dot takes on every target
# The least that any target gives a block, for steps that come with no plan.
_PORTABLE_SHARED_BYTES = 65536
_ROOMY_SHARED_BYTES = 128 * 1024
# fp32 sums that one program keeps in registers.
_ACCUMULATORS = 128 * 128
# (keys in a tile, tiles in shared memory), fastest first. The first is for decode alone, whose
# few rows leave registers for it.
_KEY_TILES = (128, 2), (64, 2), (32, 2), (32, 1), (16, 1)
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


def choose_tiles(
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
        for keys, buffers in _KEY_TILES if rows == MIN_DOT and not is_fp8 else _KEY_TILES[1:]:
            # Two bytes an element for fp8 too, which is widened before the dots.
            operands = 2 * (rows * k_width + buffers * keys * (k_width + v_width))
            if max(operands + 4 * rows * keys, 4 * rows * v_width) <= shared_bytes:
                warps = _warps(rows, v_width, target)
                return Tiles(rows, keys, k_main, k_tail, v_width, warps, stages[buffers])
        rows //= 2
    raise InputError(
        f"head sizes {k_size} (K) and {v_size} (V) do not fit {shared_bytes} bytes of shared memory"
    )


def _warps(rows: int, v_width: int, target: Target | None) -> int:
    """Enough that nothing spills. Hopper's 64-row instruction keeps no operand in registers."""
    is_lean = target is not None and (target.is_amd or (target.arch == "sm_90" and rows >= 64))
    return 8 if rows * v_width >= (_ACCUMULATORS if is_lean else _ACCUMULATORS // 2) else 4
