"""Tile sizes, by rule from the shapes and the target's shared memory."""

from dataclasses import dataclass

from infercts.errors import InputError
from infercts.kernels.arguments import power_of_two_above

MIN_DOT = 16  # the least extent that tl.dot takes on every target
# The least that any target gives a block, for steps that come with no plan.
PORTABLE_SHARED_BYTES = 65536
# fp32 sums that one program keeps in registers.
_ACCUMULATORS = 128 * 128


@dataclass(frozen=True)
class Tiles:
    rows: int  # (token, head) pairs of one KV head
    keys: int
    k_main: int  # K's head is two powers of two, so that 192 costs 128 + 64 and not 256
    k_tail: int
    v_width: int
    warps: int
    stages: int


def choose_tiles(request_rows: int, k_size: int, v_size: int, shared_bytes: int) -> Tiles:
    """`request_rows` is the most (token, head) pairs that a request has for one KV head."""
    k_main = max(MIN_DOT, power_of_two_above(k_size + 1) // 2)
    k_tail = max(MIN_DOT, power_of_two_above(k_size - k_main)) if k_size > k_main else 0
    v_width = max(MIN_DOT, power_of_two_above(v_size))
    k_width = k_main + k_tail
    most_rows = min(128, _ACCUMULATORS // max(v_width, power_of_two_above(k_size)))
    rows = max(MIN_DOT, min(power_of_two_above(request_rows), most_rows))
    while rows >= MIN_DOT:
        for keys, stages in (64, 3), (32, 3), (32, 2), (16, 2), (16, 1):
            # Two bytes an element for fp8 too, which is widened before the dots.
            operands = 2 * (rows * k_width + stages * keys * (k_width + v_width))
            if max(operands + 4 * rows * keys, 4 * rows * v_width) <= shared_bytes:
                warps = 8 if rows * v_width >= _ACCUMULATORS else 4
                return Tiles(rows, keys, k_main, k_tail, v_width, warps, stages)
        rows //= 2
    raise InputError(
        f"head sizes {k_size} (K) and {v_size} (V) do not fit {shared_bytes} bytes of shared memory"
    )
