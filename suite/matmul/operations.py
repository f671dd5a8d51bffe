"""The records of the scaled matmul and the quantiser."""

from infercts.protocol import Condition
from suite.common.operation import Operation
from suite.matmul import axes, models
from suite.matmul.case import EVERY_FORMAT, MatmulCase, draw_case
from suite.matmul.perf import matmul_workload, quantize_workload
from suite.matmul.problem import Problem
from suite.matmul.quantize import QuantizeProblem, quantize_steps
from suite.matmul.quantize_case import QuantizeCase, draw_quantize_case
from suite.matmul.step import matmul_steps

_SERVING = MatmulCase(m=16, n=2112, k=256)
# M, N and K, and the fraction of the floor's speed that an H100 or H200 must reach.
_TIMED = {
    (1, 2112, 7168): 0.45,
    (1, 7168, 16384): 0.55,
    (16, 3072, 1536): 0.35,
    (16, 7168, 2048): 0.45,
    (64, 7168, 2048): 0.45,
    (128, 2112, 7168): 0.33,
    (512, 4096, 4096): 0.55,
    (4096, 2112, 7168): 0.65,
    (4096, 7168, 2048): 0.65,
}


# Every tiling, and each kind of matrix instruction and of unpacking.
_COMPILED = [("nvfp4", 2048), ("mxfp4", 16), ("mxfp8", 128), ("16-bit", 16)]
_COMPILED += [("16-bit", 2048), ("fp8-block", 16), ("fp8-block", 128), ("fp8-block", 2048)]
_COMPILE_SHAPES = {
    f"{name}, {m} rows": _SERVING.but(m=m, **EVERY_FORMAT[name]).under() for name, m in _COMPILED
}
_COMPILE_SHAPES["weight-only mxfp4, fp16, over 2 GiB"] = _SERVING.but(
    weights="mxfp4", weight_only=True, dtype="float16"
).under(Condition.STRIDED_IO, Condition.HUGE_OFFSETS)

MATMUL = Operation(
    name="scaled_matmul",
    problem=Problem,
    steps=matmul_steps,
    typical=MatmulCase(m=5),
    axes=axes.AXES,
    crossing=axes.CROSSING,
    draw=draw_case,
    compile_shapes=_COMPILE_SHAPES,
    workloads={
        "matmul-{}x{}x{}".format(*shape): matmul_workload(*shape, sm90=fraction)
        for shape, fraction in _TIMED.items()
    },
    of_model=models.matmul_cases,
    workloads_of_model=models.matmul_workloads,
    unit_tests=[
        MatmulCase(m=m, n=128, k=256, pattern="noise", bias=m > 16, any_scales=True, **formats)
        for formats in EVERY_FORMAT.values()
        for m in (16, 64)
    ],
)
QUANTIZE = Operation(
    name="quantize",
    problem=QuantizeProblem,
    steps=quantize_steps,
    typical=QuantizeCase(m=5),
    axes=axes.QUANTIZE_AXES,
    crossing=axes.QUANTIZE_CROSSING,
    draw=draw_quantize_case,
    compile_shapes={
        name: QuantizeCase(m=64, k=7168, format=name).under()
        for name in ("nvfp4", "fp8-row", "mxfp8")
    },
    workloads={
        "quantize-fp8-group-8192": quantize_workload(8192, 7168, "fp8-group", sm90=0.7),
        "quantize-fp8-row-8192": quantize_workload(8192, 7168, "fp8-row", sm90=0.7),
        "quantize-nvfp4-8192": quantize_workload(8192, 7168, "nvfp4", sm90=0.7),
    },
    of_model=models.quantize_cases,
    unit_tests=[x(QuantizeCase(m=16, k=256, pattern="noise")) for x in axes.RULES.values()],
)
OPERATIONS = [QUANTIZE, MATMUL]
