"""The properties on which these two operations change their path, and how they are crossed."""

from suite.common.axes import PADDING, REUSE, STRIDES, Crossing, classes, listed, setting, values
from suite.common.drawing import DTYPES

# For each kind of step, the M of each class of "rows".
_ROWS = {
    "decode": {"least": 1, "ragged": 5, "whole": 8, "most": 16},
    "batch": {"least": 17, "ragged": 45, "whole": 64, "most": 128},
    "prefill": {"least": 129, "ragged": 301, "whole": 1024, "most": 4100},
}
_STEPS = values("m", **{kind: rows["ragged"] for kind, rows in _ROWS.items()})


def _rows(name):
    return lambda case: case.but(m=next(x[name] for x in _ROWS.values() if case.m <= x["most"]))


def _unaligned(case):
    """K then has an odd number of the format's smallest blocks, or of elements."""
    sizes = {"k": (case.k or 416) + 3}
    return case.but(**sizes, **({"n": (case.n or 208) - 3} if hasattr(case, "n") else {}))


def _weight_only(case):
    return case.but(weight_only=True, activations=None)


def _cost(case):
    m, n, k = case.m * (case.batch or 1), case.n or 208, case.k or 416
    return (m * n * k / 200 + m * k + 2 * m * n + n * k * (case.batch or 1)) / 4e6


_ROW_CLASSES = classes(_rows, *_ROWS["decode"])
_ALIGNMENT = {"aligned": setting(), "unaligned": _unaligned}
AXES = {
    "step": _STEPS,
    "rows": _ROW_CLASSES,
    "format": {
        "16-bit": setting(weights="16-bit"),
        "fp32-output": setting(weights="16-bit", fp32_out=True),
        "batched": setting(weights="16-bit", batch=3),
        **values("weights", "fp8-tensor", "fp8-row"),
        "row-by-tensor": setting(weights="fp8-tensor", activations="fp8-row"),
        "tensor-by-row": setting(weights="fp8-row", activations="fp8-tensor"),
        **values("weights", "fp8-group", "fp8-block", "mxfp8", "mxfp4", "nvfp4"),
    },
    "operands": {"both-quantized": setting(weight_only=False), "weight-only": _weight_only},
    "n": values("n", 16, 128, 208, 576, 1024, 4160),
    "k": values("k", 32, 128, 256, 416, 1152, 2880, 8192),
    "alignment": _ALIGNMENT,
    "dtype": listed("dtypes", "dtype", *DTYPES),
    "bias": values("bias", none=False, bias=True),
    "scales": values("any_scales", powers_of_two=False, any_scales=True),
    "pattern": values("pattern", "lattice", "one-hot", "one-hot-weights"),
    "strides": STRIDES,
    "far": values("far", "w", "a", "out"),
    "padding": PADDING,
    "buffers": REUSE,
}
CROSSING = Crossing(
    rows=150,
    main=("step", "format", "operands", "bias"),
    cost=_cost,
    builds=72,
    built=("step", "format", "operands", "alignment", "dtype"),
)

RULES = {
    "fp8-group": setting(format="fp8-group"),
    "power-of-two-scales": setting(format="fp8-group", rule="power-of-two"),
    "given-scale": setting(format="fp8-tensor", rule="given"),
    "dynamic-tensor-scale": setting(format="fp8-tensor", rule="amax"),
    **values("format", "fp8-row", "fp8-block", "mxfp8", "mxfp4", "nvfp4"),
}
QUANTIZE_AXES = {
    "step": _STEPS,
    "rows": _ROW_CLASSES,
    "format": RULES,
    "k": values("k", 32, 128, 416, 1024, 2880, 7168, 20_480),
    "alignment": _ALIGNMENT,
    "dtype": listed("dtypes", "dtype", *DTYPES),
    "strides": STRIDES,
    "far": values("far", "x", "out"),
    "padding": PADDING,
    "buffers": REUSE,
}
QUANTIZE_CROSSING = Crossing(
    rows=70,
    main=("step", "format", "dtype"),
    cost=lambda case: case.m * (case.k or 416) / (4e5 if case.format == "fp8-block" else 2.5e6),
    builds=18,
    built=("format", "alignment", "dtype"),
)
