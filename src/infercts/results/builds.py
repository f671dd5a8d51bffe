"""What one Triton kernel needs of a target, as its compiler reports."""

from msgspec import Struct


class Build(Struct, frozen=True, kw_only=True, omit_defaults=True):
    kernel: str
    shape: str = ""  # the first call that launched it
    shared_bytes: int = 0  # of shared memory, or LDS
    registers: int = 0  # of one thread
    spill_bytes: int = 0  # likewise
    spills_in_loop: bool = False  # an innermost one; for AMD, any spill counts
    matrix: tuple[str, ...] = ()  # the matrix instructions in its assembly
    problem: str | None = None  # why it fails on the target
