"""Checks the arguments of the two elementwise gates, and launches them."""

import math

from torch import Tensor

from infercts.kernels import hopper
from infercts.kernels.arguments import HALF_TYPES, Operands, require, require_runnable
from infercts.kernels.tokenwise.gate_kernel import activate, add_gated
from infercts.kernels.tokenwise.launching import finite, programs, require_choice, strided
from infercts.protocol.moe import Glu
from infercts.protocol.tokenwise import Activation

_TILE = {"ROWS": 16, "COLUMNS": 128}
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)  # (1 + tanh y) / 2 is sigmoid(2y)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def gated_activation(x: Tensor, out: Tensor, activation: Activation) -> None:
    """From the gate and up projections in x [T, 2I], write out [T, I]."""
    operands, function, glu = Operands(), activation.function, activation.glu
    operands.check("x", x, "tokens, columns of x", HALF_TYPES)
    operands.check("out", out, "tokens, width", (x.dtype,))
    tokens, width = out.shape
    require(x.shape[1] == 2 * width, f"x has {x.shape[1]} columns, but needs twice out's {width}")
    require(not x.numel() or out.data_ptr() != x.data_ptr(), "out cannot be a part of x")
    require_choice("the activation's function", function, "silu", "gelu", "gelu-tanh")
    require(function == "silu" or glu == Glu(), f"{function} takes no alpha, beta or limit")
    alpha, beta = finite("alpha", glu.alpha), finite("beta", glu.beta)
    limit = math.inf if glu.limit is None else finite("limit", glu.limit)
    require(limit > 0, f"limit must be positive, or None for no limit, not {limit}")
    require_runnable(x)
    if count := programs(tokens, 1, width, _TILE):
        curve = (alpha, 0.0) if function == "silu" else (_GELU_LINEAR, _GELU_CUBIC)
        activate[(count,)](
            *strided(x, out), tokens, width, *curve, beta, limit,
            ERF=function == "gelu", INTERLEAVED=bool(activation.interleaved),
            **_TILE, **hopper.launch_options(),
        )  # fmt: skip


def gated_add(x: Tensor, gate: Tensor | None, addend: Tensor | None, out: Tensor) -> None:
    """Write addend + sigmoid(gate) * x, all [T, D]. The gate may be [T, 1]."""
    operands = Operands()
    operands.check("x", x, "tokens, width", HALF_TYPES)
    operands.check("out", out, "tokens, width", (x.dtype,))
    tokens, width = x.shape
    if addend is not None:
        operands.check("addend", addend, "tokens, width", (x.dtype,))
    if gate is not None:
        operands.check("gate", gate, "tokens, gates", (x.dtype,))
        gates = gate.shape[1]
        require(gates in (1, width), f"gate has {gates} columns, but needs 1 or x's {width}")
    require_runnable(x)
    if count := programs(tokens, 1, width, _TILE):
        add_gated[(count,)](
            *strided(x, gate, addend, out), tokens, width,
            ROW_GATE=gate is not None and gates == 1, **_TILE, **hopper.launch_options(),
        )  # fmt: skip
