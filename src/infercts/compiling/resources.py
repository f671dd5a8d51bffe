"""Reads a compiled kernel's needs from its binary and assembly. Triton enforces none of them."""

import re
import subprocess
import tempfile
from typing import Any

import triton

from infercts.results.builds import Build
from infercts.targets import Target

_MOST_THREADS = 1024
_MATRIX = re.compile(
    r"^\s*(?:@\S+\s+)?((?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\S*|v_\w*(?:mfma|wmma)\w+)", re.M
)
_NATIVE_FP4 = re.compile(r"block_scale|v_mfma_scale\w+f8f6f4")
# On a target with block-scaled instructions: what a kernel asks for, and what must then be there.
_MUST_BE_NATIVE = {
    "an FP4 dot_scaled": ("FP4", r"tt\.dot_scaled .*lhs = e2m1 rhs = e2m1", _NATIVE_FP4),
    "an MXFP8 dot_scaled": ("MXFP8", r"tt\.dot_scaled .*lhs = e4m3 rhs = e4m3", _NATIVE_FP4),
    "an fp8 dot": ("fp8", r"tt\.dot .*xf8E4M3FN> \* ", re.compile(r"e4m3|fp8|f8f6f4")),
}


def multiplies_fp4_natively(matrix: tuple[str, ...]) -> bool:
    return any(map(_NATIVE_FP4.search, matrix))


def matrix_instructions(kernel: Any) -> tuple[str, ...]:
    return tuple(sorted(set(_MATRIX.findall(kernel.asm.get("ptx") or kernel.asm["amdgcn"]))))


def measure(kernel: Any, target: Target, shape: str = "") -> Build:
    registers, spill_bytes = _amd_usage(kernel) if target.is_amd else _nvidia_usage(kernel)
    matrix = matrix_instructions(kernel)
    return Build(
        kernel=kernel.name,
        shape=shape,
        shared_bytes=kernel.metadata.shared,
        registers=registers,
        spill_bytes=spill_bytes,
        spills_in_loop=bool(spill_bytes) and (target.is_amd or _spills_in_loop(kernel)),
        matrix=matrix,
        problem=_problem(kernel, target, matrix),
    )


def _problem(kernel: Any, target: Target, matrix: tuple[str, ...]) -> str | None:
    shared, threads = kernel.metadata.shared, kernel.metadata.num_warps * target.warp_size
    if shared > target.shared_memory_bytes:
        return (
            f"needs {shared:,} bytes of {'LDS' if target.is_amd else 'shared memory'}, and "
            f"{target.name} has {target.shared_memory_bytes:,}"
        )
    if threads > _MOST_THREADS:
        return f"needs {threads} threads, and a block on {target.name} has {_MOST_THREADS} at most"
    for what, (unit, asked, native) in (
        _MUST_BE_NATIVE.items() if target.fp4_dot == "scaled" else ()
    ):
        if re.search(asked, kernel.asm["ttir"]) and not any(map(native.search, matrix)):
            return f"asks for {what}, which falls back from {target.name}'s {unit} instruction"
    return None


def _number(pattern: str, text: str) -> int:
    if not (found := re.search(pattern, text)):
        raise RuntimeError(f"this Triton's compiler reports nothing like {pattern}")
    return int(found[1])


def _amd_usage(kernel: Any) -> tuple[int, int]:
    assembly = kernel.asm["amdgcn"]
    scratch = _number(r"\.private_segment_fixed_size:\s+(\d+)", assembly)
    return _number(r"\.vgpr_count:\s+(\d+)", assembly), scratch


def _dump(kernel: Any, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, binary.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _nvidia_usage(kernel: Any) -> tuple[int, int]:
    usage = _dump(kernel, "-res-usage")
    return _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage)


def _spills_in_loop(kernel: Any) -> bool:
    """Whether an innermost loop touches the stack. A loop is what a backward branch spans."""
    try:
        listed = re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", _dump(kernel, "-sass"))
    except subprocess.CalledProcessError:  # Triton 3.6's cannot read sm_121, so any spill counts
        return True
    code = {int(address, 16): instruction for address, instruction in listed}
    branches = {end: re.search(r"\bBRA\b.*0x([0-9a-f]+)", text) for end, text in code.items()}
    spans = [(int(found[1], 16), end) for end, found in branches.items() if found]
    loops = [(start, end) for start, end in spans if start < end]
    innermost = [(a, b) for a, b in loops if not any(a <= c and d < b for c, d in loops)]
    spills = [address for address, text in code.items() if re.search(r"\b(LDL|STL)\b", text)]
    return any(start <= address <= end for start, end in innermost for address in spills)
