# mypy: disable-error-code="no-untyped-def, untyped-decorator"
# ruff: noqa: ANN001, ANN202, N803
"""The harness's own kernels, which run before and beside the backend's. Each is bounded."""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from infercts.harness.cases.memory import allocate_bytes

_WRITERS, _WRITER_BYTES = 4, 2048  # programs for each tensor, and their step
_NAPS = 300  # of about a microsecond
_CROWD_THREADS, _WORDS_A_THREAD = 512, 4
_CROWDED_BYTES = 2**27  # more than the cache of an NVIDIA card
_LEAST_ROUNDS = 256


@triton.jit(do_not_specialize=["naps"])
def _write_late(copies, naps, BYTES: tl.constexpr):
    tl.extra.cuda.gdc_launch_dependents()
    for _ in range(naps):
        tl.inline_asm_elementwise(
            "nanosleep.u32 1000; mov.u32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1
        )
    copy = copies + 5 * tl.program_id(0)
    source = tl.load(copy).to(tl.pointer_type(tl.uint8))
    target = tl.load(copy + 1).to(tl.pointer_type(tl.uint8))
    size, row_bytes, pitch = tl.load(copy + 2), tl.load(copy + 3), tl.load(copy + 4)
    for first in range(tl.program_id(1) * BYTES, size.to(tl.int32), tl.num_programs(1) * BYTES):
        byte = first + tl.arange(0, BYTES)
        row, column = byte // row_bytes.to(tl.int32), byte % row_bytes.to(tl.int32)
        values = tl.load(source + byte, mask=byte < size)
        tl.store(target + row * pitch + column, values, mask=byte < size)


def late_writer(pairs: Sequence[tuple[Tensor, Tensor]]) -> Callable[[], object]:
    """A launch that lets the next kernel start, and only later copies each source to its target.

    Both are rows of bytes, and a source has no gaps.
    """
    rows = [[a.data_ptr(), b.data_ptr(), a.numel(), a.shape[1], b.stride(0)] for a, b in pairs]
    copies = torch.tensor(rows, dtype=torch.int64, device=pairs[0][1].device)
    return lambda: _write_late[len(pairs), _WRITERS](copies, _NAPS, _WRITER_BYTES, num_warps=8)


@triton.jit(do_not_specialize=["blocks", "least_rounds"])
def _crowd(words, blocks, least_rounds, WORDS: tl.constexpr):
    """Programs end one by one, in no order, so that waiting ones start far apart."""
    program, total = tl.program_id(0), tl.zeros([WORDS], tl.int32)
    for turn in tl.range(least_rounds + program * 167 % least_rounds, loop_unroll_factor=1):
        block = (program + turn * tl.num_programs(0)) % blocks
        total += tl.load(words + block * WORDS + tl.arange(0, WORDS))
    tl.store(words + tl.arange(0, WORDS), total, mask=total != 0)  # so that the loads are kept


class Crowd:
    """Fills the card's thread slots with programs that read memory for about a millisecond."""

    def __init__(self, device: torch.device) -> None:
        card = torch.cuda.get_device_properties(device)
        self.slots = card.multi_processor_count * (
            card.max_threads_per_multi_processor // _CROWD_THREADS
        )
        self._warps = _CROWD_THREADS // card.warp_size
        self._words = allocate_bytes(_CROWDED_BYTES, device, 0).view(torch.int32)

    def launch(self, free_slots: int) -> None:
        words = _CROWD_THREADS * _WORDS_A_THREAD
        _crowd[(self.slots - free_slots,)](
            self._words, len(self._words) // words, _LEAST_ROUNDS, words, num_warps=self._warps
        )
