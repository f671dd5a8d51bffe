"""Checks the arguments of routing and of experts, without reading a tensor's contents."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from infercts.errors import InputError, unknown
from infercts.kernels.arguments import FLOAT_TYPES, HALF_TYPES, Operands, require, require_count
from infercts.kernels.matmul.validate import check_matrix
from infercts.protocol.matmul import UNQUANTIZED, Quantized
from infercts.protocol.moe import FAMILY, SCORES, Experts, Glu, Routing

MOST_EXPERTS = 4096  # of a router, whose program holds a token's scores in registers
_FP32, _INT32 = (torch.float32,), (torch.int32,)


def check_routing(
    logits: Tensor, bias: Tensor | None, ids: Tensor, weights: Tensor, routing: Routing
) -> None:
    _require_record("routing", routing, Routing)
    operands = Operands()
    operands.check("logits", logits, "tokens, experts", FLOAT_TYPES)
    operands.check("ids", ids, "tokens, chosen", _INT32)
    operands.check("weights", weights, "tokens, chosen", _FP32)
    if bias is not None:
        operands.check("bias", bias, "experts", _FP32)
    if routing.padding is not None:
        operands.check("routing.padding", routing.padding, "tokens", (torch.bool,))
    if routing.score not in SCORES:
        raise InputError(f"routing has an {unknown('score', str(routing.score), SCORES)}")
    _require_finite("routing.scale", routing.scale)
    experts, chosen, groups = logits.shape[1], ids.shape[1], routing.groups
    require_count("routing.groups", groups, least=1)
    require_count("routing.kept_groups", routing.kept_groups, least=1)
    require_count("the number of chosen experts", chosen, least=1)
    require(
        experts <= MOST_EXPERTS, f"logits has {experts} experts, and the most is {MOST_EXPERTS}"
    )
    require(experts % groups == 0, f"{experts} experts do not make {groups} equal groups")
    require(routing.kept_groups <= groups, f"cannot keep {routing.kept_groups} of {groups} groups")
    members = experts // groups
    left = members * routing.kept_groups
    require(chosen <= left, f"cannot choose {chosen} of the {left} experts in the kept groups")
    ranks_by_two = bias is not None and routing.kept_groups < groups
    require(members > 1 or not ranks_by_two, "with a bias, a group needs at least two experts")


def storage_of(matrix: Tensor | Quantized) -> tuple[str, torch.dtype]:
    """The format, and the type of its values."""
    if isinstance(matrix, Tensor):
        return UNQUANTIZED, matrix.dtype
    return matrix.format, matrix.values.dtype


def check_layer(operands: Operands, layer: Experts) -> None:
    _require_record("layer", layer, Experts)
    check_matrix(operands, "gate_up", layer.gate_up, "experts, twice the width, hidden")
    check_matrix(operands, "down", layer.down, "experts, hidden, width")
    (experts, hidden, width), rows = layer.down.shape, layer.gate_up.shape[1]
    require(
        rows == 2 * width, f"gate_up has {rows} rows, but down's width of {width} needs twice that"
    )
    for name, size in ("experts", experts), ("hidden", hidden), ("width", width):
        require_count(name, size, least=1)
    kinds = storage_of(layer.gate_up), storage_of(layer.down)
    require(kinds[0] == kinds[1], f"gate_up and down differ in format: {kinds[0]} and {kinds[1]}")
    if kinds[0][0] not in (known := FAMILY.operations["experts"].formats):
        raise InputError(f"experts cannot be in {kinds[0][0]}; use one of {', '.join(known)}")
    optional = (
        ("gate_up_bias", "experts, twice the width", HALF_TYPES),
        ("down_bias", "experts, hidden", HALF_TYPES),
        ("expert_map", "all experts", _INT32),
        ("input_scales", "input scales", _FP32),
    )
    for name, dims, dtypes in optional:
        if getattr(layer, name) is not None:
            operands.check(name, getattr(layer, name), dims, dtypes)
    if layer.input_scales is not None:
        require(len(layer.input_scales) == 2, "input_scales must hold two scales: of x and of h")
    _require_record("layer.glu", layer.glu, Glu)
    _require_finite("glu.alpha", layer.glu.alpha)
    _require_finite("glu.beta", layer.glu.beta)
    limit = layer.glu.limit
    is_valid = limit is None or (isinstance(limit, Real) and limit > 0)
    require(is_valid, f"glu.limit must be None or above 0, not {limit!r}")


def check_step(x: Tensor, layer: Experts, ids: Tensor) -> Operands:
    operands = Operands()
    operands.check("x", x, "tokens, hidden", HALF_TYPES)
    operands.check("ids", ids, "tokens, chosen", _INT32)
    check_layer(operands, layer)
    require_count("the number of chosen experts", ids.shape[1], least=1)
    for name in "gate_up", "gate_up_bias", "down_bias":
        if isinstance(tensor := getattr(layer, name), Tensor):
            require(tensor.dtype == x.dtype, f"{name} is {tensor.dtype}, but x is {x.dtype}")
    return operands


def _require_record(name: str, value: Any, kind: type) -> None:
    require(
        isinstance(value, kind), f"{name} must be a {kind.__name__}, not {type(value).__name__}"
    )


def _require_finite(name: str, value: Any) -> None:
    is_finite = isinstance(value, Real) and math.isfinite(value)
    require(is_finite, f"{name} must be a finite number, not {value!r}")
